"""Compiled functions: traced once for each kind of input, with elementwise ops fused."""

import weakref

from pymlxc.core import random, trace
from pymlxc.core.arrays import Array, list_ops
from pymlxc.core.closure import (
    ArrayFunction,
    array_list,
    checked_callable,
    lasting_closure,
    outputs_of,
)
from pymlxc.core.native import Handle, handles
from pymlxc.core.trace import Transform


class CompiledFunc:
    """A compiled function. Made by `compile_shapeless`."""

    def __init__(self, fn: ArrayFunction, shapeless: bool = False) -> None:
        self._fn = checked_callable(fn)
        self._shapeless = bool(shapeless)
        self._closure: Handle | None = None

    def call(self, *inputs: Array) -> list[Array]:
        """Run the function. Its Python code runs only when MLX has no trace for these inputs."""
        arguments = array_list(inputs, "the inputs (spread a list with *)")
        if trace.is_tracing():
            # A cached trace would hold on to whatever traced arrays it captured the first time.
            return outputs_of(self._fn(arguments))
        if self._shapeless and not all(array.size for array in arguments):
            # Ops take short cuts for empty arrays, so such a trace would serve no other shape.
            return outputs_of(self._fn(arguments))
        # The key is an input so that random draws are not frozen into the trace.
        arguments.append(random.next_key())
        closure, self._closure = self._closure or self._compile(), None
        transform = Transform.SHAPELESS if self._shapeless else Transform.COMPILE
        outputs = trace.run(transform, list_ops.mlx_closure_apply, closure, arguments)
        # Kept only after success: MLX can cache a failed trace as one with no outputs.
        self._closure = closure
        return outputs

    __call__ = call

    def _compile(self) -> Handle:
        # The registry must not keep this object alive, through a function that refers to it.
        owner = weakref.proxy(self)

        def traced(arrays: list[Array]) -> list[Array]:
            with random.random_stream(arrays.pop()):
                return outputs_of(owner._fn(arrays))

        return handles.mlx_compile(lasting_closure(traced), self._shapeless)


def compile_shapeless(fn: ArrayFunction, shapeless: bool = False) -> CompiledFunc:
    """Compile `fn`, a function from a list of arrays to a list of arrays.

    It is traced again for each new combination of shapes and dtypes. With `shapeless`, one trace
    serves all shapes of equal rank, so `fn` must not use a shape as a number. Captured arrays and
    Python values are frozen into the trace.
    """
    return CompiledFunc(fn, shapeless)
