"""Decides what a run trains: the model's adapter, a saved one, a new one, or the model itself."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pymlxc import core as mx
from pymlxc.api.config import RunConfig
from pymlxc.api.models.adapter import AdaptableDecoder, LoRAAdapter, load_adapter
from pymlxc.api.models.lora_config import LoRAConfig, is_implied, lora_settings
from pymlxc.packs.layout import ADAPTER_CONFIG_FILE
from pymlxc.train.loop.folder import STATE_FILE, newest_checkpoint
from pymlxc.train.loop.randomness import INIT, derive_key
from pymlxc.tuning.full import FullTuning
from pymlxc.tuning.settings import LoRASettings
from pymlxc.tuning.targets import adapted_layers
from pymlxc.tuning.tokens import trained_ids, with_tokens


@contextmanager
def trainable_for(model: AdaptableDecoder, config: RunConfig) -> Iterator[LoRAAdapter | FullTuning]:
    """Yield what to train. What is new to the model leaves it after a refusal or a dry run."""
    if (adapter := model.adapter) is not None:
        _check_same_adapter(config.lora, adapter)
        carried, origin = adapter.carried, adapter.origin
        try:
            yield adapter
        finally:
            if config.dry_run:
                adapter.carry(carried)
                adapter.origin = origin
        return
    trainable = _new_trainable(model, config)
    try:
        yield trainable
    except BaseException:
        trainable.unload()
        raise
    if config.dry_run:
        trainable.unload()


@contextmanager
def run_vocabulary(model: AdaptableDecoder, config: RunConfig) -> Iterator[None]:
    """Within the block, the model has the tokens that the run will have. Read its data there."""
    may_differ = model.adapter is None and (config.lora.add_tokens or config.resume_path)
    trainable = _new_trainable(model, config) if may_differ else None
    try:
        yield
    finally:
        if trainable is not None:
            trainable.unload()


def _new_trainable(model: AdaptableDecoder, config: RunConfig) -> LoRAAdapter | FullTuning:
    if config.lora.method == "full":
        return FullTuning(model, lora_settings(replace(config.lora)))
    with mx.using_device(model.device), mx.random_stream(derive_key(config.seed, INIT)):
        return _saved_adapter(model, config) or model.apply_lora(config.lora)


def _saved_adapter(model: AdaptableDecoder, config: RunConfig) -> LoRAAdapter | None:
    """The adapter at `resume_path` in its own shape, unless the config insists on another."""
    # Only the first of several ranks needs to have the files.
    if not (config.resume_path and Path(config.resume_path).exists()):
        return None
    source, wanted = newest_checkpoint(config.resume_path), config.lora
    folder = source if source.is_dir() else source.parent
    is_described = (source / STATE_FILE).exists() and not is_implied(wanted)
    if is_described or not (folder / ADAPTER_CONFIG_FILE).exists():
        return None
    adapter = load_adapter(model, source)
    adapter.config = replace(adapter.config, lambda_=wanted.lambda_)
    if any(is_chosen for is_chosen, _ in _differences(wanted, adapter)):
        adapter.unload()
        return None
    _check_same_adapter(wanted, adapter)
    return adapter


def _check_same_adapter(wanted: LoRAConfig, existing: LoRAAdapter) -> None:
    """Report LoRA settings that the adapter already on the model would leave without effect."""
    differences = _differences(wanted, existing)
    if chosen := [text for is_chosen, text in differences if is_chosen]:
        raise ValueError(
            f"the model already has an adapter of {chosen[0]}; "
            "train it as it is, or unload or merge it first"
        )
    if differences and not is_implied(wanted):
        warnings.warn(
            f"training goes on with an adapter of {'; '.join(text for _, text in differences)}. "
            "For a new one, unload or merge it first",
            stacklevel=5,
        )


def _differences(wanted: LoRAConfig, existing: LoRAAdapter) -> list[tuple[bool, str]]:
    """Each in words, after whether the caller must have chosen it, as it is not the default."""
    settings, model = lora_settings(replace(wanted)), existing.model
    default = _shape(LoRASettings(), adapted_layers(model, LoRASettings()))
    asked = _shape(settings, adapted_layers(model, settings))
    found = _shape(existing.settings(), existing.sorted_names())
    if settings.layers or settings.freeze:
        asked["layers"] = len(adapted_layers(model, settings))
        found["layers"] = len(existing.layers)
    if tokens := [*settings.add_tokens, *settings.train_tokens]:
        asked["tokens"] = trained_ids(model, with_tokens(model, []), tokens)
        found["tokens"] = next((rows.ids for rows in existing.weights().rows.values()), [])
    return [
        (value != default.get(name, ()) and name != "dtype", f"{name} {found[name]}, not {value}")
        for name, value in asked.items()
        if value != found[name]
    ]


def _shape(settings: LoRASettings, layers: list[str]) -> dict[str, object]:
    return {
        "method": settings.method,
        "rank": settings.rank,
        "alpha": round(settings.effective_alpha(), 6),
        "targets": sorted({name.rpartition(".")[2] for name in layers}),
        "dropout": settings.dropout,
        "lambda": settings.lambda_,
        "dtype": settings.dtype,
    }
