"""The processes of a data-parallel run. Alone, every exchange returns its input."""

import builtins
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from pymlxc import core as mx
from pymlxc.common.errors import MLXError
from pymlxc.common.records import plain, read_text
from pymlxc.core import Array, distributed
from pymlxc.train.loop.report import Totals
from pymlxc.train.loop.watchdog import watchdog

Item = TypeVar("Item")


def _is_launched() -> bool:
    """Whether this is one of several processes, by the variables that MLX and Open MPI use."""
    sizes = (os.environ.get(name, "1") for name in ("MLX_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"))
    hosts = os.environ.get("MLX_HOSTFILE") or os.environ.get("MLX_IBV_DEVICES")
    # mlx.launch writes a blank host file for a single process.
    return bool(hosts and read_text(hosts).strip()) or any(size != "1" for size in sizes)


class Ranks:
    """This process's place among the ranks, and the exchanges between them."""

    def __init__(self, backend: str, timeout: float) -> None:
        self._timeout = timeout
        self._group: distributed.Group | None = None
        self.rank, self.size = 0, 1
        if backend == "off" or (backend == "auto" and not _is_launched()):
            return
        if not _is_launched():
            raise ValueError(f"distributed={backend!r} needs a launcher; see docs/runs.md")
        with self._exchange():
            group = distributed.init(True, "any" if backend == "auto" else backend)
        if group.size() > 1:
            self._group, self.rank, self.size = group, group.rank(), group.size()

    def share_of(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's part of a micro-batch, which may be empty."""
        return items if self.size == 1 else items[self.rank :: self.size]

    def sum_arrays(self, arrays: list[Array]) -> list[Array]:
        """Arrays summed over the ranks in float32, in one message."""
        if self._group is None or not arrays:
            return arrays
        total = self._all_sum(mx.concatenate([a.astype(mx.DTYPE_FLOAT32) for a in arrays], None))
        pieces = mx.split(total, np.cumsum([array.size for array in arrays[:-1]]).tolist())
        return [piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)]

    def sum_totals(self, totals: Totals) -> Totals:
        """The totals of all ranks. Each must hold the same names in the same order."""
        if self._group is None:
            return totals
        numbers = [totals.tokens, totals.samples, *totals.sums.values(), *totals.counts.values()]
        tokens, samples, *rest = self._sum_numbers(numbers, np.float32)
        sums = dict(zip(totals.sums, rest[: len(totals.sums)], strict=True))
        counts = dict(zip(totals.counts, rest[len(totals.sums) :], strict=True))
        return Totals(sums, counts, round(tokens), round(samples))

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on some rank."""
        return flag if self._group is None else bool(self._sum_numbers([flag], np.int32)[0])

    def leader_arrays(self, arrays: list[Array]) -> list[Array]:
        """Rank 0's `arrays`. The other ranks' give only the shapes and dtypes."""
        if self._group is None:
            return arrays
        mine = arrays if self.rank == 0 else [mx.zeros_like(array) for array in arrays]
        shared = self.sum_arrays(mine)
        return [new.astype(old.dtype) for new, old in zip(shared, arrays, strict=True)]

    def leader_value(self, compute: Callable[[], Any]) -> Any:
        """The JSON value that `compute` gives on rank 0. Its refusal is raised on every rank."""
        if self._group is None:
            return compute()
        message: dict[str, Any] = {}
        if self.rank == 0:
            try:
                message = {"value": plain(compute())}
            except (ValueError, OSError) as error:
                self._leader_json({"error": str(error), "type": type(error).__name__})
                raise
        message = self._leader_json(message)
        if "error" in message:
            raise getattr(builtins, message["type"], ValueError)(f"rank 0: {message['error']}")
        return message["value"]

    def _leader_json(self, message: dict[str, Any]) -> dict[str, Any]:
        data = json.dumps(message).encode() if self.rank == 0 else b""
        (length,) = self._sum_numbers([len(data)], np.int32)
        return dict(json.loads(bytes(self._sum_numbers(list(data) or [0] * length, np.int32))))

    def _sum_numbers(self, numbers: Sequence[float], dtype: type[np.generic]) -> list[Any]:
        return list(self._all_sum(mx.from_numpy(np.array(numbers, dtype))).numpy().tolist())

    def _all_sum(self, array: Array) -> Array:
        assert self._group is not None
        # Local work ends first, so that the time-out measures only the wait for the others.
        mx.eval(array)
        with self._exchange():
            total = distributed.all_sum(array, group=self._group)
            mx.eval(total)
        return total

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        silence = (
            f"no answer from the other ranks within {self._timeout:g} s, so one has probably "
            "died; resume from the last checkpoint, or raise the distributed time-out"
        )
        try:
            with watchdog(self._timeout, silence):
                yield
        except MLXError as error:
            raise MLXError(f"the exchange with the other ranks failed: {error}") from error
