"""The precision of the CPU kernels' products."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterable, Iterator

from pymlxc.common.precisions import PRECISIONS
from pymlxc.core import trace

_NAMES = (*PRECISIONS, "int8")
current = contextvars.ContextVar("precision", default="float32")
_FEW_ROWS = 24  # As kFewRows in vendor/cpu/product.cpp.
# For each block that is open, a list that is empty until a product has been rounded in it.
_open = contextvars.ContextVar[tuple[list[bool], ...]]("blocks", default=())


def is_narrow() -> bool:
    """Whether products of many rows round to bfloat16 now."""
    return current.get() == "bfloat16"


def is_int8() -> bool:
    """Whether products of a few rows round to bytes now. A trace would outlive the block."""
    return current.get() == "int8" and not trace.is_tracing()


def note_product(rows: int, weights: Iterable[tuple[int, object]]) -> None:
    """Tell the int8 blocks if they change this product. Each weight is its bits and biases."""
    if rows <= _FEW_ROWS and any(bits == 4 and biases is not None for bits, biases in weights):
        for rounded in _open.get():
            rounded[:] = [True]


@contextlib.contextmanager
def cpu_precision(name: str) -> Iterator[None]:
    """Within the block, the CPU kernels that this thread calls multiply in this precision.

    "bfloat16" rounds both sides of a product and sums in float32. It is the faster where
    `provider_info()["fastest_precision"]` says so. The trainers follow their `precision` instead.

    "int8" is for decoding with 4-bit weights. It rounds the activations of products of at most
    24 rows to 8 bits, which is faster and changes the logits a little. All else stays float32,
    and a block in which nothing was rounded ends with a warning.
    """
    if name not in _NAMES:
        raise ValueError(f"the precision must be {', '.join(PRECISIONS)} or int8, got {name!r}")
    rounded: list[bool] = []
    token, outer = current.set(name), _open.set((*_open.get(), rounded))
    try:
        yield
    finally:
        current.reset(token)
        _open.reset(outer)
    if name == "int8" and not rounded:
        warnings.warn(
            'cpu_precision("int8") changed nothing: it needs the CPU kernels, affine 4-bit '
            f"weights and at most {_FEW_ROWS} rows, on the block's own thread and outside training",
            stacklevel=3,
        )
