"""Computing the work that ops have recorded."""

from pymlxc.core import closure, device, trace
from pymlxc.core.arrays import Array, ops
from pymlxc.core.native import IS_MLX_0_31, lib, query


def _eval_on_mlx_0_31(arrays: list[Array]) -> None:
    """`lib.evaluate` starts early and polls, which that version cannot do safely.

    An early start fails while another thread is in a backward rule. After any failure, reading
    what it had begun waits for ever.
    """
    try:
        lib.mlx_eval(arrays)
    except Exception:
        device.synchronize()  # What it had begun counts as ready before it is written.
        raise


_evaluate = _eval_on_mlx_0_31 if IS_MLX_0_31 else lib.evaluate


def eval(*outputs: Array | None) -> None:
    """Compute the arrays and wait for them. None is skipped.

    Ops only record their work. A loop should evaluate what it carries from one step to the next,
    or the record grows without end.

    Example:
        >>> total = mlx.zeros(2)
        >>> for _ in range(3):
        ...     total = total + 1
        ...     mlx.eval(total)
    """
    arrays = [array for array in outputs if array is not None]
    if trace.is_differentiating() and any(map(trace.is_traced, arrays)):
        _eval_keeping_graphs(arrays)
    else:
        _evaluate(arrays)


def eval_async(*outputs: Array | None) -> None:
    """Start computing the arrays. Reading one waits for it."""
    # MLX refuses an early start in parts of a transform. On 0.31, only a GPU is worth its risks.
    if trace.is_tracing() or (IS_MLX_0_31 and device.on_cpu()):
        eval(*outputs)
    else:
        arrays = [array for array in outputs if array is not None]
        lib.mlx_async_eval(arrays)
        lib.forget_depths(arrays)


def _eval_keeping_graphs(arrays: list[Array]) -> None:
    """Evaluate without cutting the graphs that a running derivative still needs.

    MLX keeps those of its tracers, but an inner derivative unmarks every tracer that it meets.
    Within a backward rule it keeps all graphs, so this runs one.
    """

    def backward(primals: list[Array], seeds: list[Array], _: list[Array]) -> list[Array]:
        _evaluate(arrays)
        return seeds

    rule = closure.new_closure(backward, lib.new_vjp_closure)
    scalar = ops.mlx_array_new_float32(0)
    lib.mlx_vjp(lib.mlx_custom_vjp(closure.new_closure(list), rule), [scalar], [scalar])


def materialize(*outputs: Array | None) -> None:
    """The same as `eval`. Unlike Go's, it raises on failure."""
    eval(*outputs)


def materialize_async(*outputs: Array | None) -> None:
    """The same as `eval_async`."""
    eval_async(*outputs)


def detach(*arrays: Array | None) -> None:
    """Cut arrays from the graphs that made them. MLX does that as it evaluates them."""
    for array in arrays:
        if array is not None and trace.is_traced(array):
            array.set(ops.mlx_stop_gradient(array))
    eval(*(array for array in arrays if array is not None and not trace.is_traced(array)))


def is_available(array: Array) -> bool:
    """Whether the value is there to be read, with nothing left to compute."""
    return bool(query("bool", lib._mlx_array_is_available, array))
