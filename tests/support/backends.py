"""Stand-ins that let a CPU take the Python paths of other backends."""

import contextlib
import ctypes

from pymlxc import core as mx
from pymlxc.core import _mlxc, device
from pymlxc.core.kernels import cpu, cuda, cuda_gate, delta_rule, gpu, metal, table
from pymlxc.core.native import lib

WORKING_SET = 12 << 30
_NO_FUSE, _ENABLED = 2, 3  # Of MLX's CompileMode.


def stack_projections(monkeypatch):
    """Models and `Projections` made from now on stack their weights, as on CUDA."""
    monkeypatch.setattr(table, "enabled", True)
    for backend in (cpu, gpu):
        monkeypatch.setattr(backend, "CHOICES", backend.CHOICES._replace(stack_multiple=8))


def pretend_cuda(monkeypatch):
    """Use the CUDA entries, with plain ops in place of the kernels in vendor/cuda/."""
    stack_projections(monkeypatch)
    monkeypatch.setattr(cuda, "in_use", lambda: table.enabled)
    _stand_in_for_kernels(monkeypatch)


def pretend_mac(monkeypatch):
    """Python sees a Mac with Metal as its default device. The ops still run on the CPU."""
    chosen = [1]
    monkeypatch.setattr(lib, "current_device", lambda: chosen[-1])
    monkeypatch.setattr(lib, "use_device", chosen.append)
    monkeypatch.setattr(lib, "mlx_set_default_device", lambda _: None)
    for module in (device, mx):
        monkeypatch.setattr(module, "gpu_available", lambda: True)
        monkeypatch.setattr(module, "metal_available", lambda: True)
    info = device.DeviceInfo(max_recommended_working_set_size=WORKING_SET, name="Pretended")
    monkeypatch.setattr(device, "get_device_info", lambda: info)
    monkeypatch.setattr(table, "enabled", True)
    for backend in (cpu, cuda):
        monkeypatch.setattr(backend, "_BUILT", False)
    metal.CHOICES.prepare.cache_clear()
    # MLX would run a C++ compiler for each fused kernel.
    monkeypatch.setattr(lib, "mlx_compile", lambda closure, _: closure)


@contextlib.contextmanager
def pretended_cuda_machine(monkeypatch):
    """Python sees CUDA as its default device, and compiles its gradients. Ops run on the CPU."""
    compile = lib.mlx_compile
    pretend_mac(monkeypatch)
    monkeypatch.setattr(lib, "mlx_compile", compile)
    for module in (device, mx):
        monkeypatch.setattr(module, "metal_available", lambda: False)
    monkeypatch.setattr(cuda, "_BUILT", True)
    _stand_in_for_kernels(monkeypatch)
    # MLX then merges equal work as ever, but fuses none, which would run a C++ compiler.
    set_mode = ctypes.CDLL(_mlxc.__file__)._ZN3mlx4core16set_compile_modeENS0_11CompileModeE
    set_mode(_NO_FUSE)
    try:
        yield
    finally:
        set_mode(_ENABLED)


def choose(monkeypatch, **choices):
    """Change some of CUDA's choices."""
    for backend in (cuda, gpu):
        monkeypatch.setattr(backend, "CHOICES", backend.CHOICES._replace(**choices))


def _stand_in_for_kernels(monkeypatch):
    monkeypatch.setattr(cuda, "_rows", _rows)
    monkeypatch.setattr(delta_rule, "_scan", _scan)
    monkeypatch.setattr(cuda_gate, "_multiplies", lambda _: cuda.in_use())
    monkeypatch.setattr(cuda_gate, "_run", _adapted_gate)


def _adapted_gate(matrices, scale, gelu):
    both, low, b, *seed = mx.depends(matrices, [])
    both = mx.addmm(both, low, b.T, scale)
    return _slope(lambda x: _gated(x, gelu), both, *seed) if seed else _gated(both, gelu)


def _gated(both, gelu):
    gate, up = mx.split(both, 2, axis=-1)
    return (mx.gelu_tanh if gelu else mx.silu)(gate) * up


def _turned(rows, cos, sin):
    length, half = cos.shape
    a, b = mx.split(rows.reshape(-1, length, rows.dim(1) // (2 * half), 2 * half), 2, axis=-1)
    cos, sin = cos[:, None], sin[:, None]
    return mx.concatenate([a * cos - b * sin, b * cos + a * sin], -1).reshape(rows.shape)


def _slope(fn, x, seed):
    return mx.vjp(lambda xs: [fn(xs[0])], [x], [seed])[1][0]


def _rows(name, setting, matrices, widths):
    matrices = mx.depends(matrices, [])  # As a kernel does, it shares no work with another call.
    x, *rest = matrices
    if name == "norm_backward":
        gain, d_kept, d_normed = rest
        results = [d_kept + _slope(lambda x: mx.rms_norm(x, gain[0], setting), x, d_normed)]
    elif name == "gated":
        results = [_gated(x, setting)]
    elif name == "gated_backward":
        results = [_slope(lambda x: _gated(x, setting), x, *rest)]
    else:
        *parts, cos, sin = matrices
        q, k, v = parts if name == "join_heads" else mx.split(x, [widths[0], sum(widths[:2])], 1)
        results = [_turned(q, cos, sin * setting), _turned(k, cos, sin * setting), v]
        results = [mx.concatenate(results, 1)] if name == "join_heads" else results
    assert [result.dim(1) for result in results] == list(widths)
    return [result.astype(x.dtype) for result in results]


def _scan(name, inputs, like):
    """The kernels of scans.cuh. Each token's vectors are rows [B, H, 1, D]."""
    decay, beta, state, *vectors = (x.astype(mx.DTYPE_FLOAT32) for x in inputs)
    backward = name in ("corrections_backward", "writes_backward")
    keys = vectors[0 if name == "reads_backward" else 1]
    s, found = state.reshape(state.dim(0), state.dim(2), -1, keys.dim(3)), {}
    for t in range(decay.dim(1))[:: -1 if backward else 1]:
        g, b, *token = (x[:, t, :, None] for x in (decay, beta, *vectors))
        if name == "delta_rule":
            q, k, v = token
            error = v - k @ _t(g * s)
            s = g * s + _t(b * error) * k
            found[t] = q @ _t(s), error
        elif name == "reads_backward":
            k, d_out, error, slope = token
            read, s = -b * slope @ (g * s), g * s + _t(b * error) * k
            found[t] = d_out @ s, read
        else:
            q, k, d_out, *known = token
            s = s + _t(d_out) * q
            slope = k @ _t(s)
            found[t] = (b * known[0] @ s if known else slope,)
            s = g * (s - _t(b * slope) * k)
    results = [mx.stack(x, 1)[:, :, :, 0] for x in zip(*map(found.get, sorted(found)), strict=True)]
    results = [*results, s.reshape(state.shape)][: len(like)]
    assert [result.shape for result in results] == [inputs[place].shape for place in like]
    return results


def _t(x):
    return mx.swapaxes(x, -1, -2)
