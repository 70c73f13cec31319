"""The precision of the CPU kernels' products."""

import contextlib
import contextvars
from collections.abc import Iterator

from pymlxc.common.precisions import PRECISIONS

_NAMES = (*PRECISIONS, "int8")
current = contextvars.ContextVar("precision", default="float32")


def is_narrow() -> bool:
    """Whether products of many rows round to bfloat16 now."""
    return current.get() == "bfloat16"


@contextlib.contextmanager
def cpu_precision(name: str) -> Iterator[None]:
    """Within the block, the CPU kernels that this thread calls multiply in this precision.

    "bfloat16" rounds both sides of a product and sums in float32. It is the faster where
    `provider_info()["fastest_precision"]` says so. The trainers follow their `precision` instead.

    "int8" is for decoding with 4-bit weights. It rounds the activations of products of at most
    24 rows to 8 bits, which is faster and changes the logits a little. All else stays float32.
    """
    if name not in _NAMES:
        raise ValueError(f"the precision must be {', '.join(PRECISIONS)} or int8, got {name!r}")
    token = current.set(name)
    try:
        yield
    finally:
        current.reset(token)
