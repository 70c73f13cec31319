"""Read, inspect and write LoRA adapters in the formats of go-mlx, mlx-lm, PEFT and pymlxc."""

import hashlib
import math
import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from pymlxc import core as mx
from pymlxc.common.atomic import atomic_folder, write_json
from pymlxc.common.records import OMITEMPTY, StrPath, errors_about, file_sha256
from pymlxc.common.writable import check_writable
from pymlxc.core.tensorfile import TensorFile
from pymlxc.packs.adapters.config import (
    ADAPTER_FORMATS,
    GO_MLX,
    PEFT,
    PYMLXC,
    AdapterConfig,
    read_adapter_config,
)
from pymlxc.packs.adapters.reading import adapted_layers, read_weights
from pymlxc.packs.adapters.tables import BaseTables
from pymlxc.packs.adapters.weights import AdapterWeights as AdapterWeights
from pymlxc.packs.adapters.writing import Base, in_format, usual_format
from pymlxc.packs.layout import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHT_FILES,
    CONFIG_FILE,
    files_ending,
    layer_paths,
    listed,
)
from pymlxc.packs.tokenizer_files import carriable, read_carried, write_carried


class _Usual(str):
    """A format that nobody chose: go-mlx's, or pymlxc's for an adapter which that cannot hold."""


USUAL_FORMAT: str = _Usual(GO_MLX)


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
    config_path, config, files = locate(path)
    digests = "\n".join(file_sha256(file) for file in (config_path, *files))
    return LoRAAdapterInfo(
        name=Path(os.path.abspath(path)).name,
        path=os.fspath(path),
        hash=hashlib.sha256(digests.encode()).hexdigest(),
        rank=config.rank,
        alpha=config.alpha,
        scale=config.alpha / config.rank,
        target_keys=config.targets or layer_paths(adapted_layers(files)),
        format=config.format,
    )


def read_adapter(path: StrPath) -> AdapterWeights:
    """Read an adapter in any format, from a folder or a `.safetensors` file.

    Whatever would make it act differently from how it was trained raises ValueError.
    """
    config_path, config, files = locate(path)
    with errors_about(f"cannot use the adapter at {path}"):
        weights = read_weights(config, files)
        return replace(weights, carried=read_carried(config_path.parent))


def write_adapter(
    path: StrPath,
    weights: AdapterWeights,
    format: str = USUAL_FORMAT,
    num_layers: int | None = None,
    multimodal: bool | None = None,
    base_model: str = "",
    tables: BaseTables | None = None,
) -> Path:
    """Write an adapter atomically and return its weight file.

    `path` is a folder or, in go-mlx's format, a `.safetensors` file. `num_layers` and `tables` are
    the model's, if known. `multimodal` and `base_model` override what `weights` says of it.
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
        weights,
        multimodal=weights.multimodal if multimodal is None else multimodal,
        base_model=base_model or weights.base_model,
    )
    format = usual_format(weights) if format is USUAL_FORMAT else format
    tensors, config = in_format(format, weights, Base(num_layers, tables))
    file = path / ADAPTER_WEIGHT_FILES[format]
    # Another format's weights would be left without their config, and go-mlx reads every file.
    obsolete = list(ADAPTER_WEIGHT_FILES.values())
    if _names_a_file(path):
        if format not in (GO_MLX, PYMLXC) and path.name != file.name:
            raise ValueError(f"{format} reads only {file.name}; give a folder instead of {path}")
        _check_spares_models(path)
        file, obsolete = path, []
        _warn_of_shared_config(file, format, weights)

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
        return not adapted_layers([file])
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


def locate(path: StrPath) -> tuple[Path, AdapterConfig, list[Path]]:
    """An adapter's config file, what that says, and its weight files."""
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
    others = [file for file in files if file != usual and not _holds_other_weights(file)]
    own = set(TensorFile(usual).specs) if others else set()  # inspection only hashes a lone file
    versions = [file for file in others if own & set(TensorFile(file).specs)]
    if versions:
        warnings.warn(
            f"reading {usual} and not {listed([file.name for file in versions])}, with other "
            "values for the same layers; to use one of those, give its path",
            stacklevel=4,
        )
    return sorted({usual, *others} - set(versions))
