"""Read, inspect and write LoRA adapters in the formats of go-mlx, mlx-lm and PEFT."""

import hashlib
import math
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.common.atomic import atomic_folder, write_json
from pymlxc.common.records import OMITEMPTY, StrPath, errors_about, file_sha256
from pymlxc.common.writable import check_writable
from pymlxc.core.tensorfile import TensorFile
from pymlxc.packs.adapter_config import (
    ADAPTER_FORMATS,
    GO_MLX,
    MLX_LM,
    PEFT,
    AdapterConfig,
    read_adapter_config,
)
from pymlxc.packs.adapter_weights import AdapterWeights as AdapterWeights
from pymlxc.packs.layout import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHT_FILES,
    CONFIG_FILE,
    canonical_name,
    files_ending,
    is_other_modality,
    listed,
)
from pymlxc.packs.tokenizer_files import carriable, read_carried, write_carried

_PEFT_PREFIX = "base_model.model."
_TENSOR_NAME = re.compile(r"(?P<module>.+)\.lora_(?P<half>[abAB])(\.default)?(\.weight)?")
_LAYER_KEY = re.compile(r"model\.layers\.(?P<index>\d+)\.(?P<path>.+)")


@dataclass
class LoRAAdapterInfo:
    """An adapter's identity. `hash` covers its config and weights, as go-mlx computes it."""

    name: str = field(default="", metadata=OMITEMPTY)
    path: str = field(default="", metadata=OMITEMPTY)
    hash: str = field(default="", metadata=OMITEMPTY)
    rank: int = field(default=0, metadata=OMITEMPTY)
    alpha: float = field(default=0.0, metadata=OMITEMPTY)
    scale: float = field(default=0.0, metadata=OMITEMPTY)
    target_keys: list[str] = field(default_factory=list, metadata=OMITEMPTY)
    format: str = field(default="", metadata=OMITEMPTY)


def inspect_lora_adapter(path: StrPath) -> LoRAAdapterInfo:
    """Describe an adapter, given as a folder or a `.safetensors` file, without loading it."""
    config_path, config, files = _locate(path)
    digests = "\n".join(file_sha256(file) for file in (config_path, *files))
    return LoRAAdapterInfo(
        name=Path(os.path.abspath(path)).name,
        path=os.fspath(path),
        hash=hashlib.sha256(digests.encode()).hexdigest(),
        rank=config.rank,
        alpha=config.alpha,
        scale=config.alpha / config.rank,
        target_keys=config.targets or _layer_paths(_stored_layers(files)),
        format=config.format,
    )


def read_adapter(path: StrPath) -> AdapterWeights:
    """Read an adapter in any of the three formats, from a folder or a `.safetensors` file.

    Whatever would make it act differently from how it was trained raises ValueError.
    """
    config_path, config, files = _locate(path)
    with errors_about(f"cannot use the adapter at {path}"):
        weights = _assemble(config, _read_halves(files))
        return replace(weights, carried=read_carried(config_path.parent))


def write_adapter(
    path: StrPath,
    weights: AdapterWeights,
    format: str = GO_MLX,
    num_layers: int | None = None,
    multimodal: bool | None = None,
    base_model: str = "",
) -> Path:
    """Write an adapter atomically and return its weight file.

    `path` is a folder or, in go-mlx's format, a `.safetensors` file. `num_layers` is the model's
    depth, if known. `multimodal` and `base_model` override what `weights` says of the model.
    """
    if format not in ADAPTER_FORMATS:
        raise ValueError(f"unknown adapter format {format!r}; use {', '.join(ADAPTER_FORMATS)}")
    if not weights.pairs:
        raise ValueError("the adapter has no layers to save; it was merged or unloaded")
    if not os.fspath(path):
        raise ValueError("the adapter's path is empty")
    path = Path(path).expanduser()
    weights.check_finite()
    weights = replace(
        weights if format == PEFT else weights.uniform(),
        multimodal=weights.multimodal if multimodal is None else multimodal,
        base_model=base_model or weights.base_model,
    )
    file = path / ADAPTER_WEIGHT_FILES[format]
    # Another format's weights would be left without their config, and go-mlx reads every file.
    obsolete = list(ADAPTER_WEIGHT_FILES.values())
    if _names_a_file(path):
        if format != GO_MLX and path.name != file.name:
            raise ValueError(f"{format} reads only {file.name}; give a folder instead of {path}")
        _check_spares_models(path)
        file, obsolete = path, []
        _warn_of_shared_config(file, format, weights)

    if format == PEFT:
        tensors, config = _as_peft(weights)
    elif format == MLX_LM:
        tensors, config = _as_mlx_lm(weights, num_layers)
    else:
        tensors, config = _as_go_mlx(weights)
    carried, outdated = carriable(file.parent, weights.carried)
    with atomic_folder(file.parent, [*obsolete, *outdated]) as staging:
        write_carried(staging, carried)
        metadata = {"format": "pt"} if format == PEFT else None
        mx.save_safetensors(staging / file.name, tensors, metadata)
        write_json(staging / ADAPTER_CONFIG_FILE, config)
    return file


