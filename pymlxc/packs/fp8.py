"""Checkpoints in 8-bit floats, which are read as the dense weights that they stand for."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from pymlxc import core as mx
from pymlxc.core import Array, DType
from pymlxc.packs.schemes import ORIGINAL_MODEL
from pymlxc.packs.settings import Settings
from pymlxc.packs.view import View

# Despite the first's name, both multiply.
_SCALES = ("_scale_inv", "_scale")
# For engines that round activations and the cache to 8 bits too.
_UNUSED = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def widened(
    views: dict[str, View], narrow: Collection[str], config: Mapping[str, Any]
) -> dict[str, View]:
    """The tensors, with those in `narrow` scaled and in the dtype of the model's norms."""
    if not narrow:
        return views
    if any(name.endswith("_scale") for name in narrow):
        raise ValueError(f"NVFP4 weights are not supported; {ORIGINAL_MODEL}")
    table = Settings(config).section("quantization_config")
    block = table.integers("weight_block_size") or [128, 128]
    norms = (view.spec.dtype for name, view in views.items() if name.endswith("norm.weight"))
    dtype = next(norms, DType.BFLOAT16)
    dense = {name: view for name, view in views.items() if not name.endswith(_UNUSED)}
    for name in narrow:
        scales = next((dense.pop(name + end) for end in _SCALES if name + end in dense), None)
        if scales is None:
            raise ValueError(f"{name} holds FP8 values, and there is no {name}{_SCALES[0]}")
        shape = views[name].spec.shape
        steps = _steps(name, shape, scales.spec.shape, block)
        dense[name] = views[name].then(partial(_scaled, scales, steps, dtype), shape, dtype)
    warnings.warn(
        f"the FP8 weights are widened to {dtype}; `pymlxc quantize` makes a smaller model",
        stacklevel=2,
    )
    return dense


def _steps(
    name: str, shape: Sequence[int], grid: Sequence[int], block: Sequence[int]
) -> list[tuple[int, int]]:
    """Along each axis, the number of scales and how many values share one."""
    grid = [*grid, *[1] * (len(shape) - len(grid))]  # one scale in all, or one for each row
    stated = [*[1] * (len(shape) - len(block)), *block]
    steps = [
        (count, {1: size, size: 1}.get(count, step))
        for size, count, step in zip(shape, grid, stated, strict=False)
    ]
    if [-(-size // max(step, 1)) for size, (_, step) in zip(shape, steps, strict=True)] != grid:
        raise ValueError(
            f"the scales {grid} of {name} {list(shape)} do not fit weight_block_size = {block}"
        )
    return steps


def _scaled(scales: View, steps: list[tuple[int, int]], dtype: DType, codes: Array) -> Array:
    factors = scales.read().astype(DType.FLOAT32).reshape(*(count for count, _ in steps))
    for axis, (count, step) in enumerate(steps):
        if count > 1:
            factors = mx.take(factors, mx.arange(codes.dim(axis)) // step, axis)
    return (mx.from_fp8(codes, DType.FLOAT32) * factors).astype(dtype)
