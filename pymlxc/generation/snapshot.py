"""KV snapshots, and go-mlx's byte format for them. docs/sessions.md gives the layout."""

import copy
import io
import os
import struct
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pymlxc.common.atomic import atomic_file
from pymlxc.common.records import StrPath, errors_about

KV_SNAPSHOT_VERSION = 3

_MAGIC = b"MLXKV001"
_FLOAT32, _Q8 = 0, 1
_SIZES = ("num_layers", "num_heads", "seq_len", "head_dim", "num_query_heads")
# An empty head is 8 bytes of file and hundreds of memory, so the file's size is no bound on them.
_MAX_HEADS = 65536
_MAX_LAYERS = 4096
_MAX_NAME_BYTES = 256


class KVSnapshotEncoding(str, Enum):
    """How keys and values are stored: exactly, or in a quarter of the space."""

    FLOAT32 = "float32"
    Q8 = "q8"


KV_SNAPSHOT_ENCODING_FLOAT32 = KVSnapshotEncoding.FLOAT32
KV_SNAPSHOT_ENCODING_Q8 = KVSnapshotEncoding.Q8


@dataclass
class KVSnapshotSaveOptions:
    """How a snapshot is written."""

    kv_encoding: KVSnapshotEncoding | str = KV_SNAPSHOT_ENCODING_FLOAT32


@dataclass
class KVHeadSnapshot:
    """One head's rotated keys and its values, each flat float32 [positions * head_dim]."""

    key: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    value: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, KVHeadSnapshot):
            return NotImplemented
        pairs = ((self.key, other.key), (self.value, other.value))
        return all(np.array_equal(mine, theirs, equal_nan=True) for mine, theirs in pairs)


@dataclass
class KVLayerSnapshot:
    """One layer's heads. Layers that share a cache have the same `cache_index`."""

    layer: int = 0
    cache_index: int = 0
    heads: list[KVHeadSnapshot] = field(default_factory=list)


@dataclass
class KVSnapshot:
    """A session's state on the host: its tokens, its caches and the logits of its next token.

    `seq_len` is the longest cache, and a sliding layer holds only its window. `num_heads` and
    `head_dim` are the first layer's.
    """

    version: int = KV_SNAPSHOT_VERSION
    architecture: str = ""
    tokens: list[int] = field(default_factory=list)
    generated: list[int] = field(default_factory=list)
    token_offset: int = 0  # the positions read; 0 means len(tokens)
    num_layers: int = 0
    num_heads: int = 0
    seq_len: int = 0
    head_dim: int = 0
    num_query_heads: int = 0
    logit_shape: list[int] = field(default_factory=list)
    logits: list[float] = field(default_factory=list, repr=False)
    layers: list[KVLayerSnapshot] = field(default_factory=list, repr=False)

    def head(self, layer: int, head: int) -> tuple[KVHeadSnapshot, bool]:
        """A copy of one head, and whether the snapshot has it."""
        for entry in self.layers:
            if entry.layer == layer and 0 <= head < len(entry.heads):
                return copy.deepcopy(entry.heads[head]), True
        return KVHeadSnapshot(), False

    def clone(self) -> "KVSnapshot":
        """A copy that shares nothing with this one."""
        return copy.deepcopy(self)

    def save(self, path: StrPath, kv_encoding: KVSnapshotEncoding | str = "float32") -> None:
        """Write a file that only its owner can read, since it holds the prompt."""
        if kv_encoding not in ("", "float32", "q8"):
            raise ValueError(f"kv_encoding must be 'float32' or 'q8', got {kv_encoding!r}")
        with atomic_file(os.path.expanduser(path), mode=0o600) as stream:
            _Writer(stream, self.version, quantised=kv_encoding == "q8").snapshot(self)

    def save_with_options(self, path: StrPath, opts: KVSnapshotSaveOptions) -> None:
        """As `save`, with the encoding in `opts`."""
        self.save(path, opts.kv_encoding)

    def marshal_binary(self) -> bytes:
        """The bytes that `save` would write."""
        stream = io.BytesIO()
        _Writer(stream, self.version, quantised=False).snapshot(self)
        return stream.getvalue()

    def unmarshal_binary(self, data: bytes) -> None:
        """Become the snapshot in `data`. Bad data leaves this one as it was."""
        vars(self).update(vars(_Reader(io.BytesIO(data), len(data)).snapshot()))


def load_kv_snapshot(path: StrPath) -> KVSnapshot:
    """Read a snapshot of version 1, 2 or 3."""
    with open(os.path.expanduser(path), "rb") as stream, errors_about(path):
        return _Reader(stream, os.fstat(stream.fileno()).st_size).snapshot()


def _check_version(version: int) -> None:
    if not 1 <= version <= KV_SNAPSHOT_VERSION:
        raise ValueError(
            f"KV snapshot version {version} is not supported; versions 1 to "
            f"{KV_SNAPSHOT_VERSION} are"
        )