def check_adapter_target(path: Path) -> None:
    """Raise unless an adapter could be saved at `path`, and without harm to a model."""
    if _names_a_file(path):
        check_writable(path.parent)
        _check_spares_models(path)
    else:
        check_writable(path)


def _check_spares_models(path: Path) -> None:
    at_risk = [path]
    # Under any name but an adapter's usual ones, it would be read as a shard of the model.
    if (path.parent / CONFIG_FILE).exists() and path.name not in ADAPTER_WEIGHT_FILES.values():
        at_risk = files_ending(path.parent, ".safetensors")
    if file := next(filter(_holds_other_weights, at_risk), None):
        raise FileExistsError(
            f"cannot save an adapter as {path}: {file.name} there holds other weights; "
            "give the adapter a folder of its own"
        )


def _names_a_file(path: Path) -> bool:
    return path.suffix == ".safetensors" and not path.is_dir()


def _holds_other_weights(file: Path) -> bool:
    try:
        return not _stored_layers([file])
    except (OSError, ValueError):  # absent, or not readable as weights
        return False


def _warn_of_shared_config(file: Path, format: str, weights: AdapterWeights) -> None:
    """A folder has one config, so new settings change how its other weight files are read."""
    try:
        old = read_adapter_config(file.parent / ADAPTER_CONFIG_FILE)
    except (OSError, ValueError):
        return
    others = [each.name for each in files_ending(file.parent, ".safetensors") if each != file]
    same = (old.format, old.rank) == (format, weights.rank)
    if others and not (same and math.isclose(old.alpha, weights.alpha)):
        warnings.warn(
            f"{listed(others)} in {file.parent} had {old.format}'s format, rank {old.rank} and "
            f"alpha {old.alpha:g}, and will now be read with the settings of {file.name}; "
            "give each adapter a folder of its own",
            stacklevel=4,
        )


def _locate(path: StrPath) -> tuple[Path, AdapterConfig, list[Path]]:
    given = Path(path).expanduser()
    if not os.fspath(path) or not given.exists():
        raise FileNotFoundError(f"there is no adapter at {os.fspath(path)!r}")
    folder = given if given.is_dir() else given.parent
    config_path = folder / ADAPTER_CONFIG_FILE
    if not config_path.exists():
        raise FileNotFoundError(f"{folder} is not an adapter: it has no {ADAPTER_CONFIG_FILE}")
    config = read_adapter_config(config_path)
    if given.is_file() and given.suffix.lower() == ".safetensors":
        return config_path, config, [given]
    usual = folder / ADAPTER_WEIGHT_FILES[config.format]
    files = files_ending(folder, ".safetensors")
    if usual.exists():
        files = _parts_of(usual, files) if config.format == GO_MLX else [usual]
    if not files:
        raise FileNotFoundError(f"{folder} has no {usual.name}; only safetensors weights are read")
    return config_path, config, files


def _parts_of(usual: Path, files: list[Path]) -> list[Path]:
    """go-mlx lets an adapter span files. One that repeats a tensor is another version of it."""
    own = set(TensorFile(usual).specs)
    others = [file for file in files if file != usual and not _holds_other_weights(file)]
    versions = [file for file in others if own & set(TensorFile(file).specs)]
    if versions:
        warnings.warn(
            f"reading {usual} and not {listed([file.name for file in versions])}, with other "
            "values for the same layers; to use one of those, give its path",
            stacklevel=4,
        )
    return sorted({usual, *others} - set(versions))


def _stored_layers(files: Iterable[Path]) -> list[str]:
    names = (name.removeprefix(_PEFT_PREFIX) for file in files for name in TensorFile(file).specs)
    parsed = filter(None, map(_TENSOR_NAME.fullmatch, names))
    return [canonical_name(name["module"]) for name in parsed]


def _read_halves(files: Iterable[Path]) -> dict[str, dict[str, mx.Array]]:
    """Each module's matrices as stored, under "a" and "b". A later file wins, as in go-mlx."""
    halves: dict[str, dict[str, mx.Array]] = {}
    unknown, unused = [], []
    for reader in map(TensorFile, files):
        for name in reader.specs:
            parsed = _TENSOR_NAME.fullmatch(name.removeprefix(_PEFT_PREFIX))
            if parsed and is_other_modality(parsed["module"]):
                unused.append(name)
            elif parsed and _LAYER_KEY.fullmatch(canonical_name(parsed["module"])):
                halves.setdefault(parsed["module"], {})[parsed["half"].lower()] = reader.read(name)
            else:
                unknown.append(name)
    if unknown:
        raise ValueError(f"these are not LoRA matrices of a decoder layer: {listed(unknown)}")
    if not halves:
        raise ValueError("it holds no LoRA tensors for a language model")
    if unused:
        warnings.warn(f"skipped {len(unused)} adapter tensors for images or audio", stacklevel=3)
    return halves


