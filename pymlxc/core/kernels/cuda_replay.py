"""Runs a compiled function as one CUDA graph, recorded once for each shape (vendor/cuda/)."""

from collections.abc import Callable

from pymlxc.core.arrays import Array, list_ops, ops
from pymlxc.core.kernels import cuda
from pymlxc.core.native import Handle, handles, lib, query

_ListFunction = Callable[[list[Array]], list[Array]]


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

    def run(self, function: _ListFunction, arrays: list[Array]) -> list[Array]:
        size = sum(array.num_bytes() for array in arrays)
        if not cuda.is_running() or size > cuda.CHOICES.replay_bytes:
            return function(arrays)
        form = function, *((array.shape, array.dtype) for array in arrays)
        if form not in self._recordings:
            self._recordings[form] = self._record(function, arrays)
        if (recording := self._recordings[form]) is None:
            return function(arrays)
        return list_ops.mlx_closure_apply(recording, arrays)

    def _record(self, function: _ListFunction, arrays: list[Array]) -> Handle | None:
        # New arrays, so that no input is also another input or something that was captured.
        inputs = [ops.mlx_contiguous(array, False) for array in arrays]
        outputs = function(inputs)
        if not query("bool", lib.pymlxc_cuda_can_replay, inputs, outputs):
            return None
        self._latest = handles.pymlxc_cuda_replay(inputs, outputs, self._latest)
        return self._latest
