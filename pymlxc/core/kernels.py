"""The optional native fast paths (vendor/cpu/, vendor/cuda/), and when they apply.

Each computes in float32 and has one reverse-mode rule, for its activations only. Callers fall back
on plain ops when `usable` says no, so every transform keeps working.
"""

import os
import warnings
from collections.abc import Sequence

from pymlxc.core import device, loader, trace
from pymlxc.core.arrays import Array, list_ops, ops
from pymlxc.core.dtype import DType
from pymlxc.core.native import BUILD, c_string, ints, lib, text, version

_BUILT = hasattr(lib, "pymlxc_linear")
_FUSED_ON_GPU = hasattr(lib, "pymlxc_fast_cross_entropy")
_BUILT_FOR_CUDA = hasattr(lib, "pymlxc_cuda_rows")
CUDA_LANES = 8  # The CUDA kernels take rows whose width is a multiple of this.
_NARROW = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)
enabled = os.environ.get("PYMLXC_KERNELS", "1").lower() not in ("0", "off", "false", "no")


def _start() -> None:
    setting = os.environ.get("PYMLXC_NUM_THREADS") or "0"
    if not setting.isdecimal() or int(setting) > 1024:
        raise ImportError(f"PYMLXC_NUM_THREADS must be from 1 to 1024, got {setting!r}")
    blas = loader.find_blas()
    if blas is None:
        warnings.warn(
            "products on the CPU will be about 100 times slower: pip install scipy-openblas32",
            stacklevel=2,
        )
    level = os.environ.get("PYMLXC_CPU_LEVEL", "").encode()
    lib.pymlxc_start(os.fsencode(blas or ""), int(setting), level)


if _BUILT:
    _start()

# MLX's CUDA backend reads these when it starts. A user's own values stand.
_CUDA_DEFAULTS = {
    # By default it throws after some hundreds of new shapes, which a long run can reach.
    "MLX_ENABLE_CACHE_THRASHING_CHECK": "0",
    # Buffers are held until their graph has run, so smaller graphs keep the peak lower.
    "MLX_MAX_MB_PER_BUFFER": "100",
}
if "cuda" in BUILD.get("wheel", ""):
    for _name, _value in _CUDA_DEFAULTS.items():
        os.putenv(_name, os.environ.get(_name, _value))


def usable(*activations: Array, frozen: tuple[Array, ...] = ()) -> bool:
    """Whether a kernel may take these float arrays. It has no gradient for the `frozen` ones."""
    if not (_BUILT and enabled and device.on_cpu() and trace.is_first_order()):
        return False
    for array in activations + frozen:
        shape = array.shape
        if not shape or 0 in shape or array.dtype not in _NARROW:
            return False
    return not (any(map(trace.is_traced, frozen)) and trace.is_differentiating())


def training_on_gpu() -> bool:
    """Whether the backward passes that are written out for GPUs apply now."""
    return enabled and not device.on_cpu() and trace.is_differentiating() and trace.is_first_order()


def on_cuda() -> bool:
    """Whether the CUDA kernels serve the default device. They are built on Linux alone."""
    return _BUILT_FOR_CUDA and enabled and not device.on_cpu()


def usable_on_cuda(x: Array) -> bool:
    """Whether a CUDA kernel may take the rows of x now."""
    if not (on_cuda() and training_on_gpu()):
        return False
    return x.size > 0 and x.dtype in _NARROW and x.dim(-1) % CUDA_LANES == 0


def cuda_rows(
    kernel: str, setting: float, matrices: Sequence[Array], widths: Sequence[int]
) -> list[Array]:
    """Run a kernel of vendor/cuda/kernels.cuh on each row. It checks no shape."""
    return list_ops.pymlxc_cuda_rows(c_string(kernel), setting, matrices, *ints(widths))


def linear(
    x: Array,
    weight: Array,
    scales: Array | None = None,
    biases: Array | None = None,
    transpose: bool = True,
    bits: int = 0,
    experts: Array | None = None,
) -> Array:
    """`x @ weight.T`, or `x @ weight`, widening or dequantising the weight a panel at a time.

    With `experts`, `weight` is a stack of matrices, and each row of x names the one it meets.
    """
    return ops.pymlxc_linear(x, weight, scales, biases, experts, transpose, bits)


def take_tokens(x: Array, indices: Array) -> Array:
    """x [1, T, D] at indices [N] -> [1, N, D], clamping them."""
    return ops.pymlxc_take_tokens(x, indices)


def rms_norm(x: Array, weight: Array | None, eps: float) -> Array:
    return ops.pymlxc_rms_norm(x, weight, eps)


def gated(gate: Array, up: Array, gelu: bool) -> Array:
    return ops.pymlxc_gated(gate, up, gelu)


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """Rotary embedding of x [B, H, L, D] by tables [L, dims / 2]."""
    return ops.pymlxc_rotate(x, cos, sin)


def attention(
    q: Array, k: Array, v: Array, first: Array | None, scale: float, window: int, softcap: float
) -> Array:
    return ops.pymlxc_attention(q, k, v, first, scale, window, softcap)


def cross_entropy(logits: Array, safe_targets: Array) -> Array | None:
    """The float32 loss of each row from one kernel, ours or MLX's for GPUs, if either applies."""
    if usable(logits):
        return ops.pymlxc_cross_entropy(logits, safe_targets)
    on_gpu = _FUSED_ON_GPU and enabled and not device.on_cpu() and trace.is_first_order()
    if on_gpu and logits.size and logits.dtype in _NARROW:
        return ops.pymlxc_fast_cross_entropy(logits, safe_targets.astype(DType.INT32))
    return None


def provider_info() -> dict[str, object]:
    """The mlx-c provider, MLX's version, the default device, and the CPU's BLAS and kernels."""
    return {
        "provider": BUILD["provider"],
        "mlx": version(),
        "device": str(device.default_device()),
        "device_name": device.get_device_info().name,
        "blas": text(lib.pymlxc_blas_name()) if _BUILT else "MLX's own",
        "kernels": text(lib.pymlxc_level_name()) if _BUILT and enabled else "off",
        "threads": lib.pymlxc_thread_count() if _BUILT else 1,
    }
