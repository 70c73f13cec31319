"""What mixers share that keep a state of fixed size in place of keys and values."""

import copy

from pymlxc import core as mx
from pymlxc.core import Array


class RunningState:
    """A few arrays [B, ...] that stand for all the tokens read. It cannot go back."""

    def __init__(self) -> None:
        self.reset()

    def offset(self) -> int:
        return self._offset

    def len(self) -> int:
        return self._offset

    def state(self) -> list[Array]:
        return [array.clone() for array in self._arrays]

    def reset(self) -> None:
        self._arrays: list[Array] = []
        self._offset = 0

    def detach(self) -> None:
        mx.detach(*self._arrays)

    def select(self, rows: Array | list[int]) -> None:
        self._arrays = [mx.take(array, rows, 0) for array in self._arrays]

    def copy(self) -> "RunningState":
        return copy.copy(self)

    def advance(self, arrays: list[Array], count: int) -> None:
        """Hold the arrays that `count` more positions have left."""
        self._arrays, self._offset = arrays, self._offset + count


def held(state: object, empty: list[Array]) -> list[Array]:
    """The arrays of a layer's state, which are `empty` before its first token."""
    if state is None:
        return empty
    if not isinstance(state, RunningState):
        raise TypeError(
            f"a recurrent layer cannot use a {type(state).__name__}; use the model's new_cache()"
        )
    arrays = state.state() or empty
    found, needed = ([array.shape for array in side] for side in (arrays, empty))
    if found != needed:
        raise ValueError(f"the cache holds arrays of shapes {found}, and this input needs {needed}")
    return arrays


def latest(x: Array, count: int) -> Array:
    """The last positions of x [B, L, C], copied so that they do not keep the rest alive."""
    return mx.contiguous(x[:, -count:])
