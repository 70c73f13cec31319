"""The CPU's kernel for a decoding step, vendor/cpu/step.cpp. `models/step.py` has its inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymlxc.core import evaluation, host, trace
from pymlxc.core.arrays import Array, list_ops
from pymlxc.core.dtype import DType
from pymlxc.core.kernels import cpu
from pymlxc.core.kernels.precision import current, is_int8, is_narrow, note_product
from pymlxc.core.kernels.table import kernel
from pymlxc.core.native import ints, lib


def _function_of(layers: Sequence[Any]) -> object:
    """The native function that runs these `StepLayer`s, or None if it cannot read a weight."""
    parts: list[Array] = []
    forms, numbers = [is_narrow(), layers[0].hidden], []
    for layer in layers:
        forms += [layer.heads, layer.kv_heads, layer.head_dim, layer.activation == "gelu_tanh"]
        numbers += [layer.eps, layer.scale, layer.softcap, layer.residual_scale]
        numbers.append(layer.rotary.magnitude if layer.rotary else 1.0)
        vectors = [layer.rotary and host.from_numpy(layer.rotary.inverse), *layer.gains]
        forms += [0 if vector is None else vector.size for vector in vectors]
        parts += [vector for vector in vectors if vector is not None]
        for group in layer.projections:
            forms.append(len(group))
            for base, a, b, scale, _ in group:
                if not cpu.reads_layer(base, a, b):
                    return None
                cpu.describe_layer(base, a, b, parts, forms)
                numbers += [] if a is None else [scale]
    settings = host.from_numpy(np.array(numbers, np.float32))
    evaluation.eval(settings, *parts)
    return lib.pymlxc_token_step(parts, *ints(forms), settings)


def _takes(x: Array, span: Any, caches: Sequence[Any], step: Any) -> bool:
    if trace.is_tracing() or x.dtype is not DType.FLOAT32 or not cpu.takes(x):
        return False
    return step.fits(span, caches) and step.prepare(span, _function_of, current.get()) is not None


@kernel("token_step", _takes, ())
def _token_step(x: Array, span: Any, caches: Sequence[Any], step: Any) -> Array:
    buffers: list[Array] = []
    places: list[int] = []
    for cache, window in zip(caches, step.windows(span), strict=True):
        pair, place, count = cache._room()
        buffers += pair
        places += place, min(count, window or count)
    positions = host.from_numpy(np.array([*places, span.offset], np.int32))
    first = (
        host.from_numpy(np.zeros((span.rows, 1), np.int32)) if span.first is None else span.first
    )
    if is_int8():
        note_product(span.rows, ((each.bits, each.biases) for each in step.linears))
    x, *buffers = list_ops.mlx_closure_apply(step.prepared, [x, *buffers, positions, first])
    for cache, keys, values in zip(caches, buffers[::2], buffers[1::2], strict=True):
        cache._filled([keys, values])
    return x
