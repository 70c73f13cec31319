"""A tensor that is made from stored ones when it is read."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pymlxc.core import Array, DType
from pymlxc.core.tensorfile import TensorSpec


class View(NamedTuple):
    """What a tensor will be, the file that it belongs with, and how to get it."""

    spec: TensorSpec
    file: Path
    read: Callable[[], Array]

    def then(
        self, change: Callable[[Array], Array], shape: tuple[int, ...], dtype: DType | None = None
    ) -> "View":
        """The tensor after a `change` that gives it this shape and dtype."""
        spec = TensorSpec(self.spec.dtype if dtype is None else dtype, shape)
        return View(spec, self.file, lambda: change(self.read()))