def _assemble(config: AdapterConfig, halves: dict[str, dict[str, mx.Array]]) -> AdapterWeights:
    if lonely := [f"{name}.lora_{next(iter(has))}" for name, has in halves.items() if len(has) < 2]:
        raise ValueError(f"the other half of the pair is missing for {listed(lonely)}")
    pairs, scales = {}, {}
    for module, stored in sorted(halves.items()):
        key, rank = canonical_name(module), config.rank_of(module)
        a, b = stored["a"], stored["b"]
        if config.format == MLX_LM:
            a, b = a.T, b.T
        if key in pairs:
            raise ValueError(f"it holds {key} twice, under different prefixes")
        if not (a.dtype.is_floating and b.dtype.is_floating):
            raise ValueError(f"{module} must be floating point, got {a.dtype} and {b.dtype}")
        if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != rank or b.shape[1] != rank:
            raise ValueError(
                f"{module} has shapes {list(stored['a'].shape)} and {list(stored['b'].shape)}, "
                f"which are not a linear layer's at rank {rank} in {config.format}'s layout"
            )
        pairs[key], scales[key] = (mx.contiguous(a), mx.contiguous(b)), config.scale_of(module)
    mx.eval(*(matrix for pair in pairs.values() for matrix in pair))
    multimodal = any("language_model." in module for module in halves)
    weights = AdapterWeights(
        pairs, scales, config.rank, config.alpha, config.dropout, multimodal, config.base_model
    )
    weights.check_finite()
    return weights


def _as_go_mlx(weights: AdapterWeights) -> tuple[dict[str, mx.Array], dict[str, Any]]:
    tensors = {}
    for key, (a, b) in weights.pairs.items():
        tensors[f"{key}.lora_a"], tensors[f"{key}.lora_b"] = a, b
    config = {
        "rank": weights.rank,
        "alpha": _tidy(weights.alpha),
        "num_layers": max(_layer_indices(weights.pairs)) + 1,
        "lora_layers": _layer_paths(weights.pairs),
    }
    return tensors, config | ({"dropout": weights.dropout} if weights.dropout else {})


def _as_mlx_lm(
    weights: AdapterWeights, depth: int | None
) -> tuple[dict[str, mx.Array], dict[str, Any]]:
    tensors = {}
    for key, (a, b) in weights.pairs.items():
        module = f"language_model.{key}" if weights.multimodal else key
        tensors[f"{module}.lora_a"], tensors[f"{module}.lora_b"] = a.T, b.T
    config = {
        "fine_tune_type": "lora",
        # mlx-lm adapts this many final layers, or all for -1. Those without tensors keep B = 0.
        "num_layers": depth - min(_layer_indices(weights.pairs)) if depth else -1,
        "lora_parameters": {
            "rank": weights.rank,
            "scale": weights.alpha / weights.rank,
            "dropout": weights.dropout,
            "keys": _layer_paths(weights.pairs),
        },
    }
    return tensors, config | ({"model": weights.base_model} if weights.base_model else {})


def _as_peft(weights: AdapterWeights) -> tuple[dict[str, mx.Array], dict[str, Any]]:
    tensors, modules, ranks, alphas = {}, [], {}, {}
    for key, (a, b) in sorted(weights.pairs.items()):
        module = key.replace("model.", "model.language_model.", 1) if weights.multimodal else key
        tensors[f"{_PEFT_PREFIX}{module}.lora_A.weight"] = a
        tensors[f"{_PEFT_PREFIX}{module}.lora_B.weight"] = b
        modules.append(module)
        if a.shape[0] != weights.rank:
            ranks[module] = a.shape[0]
        alpha = weights.scales[key] * a.shape[0]
        if not math.isclose(alpha, weights.alpha, rel_tol=1e-7):
            alphas[module] = _tidy(alpha)
    # Short names, which serving stacks expect, would also match the layers left unadapted.
    paths, indices = _layer_paths(weights.pairs), sorted(_layer_indices(weights.pairs))
    is_grid = len(modules) == len(paths) * len(indices) and not weights.multimodal
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": weights.base_model or None,
        "r": weights.rank,
        "lora_alpha": _tidy(weights.alpha),
        "lora_dropout": weights.dropout,
        "target_modules": [path.rpartition(".")[2] for path in paths] if is_grid else modules,
        "layers_to_transform": indices if is_grid else None,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "bias": "none",
        "inference_mode": True,
    }
    return tensors, config


def _layer_indices(keys: Iterable[str]) -> set[int]:
    return {int(key["index"]) for key in filter(None, map(_LAYER_KEY.fullmatch, keys))}


def _layer_paths(keys: Iterable[str]) -> list[str]:
    return sorted({key["path"] for key in filter(None, map(_LAYER_KEY.fullmatch, keys))})


def _tidy(value: float) -> float:
    """16 rather than 16.0: other readers declare alpha an integer."""
    return int(value) if float(value).is_integer() else value
