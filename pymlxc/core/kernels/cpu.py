"""The kernels in vendor/cpu/, and the CPU's choices."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymlxc.common.containers import cpu_quota
from pymlxc.core import device, indexing, loader, trace
from pymlxc.core.arrays import Array, list_ops, live, ops
from pymlxc.core.dropout import dropout_key
from pymlxc.core.dtype import DType
from pymlxc.core.kernels import table
from pymlxc.core.kernels.precision import is_int8, is_narrow, note_product
from pymlxc.core.kernels.table import Choices, are_constant, kernel, suit
from pymlxc.core.native import BUILD, ints, lib, query, text, version
from pymlxc.core.shaping import broadcast_to, stack

_BY_BYTES = 256  # As kByBytes in vendor/cpu/cpu.h.
_MOST_THREADS = 64  # As kMostThreads in vendor/cpu/runtime.h.
_BUILT = hasattr(lib, "pymlxc_linear")
# MLX sends only dense float32 and float64 products to BLAS.
CHOICES = Choices(
    chunk_logits=2**24, widens=True, lora_dtypes=(DType.FLOAT64,), multiplies_codes=lambda *_: False
)


def _start() -> None:
    setting = os.environ.get("PYMLXC_NUM_THREADS") or "0"
    if not setting.isdecimal() or int(setting) > 1024:
        raise ImportError(f"PYMLXC_NUM_THREADS must be from 1 to {_MOST_THREADS}, got {setting!r}")
    if int(setting) > _MOST_THREADS:
        notice = f"PYMLXC_NUM_THREADS is {setting}, but at most {_MOST_THREADS} threads are used"
        warnings.warn(notice, stacklevel=2)
    blas = loader.find_blas()
    if blas is None:
        warnings.warn(
            "products on the CPU will be about 100 times slower: pip install scipy-openblas32",
            stacklevel=2,
        )
    level = os.environ.get("PYMLXC_CPU_LEVEL", "").encode()
    lib.pymlxc_start(os.fsencode(blas or ""), int(setting), cpu_quota(), level)


if _BUILT:
    _start()


def takes(*arrays: Array | None) -> bool:
    """Whether the kernels can run on these arrays now."""
    return _BUILT and device.on_cpu() and suit(*arrays)


def _reads(w: Array, scales: Any, biases: Any, bits: int) -> bool:
    if scales is None:
        return suit(w)
    if biases is None:  # Of the float modes, MXFP4 has a scale for every four words of 4-bit codes.
        return bits == 4 and w.dim(-1) == 4 * scales.dim(-1)
    return bits in (4, 8) and scales.dtype is biases.dtype and suit(scales)


def _form(bits: int) -> int:
    """The bits of codes, as the kernels take them in the present precision."""
    return bits | _BY_BYTES if is_int8() else bits


def _takes_weight(x: Array, w: Array, scales: Any, biases: Any, bits: int, *_: Any) -> bool:
    return takes(x) and _reads(w, scales, biases, bits)


@kernel("linear", lambda x, w: takes(live(x), live(w)) and w.shape[1:] == x.shape[-1:], (0, 1))
def _linear(x: Array, w: Array) -> Array:
    return list_ops.pymlxc_project(x, [w], *ints([0, 0, 0]), 1.0, 1.0, is_narrow())[0]


def _reads_matrix(site: Any) -> bool:
    shape, scales = live(site.weight).shape, site.scales
    if len(shape) != 2 or not _reads(site.weight, scales, site.biases, site.bits):
        return False
    return scales is None or (
        scales.shape[-1] * site.group_size == shape[1] * 32 // site.bits
        and (not trace.is_differentiating() or are_constant(scales, site.biases))
    )


def reads_layer(base: Any, a: Array | None, b: Array | None) -> bool:
    """Whether the kernels can read a Linear and its adapter's factors."""
    if not (_reads_matrix(base) and suit(base.bias, a, b)):
        return False
    return base.bias is None or base.bias.shape == base.weight.shape[:1]


def describe_layer(
    base: Any, a: Array | None, b: Array | None, parts: list[Array], forms: list[int]
) -> None:
    """Add a layer to `parts` and `forms`, as vendor/cpu/cpu.h has them."""
    codes = () if base.scales is None else (base.scales, base.biases)
    parts += [part for part in (base.weight, *codes, base.bias, a, b) if part is not None]
    bits = _form(base.bits) if codes else 0
    forms += [bits, base.bias is not None, 0 if a is None else a.shape[0]]


