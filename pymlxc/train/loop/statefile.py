"""The file that a run resumes from: safetensors, with the plain values as JSON in its header."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

from pymlxc.common.atomic import atomic_file
from pymlxc.common.records import StrPath, plain
from pymlxc.core import Array
from pymlxc.core.host import stored_blocks
from pymlxc.core.tensorfile import TensorFile, TensorSpec, write_tensors

STATE_VERSION = 2
# Version 1 had no checksum, and a run's parameters in their own dtype.
_UNCHECKED_VERSION = "1"


class DamagedStateError(ValueError):
    """A checkpoint's file is not as it was written."""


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
    header["crc32"] = _checksum(header, state.arrays)
    with atomic_file(path) as stream:
        write_tensors(stream, specs, tensors.__getitem__, header)


def read_state(path: StrPath, kind: str) -> SavedState:
    """Read what `write_state` wrote, refusing damage, another kind of file or a later version."""
    try:
        file = TensorFile(path)
    except ValueError as error:
        raise DamagedStateError(str(error)) from None
    header = file.metadata
    if header.get("kind") != kind:
        raise ValueError(f"{path} is not a {kind} checkpoint")
    if header.get("version") not in (_UNCHECKED_VERSION, str(STATE_VERSION)):
        raise ValueError(
            f"{path} has checkpoint format version {header.get('version')}, "
            f"and this pymlxc reads versions 1 to {STATE_VERSION}"
        )
    try:
        values = dict(json.loads(header["values"]))
        arrays = {
            group: [file.read(f"{group}.{index}") for index in range(count)]
            for group, count in json.loads(header["counts"]).items()
        }
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise DamagedStateError(f"{path} is damaged: {error!r}") from error
    if header["version"] != _UNCHECKED_VERSION and header.get("crc32") != _checksum(header, arrays):
        raise DamagedStateError(f"{path} is damaged: its content does not match its checksum")
    return SavedState(values, arrays)


def _checksum(header: dict[str, str], arrays: dict[str, list[Array]]) -> str:
    crc = zlib.crc32((header["counts"] + header["values"]).encode())
    for group in arrays.values():
        for array in group:
            for block in stored_blocks(array):
                crc = zlib.crc32(block, crc)
    return f"{crc:08x}"
