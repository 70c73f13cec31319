"""Finding the models under a folder, without loading any."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pymlxc.common.records import StrPath, read_json
from pymlxc.packs.families import architecture_of
from pymlxc.packs.gguf_info import read_gguf_info
from pymlxc.packs.layout import CONFIG_FILE, files_ending, weight_files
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

    Hidden folders and those that cannot be read are passed over.
    """
    found, visited = [], set()
    for folder, children, _ in os.walk(Path(base_path).expanduser().absolute(), followlinks=True):
        if os.path.realpath(folder) in visited:  # links can form a loop
            children.clear()
            continue
        visited.add(os.path.realpath(folder))
        children[:] = sorted(name for name in children if not name.startswith("."))
        with suppress(OSError, ValueError):
            if model := _describe(Path(folder)):
                found.append(model)
    return found


def _describe(folder: Path) -> DiscoveredModel | None:
    raw = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}
    if raw and (files := weight_files(folder)):
        bits, group = stated_sizes(Settings(raw))
        kind = architecture_of(raw)
        return DiscoveredModel(str(folder), kind, bits, group, len(files), "safetensors")
    if files := files_ending(folder, ".gguf"):
        info = read_gguf_info(files[0])
        kind = architecture_of(raw) or info.architecture
        return DiscoveredModel(
            str(folder), kind, info.quant_bits, info.quant_group, len(files), "gguf"
        )
    return None
