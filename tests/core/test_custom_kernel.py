"""Custom kernels run on whichever GPU there is. Their configs and refusals need none."""

import numpy as np
import pytest

import pymlxc as mlx
from support.arrays import close, normal

METAL = mlx.MetalKernel, mlx.MetalKernelConfig, "thread_position_in_grid.x"
CUDA = mlx.CudaKernel, mlx.CudaKernelConfig, "blockIdx.x * blockDim.x + threadIdx.x"
PRESENT = METAL if mlx.metal_available() else CUDA if mlx.gpu_available() else None
on_a_gpu = pytest.mark.skipif(not PRESENT, reason="needs a GPU")
BODY = """
    int i = {};
    if (i < COUNT) {{
        scaled[i] = T(twice(float(x[i])));
        sums[i] = NEGATE ? -(x[i] + y[i]) : x[i] + y[i];
    }}
"""


def configured(config_type):
    config = config_type()
    config.set_grid(100, 1, 1)
    config.set_thread_group(32, 1, 1)
    config.add_template_dtype("T", mlx.DTYPE_FLOAT16)
    config.add_template_int("COUNT", 90)
    config.add_template_bool("NEGATE", True)
    config.add_output_arg([100], mlx.DTYPE_FLOAT16)
    config.add_output_arg([10, 10], mlx.DTYPE_FLOAT32)
    config.set_init_value(7)
    config.set_verbose(False)
    return config


def kernel(body=BODY):
    kernel_type, _, thread = PRESENT
    header = "#define twice(x) (2 * (x))\n"
    return kernel_type("both", ["x", "y"], ["scaled", "sums"], body.format(thread), header)


@on_a_gpu
def test_a_kernel_with_templates_two_outputs_and_a_strided_input():
    x, y = normal(10, 10), normal(10, 10, seed=1)
    scaled, sums = kernel().apply(configured(PRESENT[1]), mlx.array(x).T, mlx.array(y))
    written = np.arange(100).reshape(10, 10) < 90
    assert scaled.dtype is mlx.DTYPE_FLOAT16
    close(scaled, np.where(written, 2 * x.T, 7).ravel(), 1e-2)
    close(sums, np.where(written, -(x.T + y), 7))


@on_a_gpu
def test_mistakes_raise_and_the_gpu_goes_on_working():
    config, x = configured(PRESENT[1]), mlx.ones(100)
    with pytest.raises(RuntimeError, match="inputs"):
        kernel().apply(config, x)
    with pytest.raises(TypeError, match="KernelConfig"):
        kernel().apply((CUDA if PRESENT is METAL else METAL)[1](), x, x)
    with pytest.raises(RuntimeError, match="nonsense"):
        mlx.eval(*kernel("nonsense;").apply(config, x, x))
    assert (mlx.ones(3) + 1).sum().item() == 6


@pytest.mark.parametrize("backend", [each for each in (METAL, CUDA) if each is not PRESENT])
def test_an_absent_back_end_is_named(backend):
    with pytest.raises(mlx.MLXError, match=r"needs MLX's (Metal|CUDA) back end"):
        backend[0]("name", ["x"], ["y"], "")


@pytest.mark.parametrize(("kernel_type", "config_type", "_"), [METAL, CUDA])
def test_bad_settings_and_a_freed_config(kernel_type, config_type, _):
    config = configured(config_type)
    with pytest.raises(ValueError, match="at least 1"):
        config.set_thread_group(0, 1, 1)
    with pytest.raises(ValueError, match="C identifier"):
        config.add_template_int("%n", 1)
    with pytest.raises(TypeError, match="list of names"):
        kernel_type("name", "xy", ["z"], "")
    config.free()
    config.free()
    with pytest.raises(ValueError, match="freed"):
        config.set_verbose(True)
