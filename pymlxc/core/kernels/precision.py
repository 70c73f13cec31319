"""The precision of the CPU kernels' products."""

import contextlib
import contextvars
from collections.abc import Iterator

from pymlxc.common.precisions import PRECISIONS

narrow = contextvars.ContextVar("narrow", default=False)


@contextlib.contextmanager
def cpu_precision(name: str) -> Iterator[None]:
    """Within the block, the CPU kernels that this thread calls multiply in this precision.

    "bfloat16" rounds both sides of a product and sums in float32. It is the faster where
    `provider_info()["fastest_precision"]` says so. The trainers follow their `precision` instead.
    """
    if name not in PRECISIONS:
        raise ValueError(f"the precision must be {' or '.join(PRECISIONS)}, got {name!r}")
    token = narrow.set(name == "bfloat16")
    try:
        yield
    finally:
        narrow.reset(token)
