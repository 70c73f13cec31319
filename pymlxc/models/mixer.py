"""What the decoder needs of a block that passes information between positions."""

from collections.abc import Sequence
from typing import Any, Protocol

from pymlxc.core import Array
from pymlxc.models.span import Span


class State(Protocol):
    """What a mixer remembers of the tokens that it has read.

    One that can forget its latest tokens also has `KVCache`'s `trim`. One that holds keys and
    values also has its `contents`, `len` and `restore`.
    """

    def offset(self) -> int:
        """How many positions have been read."""

    def state(self) -> list[Array]:
        """The arrays that it holds."""

    def select(self, rows: Array) -> None:
        """Keep, reorder or repeat batch rows."""

    def copy(self) -> "State":
        """An independent state with the same contents."""


class Mixer(Protocol):
    """Every mixer ignores left padding, which is the tokens before their own `span.first`."""

    # Whether it also starts afresh where `span.first` changes, and so keeps joined rows apart.
    # It then mixes between `span.at_all` and `span.at_distinct`, since rows may share beginnings.
    joins_rows: bool

    def new_state(self, limit: int) -> State:
        """An empty state. Above 0, `limit` is how many positions generation looks back."""

    def forward(self, x: Array, span: Span, state: Any, /) -> Array:
        """[B, L, hidden] -> the same. It reads and extends its `state`, unless that is None."""


def offering(states: Sequence[State], method: str, task: str) -> list[Any]:
    """The states, if all have the optional `method` that `task` needs."""
    for index, state in enumerate(states):
        if not hasattr(state, method):
            raise ValueError(f"cannot {task}: layer {index} keeps a running state, not each token")
    return list(states)
