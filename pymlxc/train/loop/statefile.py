"""The file that a run resumes from: safetensors, with the plain values as JSON in its header."""

import json
from dataclasses import dataclass
from typing import Any

from pymlxc.common.atomic import atomic_file
from pymlxc.common.records import StrPath, plain
from pymlxc.core import Array
from pymlxc.core.tensorfile import TensorFile, TensorSpec, write_tensors

STATE_VERSION = 1


@dataclass
class SavedState:
    """JSON values, and named lists of arrays."""

    values: dict[str, Any]
    arrays: dict[str, list[Array]]


def write_state(path: StrPath, kind: str, state: SavedState) -> None:
    """Write `state` atomically. `kind` keeps one format from being read as another."""
    tensors = {
        f"{group}.{index}": array
        for group, arrays in state.arrays.items()
        for index, array in enumerate(arrays)
    }
    specs = {name: TensorSpec(array.dtype, tuple(array.shape)) for name, array in tensors.items()}
    header = {
        "kind": kind,
        "version": str(STATE_VERSION),
        "counts": json.dumps({group: len(arrays) for group, arrays in state.arrays.items()}),
        "values": json.dumps(plain(state.values)),
    }
    with atomic_file(path) as stream:
        write_tensors(stream, specs, tensors.__getitem__, header)


def read_state(path: StrPath, kind: str) -> SavedState:
    """Read what `write_state` wrote, refusing another kind of file or another version."""
    file = TensorFile(path)
    header = file.metadata
    if header.get("kind") != kind:
        raise ValueError(f"{path} is not a {kind} checkpoint")
    if header.get("version") != str(STATE_VERSION):
        raise ValueError(
            f"{path} has checkpoint format version {header.get('version')}, "
            f"and this pymlxc reads version {STATE_VERSION}"
        )
    try:
        values = dict(json.loads(header["values"]))
        arrays = {
            group: [file.read(f"{group}.{index}") for index in range(count)]
            for group, count in json.loads(header["counts"]).items()
        }
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    return SavedState(values, arrays)
