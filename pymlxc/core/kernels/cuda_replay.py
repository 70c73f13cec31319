"""Runs a compiled function as one CUDA graph, recorded once for each shape (vendor/cuda/)."""

from collections.abc import Callable

from pymlxc.core import memory
from pymlxc.core.arrays import Array, list_ops, ops
from pymlxc.core.kernels import cuda
from pymlxc.core.native import Handle, handles, lib, query

_ListFunction = Callable[[list[Array]], list[Array]]
_SPARE_BYTES = 256 << 20


class Replays:
    """Runs pure functions, and computes the outputs of each in their order.

    Launching ops one by one takes the host longer than the GPU takes to run most of them.
    All calls share one block of memory, in which a buffer is reused as soon as it has been read.
    """

    def __init__(self) -> None:
        self._recordings: dict[object, Handle | None] = {}
        self._latest: Handle | None = None

    @property
    def memory(self) -> int:
        """The size of that block, which lies in MLX's cache between calls."""
        return 0 if self._latest is None else int(lib.pymlxc_cuda_replay_memory(self._latest))

    def forget(self) -> None:
        """Start afresh, so that the next block is no larger than its own call needs."""
        self._recordings, self._latest = {}, None

    @staticmethod
    def takes(arrays: list[Array]) -> bool:
        """Whether a call with these inputs is recorded, if its ops allow that."""
        return cuda.is_running() and _size(arrays) <= cuda.CHOICES.replay_bytes

    def run(self, function: _ListFunction, arrays: list[Array]) -> list[Array]:
        """`function(arrays)`. It may raise MLX's cache limit, which the caller must put back."""
        if not self.takes(arrays):
            return function(arrays)
        form = function, *((array.shape, array.dtype) for array in arrays)
        if form not in self._recordings:
            self._recordings[form] = self._record(function, arrays)
        if (recording := self._recordings[form]) is None:
            return function(arrays)
        outputs = list_ops.pymlxc_cuda_run(recording, arrays)
        # The cache must keep the block beside an update's buffers, or each step would record again.
        needed = self.memory + 3 * _size(arrays) + _SPARE_BYTES
        memory.set_cache_limit(max(memory.set_cache_limit(needed), needed))
        return outputs

    def _record(self, function: _ListFunction, arrays: list[Array]) -> Handle | None:
        # New arrays, so that no input is also another input or something that was captured.
        inputs = [ops.mlx_contiguous(array, False) for array in arrays]
        outputs = function(inputs)
        if not query("bool", lib.pymlxc_cuda_can_replay, inputs, outputs):
            return None
        self._latest = handles.pymlxc_cuda_replay(inputs, outputs, self._latest)
        return self._latest


def _size(arrays: list[Array]) -> int:
    return sum(array.num_bytes() for array in arrays)
