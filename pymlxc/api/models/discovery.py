"""Finding the models under a folder, without loading any."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pymlxc.common.records import StrPath, read_json
from pymlxc.packs.families import architecture_of
from pymlxc.packs.gguf_header import is_gguf, models_in, only_model, parts_of
from pymlxc.packs.gguf_info import read_gguf_info
from pymlxc.packs.layout import CONFIG_FILE, weight_files
from pymlxc.packs.schemes import stated_sizes
from pymlxc.packs.settings import Settings


@dataclass
class DiscoveredModel:
    """A folder of weights. `model_type` may name an architecture that cannot be loaded."""

    path: str = ""
    model_type: str = ""
    quant_bits: int = 0
    quant_group: int = 0
    num_files: int = 0
    format: str = ""  # "safetensors" or "gguf"


def discover(base_dir: StrPath) -> Iterator[DiscoveredModel]:
    """The folders at or under `base_dir` with a config.json and safetensors weights."""
    return (model for model in discover_models(base_dir) if model.format == "safetensors")


def discover_models(base_path: StrPath) -> list[DiscoveredModel]:
    """The safetensors and GGUF models at or under a folder, in order of path.

    Where a folder holds several GGUF models, each one's path is its file. Hidden folders and
    those that cannot be read are passed over.
    """
    base = Path(base_path).expanduser().absolute()
    with suppress(OSError, ValueError):
        if is_gguf(base):
            return [_describe_gguf(only_model(base), base, {})]
    found, visited = list[DiscoveredModel](), set()
    for folder, children, _ in os.walk(base, followlinks=True):
        if os.path.realpath(folder) in visited:  # links can form a loop
            children.clear()
            continue
        visited.add(os.path.realpath(folder))
        children[:] = sorted(name for name in children if not name.startswith("."))
        with suppress(OSError, ValueError):
            found += _describe(Path(folder))
    return found


def _describe(folder: Path) -> list[DiscoveredModel]:
    raw = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}
    if raw and (files := weight_files(folder)):
        bits, group = stated_sizes(Settings(raw))
        kind = architecture_of(raw)
        return [DiscoveredModel(str(folder), kind, bits, group, len(files), "safetensors")]
    models = models_in(folder)
    found = []
    for file in models:
        with suppress(OSError, ValueError):
            path, config = (folder, raw) if len(models) == 1 else (file, {})
            found.append(_describe_gguf(file, path, config))
    return found


def _describe_gguf(file: Path, path: Path, config: Mapping[str, Any]) -> DiscoveredModel:
    info = read_gguf_info(file)
    kind = architecture_of(config) or info.architecture
    sizes = info.quant_bits, info.quant_group, len(parts_of(file))
    return DiscoveredModel(str(path), kind, *sizes, "gguf")
