"""Which kernel runs an op. Each has one reverse-mode rule, so other transforms get plain ops."""

import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from pymlxc.core import trace
from pymlxc.core.arrays import Array, ops
from pymlxc.core.dtype import DType
from pymlxc.core.native import lib

_Function = TypeVar("_Function", bound=Callable[..., Any])
enabled = os.environ.get("PYMLXC_KERNELS", "1").lower() not in ("0", "off", "false", "no")


class Choices(NamedTuple):
    """What differs between backends, other than their kernels."""

    chunk_logits: int  # How many logits the fused loss holds at a time.
    widens: bool  # Whether 16-bit products are faster in float32.
    lora_dtypes: tuple[DType, ...]  # LoRA's products keep these. Others become float32.
    multiplies_codes: Callable[[Array, Array], bool]  # For x and scales; else it dequantises.
    teacher_logits: int = 2**22  # How many of a teacher's logits distillation holds at a time.
    stack_multiple: int = 0  # Projections whose widths it divides train as one. 0 stacks none.
    pad_multiple: int = 128  # Of padded lengths. cuDNN takes seconds to plan for each new one.
    splits_rows: bool = False  # Whether packed rows attend one by one, in place of under a mask.
    prepare: Callable[[], None] = lambda: None  # Runs before a model is loaded.
    fused_head: int = 0  # Wider heads miss fused attention. 0 is no limit.
    tile_elements: int = 0  # A checkpointed MLP holds this many of gate and up at a time. 0 is all.
    dense_elements: int = 0  # A larger weight is dequantised a quarter of this at a time.
    replay_bytes: int = 0  # A gradient is recorded if its inputs, which it copies, are no larger.


class Entry(NamedTuple):
    """One way to run an op. Both functions take the op's inputs."""

    accepts: Callable[..., Any]
    run: Callable[..., Any]
    gradients: tuple[int, ...] | None  # The places of the inputs that have one. None is all.


TABLE: defaultdict[str, list[Entry]] = defaultdict(list)


def op(name: str) -> Callable[[_Function], _Function]:
    """Make a function of plain ops the last entry of `name`. A call runs the first that fits."""

    def declare(plain: _Function) -> _Function:
        entries = TABLE[name]
        entries.append(Entry(lambda *_: True, plain, None))

        def dispatch(*inputs: object) -> object:
            tracing = trace.is_tracing()
            if enabled and (not tracing or trace.is_first_order()):
                for accepts, run, gradients in entries:
                    if accepts(*inputs) and (not tracing or _covers(gradients, inputs)):
                        return run(*inputs)
            return plain(*inputs)

        return cast(_Function, dispatch)

    return declare


def kernel(
    name: str, accepts: Callable[..., Any], gradients: tuple[int, ...]
) -> Callable[[_Function], _Function]:
    """Put a function ahead of the entries that `name` has so far."""

    def enter(run: _Function) -> _Function:
        TABLE[name].insert(0, Entry(accepts, run, gradients))
        return run

    return enter


def _covers(gradients: tuple[int, ...] | None, inputs: tuple[object, ...]) -> bool:
    if gradients is None or not trace.is_differentiating():
        return True
    for place, x in enumerate(inputs):  # A plain loop, since every op of a step comes by here.
        if place not in gradients and isinstance(x, Array) and not are_constant(x):
            return False
    return True


def are_constant(*inputs: object) -> bool:
    """Whether no array among these can need a gradient."""
    arrays = [x for x in inputs if isinstance(x, Array)]
    # When a checkpoint recomputes, a weight becomes its traced twin only on passing through an op.
    return not any(x.dtype.is_floating and trace.is_traced(ops.mlx_array_set(x)) for x in arrays)


def suit(*arrays: Array | None) -> bool:
    """Whether each array has axes, elements, and floats of at most 32 bits."""
    suits: bool = lib.are_filled_floats(arrays)  # In C++, since this runs for every op.
    return suits


def training() -> bool:
    """Whether a backward pass that is written out applies now."""
    return enabled and trace.is_differentiating() and trace.is_first_order()