class _Writer:
    def __init__(self, stream: BinaryIO, version: int, quantised: bool) -> None:
        self._stream, self._quantised = stream, quantised
        self._version = KV_SNAPSHOT_VERSION if quantised or not version else version
        _check_version(self._version)

    def snapshot(self, snapshot: KVSnapshot) -> None:
        name = snapshot.architecture.encode()
        self._pack(f"8sII{len(name)}s", _MAGIC, self._version, len(name), name)
        self._pack("5I", *(getattr(snapshot, size) for size in _SIZES))
        if self._version >= 2:
            self._pack("I", snapshot.token_offset or len(snapshot.tokens))
        self._integers(snapshot.tokens)
        if self._version >= 2:
            self._integers(snapshot.generated)
        self._pack("I", len(snapshot.layers))
        for layer in snapshot.layers:
            self._pack("iiI", layer.layer, layer.cache_index, len(layer.heads))
            for head in layer.heads:
                self._tensor(head.key)
                self._tensor(head.value)
        if self._version >= 2:
            self._integers(snapshot.logit_shape)
            self._floats(snapshot.logits)

    def _tensor(self, tensor: ArrayLike) -> None:
        values = np.ravel(np.asarray(tensor, np.float32))
        if self._quantised and np.isfinite(values).all():
            scale = np.abs(values).max(initial=0) / np.float32(127) or np.float32(1)
            steps = (values / scale).astype(np.float64)
            codes = np.trunc(steps + np.copysign(0.5, steps))  # halves go away from zero, as in Go
            self._pack("IIf", _Q8, values.size, scale)
            self._stream.write(np.clip(codes, -127, 127).astype(np.int8).tobytes())
            return
        if self._version >= 3:
            self._pack("I", _FLOAT32)
        self._floats(values)

    def _integers(self, values: list[int]) -> None:
        self._pack(f"I{len(values)}i", len(values), *values)

    def _floats(self, floats: ArrayLike) -> None:
        values = np.asarray(floats, "<f4")
        self._pack("I", values.size)
        self._stream.write(values.tobytes())

    def _pack(self, layout: str, *values: object) -> None:
        try:
            self._stream.write(struct.pack(f"<{layout}", *values))
        except struct.error as error:
            raise ValueError(f"a field of the KV snapshot does not fit 32 bits: {error}") from None


class _Reader:
    """Checks every count against the bytes that are left before it allocates anything."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._left = stream, size
        self._version, self._heads_left = 0, _MAX_HEADS

    def snapshot(self) -> KVSnapshot:
        if self._left < len(_MAGIC) or self._bytes(len(_MAGIC), "magic") != _MAGIC:
            raise ValueError(f"not a KV snapshot: it does not start with {_MAGIC.decode()}")
        self._version = self._count("version")
        _check_version(self._version)
        name = self._bytes(self._count("architecture bytes", _MAX_NAME_BYTES), "architecture")
        snapshot = KVSnapshot(self._version, name.decode(errors="replace"))
        for size in _SIZES:
            setattr(snapshot, size, self._count(size))
        offset = self._count("token offset") if self._version >= 2 else 0
        snapshot.tokens = self._array("<i4", "tokens").tolist()
        snapshot.token_offset = offset or len(snapshot.tokens)
        if self._version >= 2:
            snapshot.generated = self._array("<i4", "generated tokens").tolist()
        snapshot.layers = [self._layer() for _ in range(self._count("layers", _MAX_LAYERS))]
        if self._version >= 2:
            snapshot.logit_shape = self._array("<i4", "logit shape").tolist()
            snapshot.logits = self._array("<f4", "logits").tolist()
        return snapshot

    def _layer(self) -> KVLayerSnapshot:
        layer, cache_index = struct.unpack("<ii", self._bytes(8, "layers"))
        count = self._count("heads", self._heads_left)
        self._heads_left -= count
        heads = [KVHeadSnapshot(self._tensor(), self._tensor()) for _ in range(count)]
        return KVLayerSnapshot(layer, cache_index, heads)

    def _tensor(self) -> NDArray[np.float32]:
        encoding = self._count("tensor encoding") if self._version >= 3 else _FLOAT32
        if encoding == _FLOAT32:
            return self._array("<f4", "keys and values").astype(np.float32)
        if encoding != _Q8:
            raise ValueError(f"the KV snapshot has a tensor of unknown encoding {encoding}")
        count = self._count("keys and values")
        scale = np.frombuffer(self._bytes(4, "Q8 scale"), "<f4")
        if not np.isfinite(scale[0]):
            raise ValueError(f"the KV snapshot has a Q8 scale of {scale[0]}")
        codes = np.frombuffer(self._bytes(count, "keys and values"), np.int8)
        with np.errstate(over="ignore"):
            return np.asarray(codes * scale, np.float32)

    def _array(self, dtype: str, what: str) -> NDArray[Any]:
        return np.frombuffer(self._bytes(4 * self._count(what), what), dtype)

    def _count(self, what: str, limit: int = 2**32) -> int:
        count = int.from_bytes(self._bytes(4, what), "little")
        if count > limit:
            raise ValueError(f"the KV snapshot claims {count:,} {what}; the limit is {limit:,}")
        return count

    def _bytes(self, size: int, what: str) -> bytes:
        data = self._stream.read(size) if size <= self._left else b""
        if len(data) != size:
            raise ValueError(
                f"the KV snapshot is truncated: {what} needs {size:,} bytes "
                f"and {self._left:,} are left"
            )
        self._left -= size
        return data
