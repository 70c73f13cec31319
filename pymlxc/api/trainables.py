"""Decides what a run trains: the model's adapter, a saved one or a new one."""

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
from pymlxc.tuning.targets import match_targets, targets_for


@contextmanager
def trainable_for(model: AdaptableDecoder, config: RunConfig) -> Iterator[LoRAAdapter]:
    """Yield the adapter to train. One that is new to the model leaves if the start is refused."""
    if model.adapter is not None:
        _check_same_adapter(config.lora, model.adapter)
        yield model.adapter
        return
    with mx.using_device(model.device), mx.random_stream(derive_key(config.seed, INIT)):
        adapter = _saved_adapter(model, config) or model.apply_lora(config.lora)
    try:
        yield adapter
    except BaseException:
        adapter.unload()
        raise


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
    model = existing.model
    asked, default, found = (_shape(model, c) for c in (wanted, LoRAConfig(), existing.config))
    return [
        (value != default[name] and name != "dtype", f"{name} {found[name]}, not {value}")
        for name, value in asked.items()
        if value != found[name]
    ]


def _shape(model: AdaptableDecoder, config: LoRAConfig) -> dict[str, object]:
    settings = lora_settings(replace(config))
    layers = match_targets(targets_for(model, settings), model.projections)
    return {
        "rank": settings.rank,
        "alpha": round(settings.alpha, 6),
        "targets": sorted({name.rpartition(".")[2] for name in layers}),
        "dropout": settings.dropout,
        "lambda": settings.lambda_,
        "dtype": settings.dtype,
    }
