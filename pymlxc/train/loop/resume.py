"""Decides where a LoRA run starts: afresh, from a checkpoint, or from bare adapter weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.api.models.adapter import LoRAAdapter, LoRAConfig
from pymlxc.common.writable import check_writable
from pymlxc.core import Array
from pymlxc.models.decoder import Decoder
from pymlxc.packs.adapter_files import read_adapter
from pymlxc.train.loop.folder import (
    METRICS_FILE,
    STATE_FILE,
    continues_in,
    list_checkpoints,
    newest_checkpoint,
    refuse_used_folder,
)
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.statefile import SavedState, check_same_run, describe_changes, read_state

STATE_KIND = "pymlxc LoRA run"

_SHAPING_SETTINGS = (
    "seed",
    "shuffle",
    "gradient_accumulation_steps",
    "schedule",
    "warmup_steps",
    "max_grad_norm",
    "keep_best",
)
_SAMPLED_WEIGHTS = 16


@dataclass
class Start:
    """Where a run starts. `state.values` is empty unless it continues a checkpoint."""

    source: Path | None
    state: SavedState


def run_identity(
    decoder: Decoder, adapter: LoRAAdapter, settings: RunSettings, total_steps: int
) -> dict[str, Any]:
    """Everything but the data and the objective that decides what the next step does."""
    layers = [adapter.layers[name] for name in adapter.sorted_names()]
    identity: dict[str, Any] = {
        "model": _model_fingerprint(decoder, adapter),
        "LoRA targets": hashlib.sha256(" ".join(adapter.sorted_names()).encode()).hexdigest(),
        "rank": max(layer.rank for layer in layers),
        "alpha": max(layer.alpha for layer in layers),
        "dropout": max(layer.dropout for layer in layers),
        "lambda": adapter.config.lambda_,
        "LoRA dtype": str(layers[0].a.dtype),
        "learning_rate": settings.peak_learning_rate(),
    }
    for name in ("beta1", "beta2", "eps", "weight_decay"):
        identity[name] = getattr(settings.adamw, name)
    for name in _SHAPING_SETTINGS:
        identity[name] = getattr(settings, name)
    # A constant rate does not depend on the run's length, so such a run may be extended.
    if settings.schedule != "constant":
        identity["the schedule's length"] = total_steps
        identity["final_lr_ratio"] = settings.final_lr_ratio
    return identity


def check_same_adapter(wanted: LoRAConfig, existing: LoRAAdapter) -> None:
    """Refuse LoRA settings that the adapter already on the model would leave without effect."""
    asked, default, found = map(_lora_values, (wanted, LoRAConfig(), existing.config))
    for name, value in asked.items():
        if value not in (default[name], found[name]):
            raise ValueError(
                f"the model already has an adapter of {name} {found[name]}, not {value}; "
                "train it as it is, or unload or merge it first"
            )


def _lora_values(config: LoRAConfig) -> dict[str, object]:
    return {
        "rank": config.rank,
        "alpha": round(config.alpha, 6),
        "targets": sorted({target.rpartition(".")[2] for target in config.target_keys}),
        "dropout": config.dropout,
        "lambda": config.lambda_,
    }


def find_start(
    settings: RunSettings, identity: Mapping[str, Any], adapter: LoRAAdapter, ranks: Ranks
) -> Start:
    """Rank 0 reads the disk and decides. The others need no shared file system."""
    params = adapter.all_trainable_params()
    start = Start(None, SavedState({}, {"params": params}))

    def decide() -> dict[str, Any]:
        start.source = _source(settings)
        if start.source is not None:
            start.state = _load(start.source, identity, adapter)
        counts = {group: len(arrays) for group, arrays in start.state.arrays.items()}
        return {"source": start.source, "values": start.state.values, "counts": counts}

    _check_ranks_agree(identity, ranks)
    found = ranks.leader_value(decide)
    arrays = {}
    for group, count in found["counts"].items():
        like = [p.astype(mx.DTYPE_FLOAT32) for p in params] if group in ("m", "v") else params
        arrays[group] = ranks.leader_arrays(start.state.arrays.get(group, like[:count]))
    source = Path(found["source"]) if found["source"] else None
    return Start(source, SavedState(found["values"], arrays))


def _source(settings: RunSettings) -> Path | None:
    folder = settings.checkpoint_dir
    source = None
    if settings.resume_path:
        source = newest_checkpoint(settings.resume_path)
    elif settings.resume:
        checkpoints = list_checkpoints(folder)
        source = checkpoints[-1] if checkpoints else None
        # A run that was killed before its first checkpoint starts again.
        if source is None and not (Path(folder) / METRICS_FILE).exists():
            raise FileNotFoundError(f"cannot resume: {folder} holds no run")
    continues_here = (
        source is not None and (source / STATE_FILE).exists() and continues_in(folder, source)
    )
    if folder and not continues_here:
        refuse_used_folder(folder)
    if folder:
        check_writable(folder)
    return source


def _load(source: Path, identity: Mapping[str, Any], adapter: LoRAAdapter) -> SavedState:
    if not (source / STATE_FILE).exists():
        return SavedState({}, {"params": _bare_weights(source, adapter)})
    state = read_state(source / STATE_FILE, STATE_KIND)
    saved = state.values.get("identity", {})
    if saved.get("method", identity["method"]) != identity["method"]:
        raise ValueError(
            f"cannot resume from {source}: it is a run of {saved['method']}, "
            f"not of {identity['method']}"
        )
    check_same_run(saved, identity, source)
    return state


def _bare_weights(source: Path, adapter: LoRAAdapter) -> list[Array]:
    """The weights of a checkpoint without our state file, such as one that go-mlx wrote."""
    weights = read_adapter(source)
    if sorted(weights.pairs) != sorted(adapter.layers):
        raise ValueError(f"cannot resume from {source}: it adapts other layers than this run does")
    params = []
    for name in adapter.sorted_names():
        layer, (a, b) = adapter.layers[name], weights.pairs[name]
        saved = {"shapes": [a.shape, b.shape], "scale": round(weights.scales[name], 6)}
        wanted = {"shapes": [layer.a.shape, layer.b.shape], "scale": round(layer.scale, 6)}
        check_same_run(saved, wanted, f"{source} ({name})")
        params += [a.astype(layer.a.dtype), b.astype(layer.b.dtype)]
    return params


def _check_ranks_agree(identity: Mapping[str, Any], ranks: Ranks) -> None:
    changes = describe_changes(ranks.leader_value(lambda: identity), identity)
    if ranks.any(bool(changes)):
        detail = f" (from rank 0 to this one, {changes})" if changes else ""
        raise ValueError(f"the ranks were started with different data or settings{detail}")


def _model_fingerprint(decoder: Decoder, adapter: LoRAAdapter) -> str:
    """A hash of the model's shape and of a few weights in each adapted layer."""
    info = decoder.info()
    shape = (info.architecture, info.vocab_size, info.num_layers, info.hidden_size)
    bases = [adapter.layers[name].base for name in adapter.sorted_names()]
    corners = [base.weight[0, :_SAMPLED_WEIGHTS].astype(mx.DTYPE_FLOAT32) for base in bases]
    sample = mx.concatenate(corners, 0).numpy()
    return hashlib.sha256(repr(shape).encode() + sample.tobytes()).hexdigest()