def _takes_layers(x: Array, layers: Any, *_: Any) -> bool:
    return takes(live(x)) and all(reads_layer(*layer) for layer in layers)


@kernel("adapted", _takes_layers, (0,))
def _adapted(x: Array, layers: Any, scale: float, keep: float) -> list[Array]:
    parts: list[Array] = []
    forms: list[int] = []
    for base, a, b in layers:
        describe_layer(base, a, b, parts, forms)
        if a is not None and keep < 1:
            parts.append(dropout_key())
    if is_int8():
        note_product(x.size // x.dim(-1), ((base.bits, base.biases) for base, *_ in layers))
    return list_ops.pymlxc_project(x, parts, forms, len(forms), scale, keep, is_narrow())


@kernel("quantized", lambda x, w, *rest: w.ndim == 2 and _takes_weight(x, w, *rest), (0,))
def _quantized(
    x: Array, w: Array, scales: Any, biases: Any, bits: int, _: int, transpose: bool, __: str
) -> Array:
    if transpose and is_int8():
        note_product(x.size // x.dim(-1), [(bits, biases)])
    return ops.pymlxc_linear(x, w, scales, biases, None, transpose, _form(bits), is_narrow())


def _takes_experts(
    x: Array, chosen: Array, w: Array, scales: Any, biases: Any, bits: int, *_: Any
) -> bool:
    if not (chosen.size and w.ndim == 3 and _takes_weight(x, w, scales, biases, bits)):
        return False
    return x.shape[-2:] == (1, w.dim(2) if scales is None else w.dim(2) * 32 // bits)


@kernel("experts", _takes_experts, (0,))
def _experts(
    x: Array, chosen: Array, w: Array, scales: Any, biases: Any, bits: int, *_: Any
) -> Array:
    shape = np.broadcast_shapes(chosen.shape, x.shape[:-2])
    rows = broadcast_to(x, (*shape, *x.shape[-2:]))
    chosen = broadcast_to(indexing.in_range(chosen, w.dim(0), negative=False), shape)
    if is_int8():  # Each expert's rows are a product of their own.
        note_product(chosen.size // w.dim(0), [(bits, biases)])
    return ops.pymlxc_linear(rows, w, scales, biases, chosen, True, _form(bits), is_narrow())


def _takes_table(table: Any, ids: Array, dtype: DType | None) -> bool:
    if not (dtype is DType.FLOAT32 and takes() and ids.ndim and ids.size):
        return False
    return _reads_matrix(table) and (not trace.is_differentiating() or are_constant(table.weight))


@kernel("table_rows", _takes_table, ())
def _table_rows(table: Any, ids: Array, _: DType) -> Array:
    return ops.pymlxc_table_rows(ids, table.weight, table.scales, table.biases, table.bits)


def _takes_head(hidden: Array, head: Any, *_: Any) -> bool:
    # Narrower hidden states would have their logits rounded, and int8 is for decoding's products.
    if hidden.dtype is not DType.FLOAT32 or not takes(hidden) or is_int8():
        return False
    fits = reads_layer(head, None, None) and head.in_features == hidden.dim(1)
    return fits and are_constant(head.weight, head.bias)


@kernel("head_loss", _takes_head, (0,))
def _head_loss(hidden: Array, head: Any, targets: Array, softcap: float) -> Array:
    parts: list[Array] = []
    forms: list[int] = []
    describe_layer(head, None, None, parts, forms)
    has_gradient = trace.is_differentiating() and not are_constant(hidden)
    options = softcap or 0.0, has_gradient, is_narrow()
    return ops.pymlxc_head_loss(hidden, targets, parts, *forms[:2], *options)


def _takes_parts(arrays: Sequence[Array]) -> bool:
    # A lone array needs no copy.
    if len(arrays) < 2 or trace.is_differentiating() or not takes(*arrays):
        return False
    return all(array.dtype is DType.FLOAT32 for array in arrays)


def _takes_gate(gate: Array, up: Array, activation: str) -> bool:
    return takes(gate, up) and gate.shape == up.shape and activation in ("silu", "gelu_tanh")


@kernel("gated", _takes_gate, (0, 1))
def _gated(gate: Array, up: Array, activation: str) -> Array:
    return ops.pymlxc_gated(gate, up, activation == "gelu_tanh")


@kernel("rotate", lambda _, x: takes(x), (1,))
def _rotate(rotation: Any, x: Array) -> Array:
    return ops.pymlxc_rotate(x, *rotation.tables)


@kernel("attention", lambda q, k, v, mask, *_: mask is None and takes(q, k, v), (0, 1, 2))
def _attention(q: Array, k: Array, v: Array, _: None, sinks: Any, __: Any, options: Any) -> Array:
    return ops.pymlxc_attention(q, k, v, sinks, *options, is_narrow())


@kernel("self_attention", lambda q, k, v, *_: takes(q, k, v), (0, 1, 2))
def _self_attention(
    q: Array, k: Array, v: Array, width: int, rotation: Any, _: Any, options: Any
) -> Array:
    tables, (first, *others) = (None, None) if rotation is None else rotation.tables, options
    return ops.pymlxc_self_attention(q, k, v, *tables, first, width, *others, is_narrow())


@kernel("causal", lambda q, k, v, _: q.dim(2) <= k.dim(2) and takes(q, k, v), (0, 1, 2))
def _causal(q: Array, k: Array, v: Array, scale: float) -> Array:
    return ops.pymlxc_attention(q, k, v, None, None, scale, 0, 0.0, is_narrow())


@kernel("adamw", lambda p, *_: takes(p), ())
def _adamw(p: Array, m: Array, v: Array, g: Array, *terms: Array) -> list[Array]:
    return list_ops.pymlxc_adamw(p, m, v, g, stack(terms))


if _BUILT:  # These take the op's inputs as they are.
    kernel("rms_norm", lambda x, weight, _: takes(x, weight), (0, 1))(ops.pymlxc_rms_norm)
    kernel("kept_and_normed", lambda x, w, _: takes(x, w), (0, 1))(ops.pymlxc_kept_and_normed)
    kernel("residual_sum", lambda a, b: takes(a, b) and a.shape == b.shape, (0, 1))(ops.pymlxc_add)
    kernel("join", _takes_parts, ())(ops.pymlxc_join)
    kernel("square_sum", takes, ())(ops.pymlxc_square_sum)
    kernel("take_tokens", lambda x, _: takes(x), (0,))(ops.pymlxc_take_tokens)
    kernel("cross_entropy", lambda logits, _: takes(logits), (0,))(ops.pymlxc_cross_entropy)


def in_use() -> bool:
    """Whether this build has the kernels, and they are on."""
    return _BUILT and table.enabled


def fastest_precision() -> str:
    """That in which this CPU's kernels multiply faster."""
    return "bfloat16" if in_use() and lib.pymlxc_has_bfloat16() else "float32"


def eval_directly(*outputs: Array) -> bool:
    """Run the kernels that these need. Returns whether that is all, with no op left for `eval`.

    Inside a gradient it only starts them, and a call after the gradient takes up their results.
    After a MemoryError, no array of their graph may be read.
    """
    if not (in_use() and device.on_cpu() and trace.running() in ((), (trace.Transform.REVERSE,))):
        return False
    return bool(query("bool", lib.pymlxc_eval_directly, outputs))


def watch_kernels() -> Callable[[], None]:
    """A check that raises MemoryError if any kernel has run out of memory since this call.

    After `eval_async`, MLX tells only the next evaluation, which may be another thread's.
    """
    count = lib.pymlxc_failed_kernels if _BUILT else int
    before = count()

    def check() -> None:
        if count() != before:
            raise MemoryError("out of memory in a CPU kernel")

    return check


def keep_pages(limit: int) -> int:
    """Let the kernels keep this many bytes of freed memory for reuse. Returns the earlier limit."""
    return int(lib.pymlxc_keep_pages(limit)) if _BUILT else 0


def provider_info() -> dict[str, object]:
    """The mlx-c provider, MLX's version, the default device, and the CPU's BLAS and kernels."""
    return {
        "provider": BUILD["provider"],
        "mlx": version(),
        "device": str(device.default_device()),
        "device_name": device.get_device_info().name,
        "blas": text(lib.pymlxc_blas_name()) if _BUILT else "MLX's own",
        "kernels": text(lib.pymlxc_level_name()) if in_use() else "off",
        "fastest_precision": fastest_precision(),
        "threads": lib.pymlxc_thread_count() if _BUILT else 1,
    }
