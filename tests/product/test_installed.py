"""The build against an installed mlx-c whose headers differ from our table."""

import importlib
import subprocess

import pytest

from support.arrays import output_of
from support.project import ROOT

SCAN = "mlx_array* res, const mlx_array a, int axis, bool reverse, bool inclusive"
# Each function of mlx-c 0.8 that differs, with a body whose result shows what it was given.
LATER = {
    **{f"mlx_{name}_axis({SCAN}, const mlx_stream s)": "axis + 10 * reverse + 100 * inclusive"
       for name in ("cummax", "cummin", "logcumsumexp")},
    **{f"mlx_{name}_axis({SCAN}, mlx_optional_dtype dtype, const mlx_stream s)":
       "axis + 10 * reverse + 100 * inclusive + 1000 * dtype.has_value"
       for name in ("cumsum", "cumprod")},
    "mlx_cumsum(mlx_array* res, const mlx_array a, bool reverse, bool inclusive, "
    "mlx_optional_dtype dtype, const mlx_stream s)": "-1",
    "mlx_trace_axes(mlx_array* res, const mlx_array a, int offset, int axis1, int axis2, "
    "mlx_dtype dtype, const mlx_stream s)": "offset + 10 * axis1 + 100 * axis2",
    "mlx_fast_scaled_dot_product_attention(mlx_array* res, const mlx_array queries, "
    "const mlx_array keys, const mlx_array values, float scale, const char* mask_mode, "
    "const mlx_array mask /* may be null, int */, const mlx_array sinks, bool force_fused, "
    "const mlx_stream s)": "scale + 10 * force_fused",
    "mlx_gather_qmm(mlx_array* res, const mlx_array x, const mlx_array w, const mlx_array scales, "
    "const mlx_array biases, const mlx_array lhs, const mlx_array rhs, bool transpose, "
    "mlx_optional_int group_size, mlx_optional_int bits, const char* mode, "
    "const mlx_array global_scale, bool sorted, const mlx_stream s)":
        "sorted + 10 * bool(global_scale.ctx)",
    "mlx_distributed_group_get_rank(int* res, mlx_distributed_group group)": "*res = 3, 0",
    "mlx_distributed_group_get_size(int* res, mlx_distributed_group group)": "*res = 4, 0",
}  # fmt: skip
CALLS = {
    "mlx_cumsum(0, {}, 2, false, true, {})": 102,
    "mlx_cumprod(0, {}, 2, true, false, {})": 12,
    "mlx_cummax(0, {}, 1, false, true, {})": 101,
    "mlx_cummin(0, {}, 1, true, true, {})": 111,
    "mlx_logcumsumexp(0, {}, 3, false, false, {})": 3,
    "mlx_trace(0, {}, 1, 2, 3, {}, {})": 321,
    "mlx_fast_scaled_dot_product_attention(0, {}, {}, {}, 5, 0, {}, {}, {})": 5,
    "mlx_gather_qmm(0, {}, {}, {}, {}, {}, {}, false, {}, {}, 0, true, {})": 1,
    "mlx_distributed_group_rank({})": 3,
    "mlx_distributed_group_size({})": 4,
}


@pytest.fixture
def build(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("build_ffi")


@pytest.fixture
def fit(build, tmp_path):
    """Fit to headers that are our table's, less some functions and with other declarations."""
    usual, variants = (
        build.read_interface(ROOT / f"vendor/mlxc/{name}.txt") for name in ("interface", "variants")
    )

    def fit(without=(), declarations=()):
        kept = [function for function in usual.functions if function.name not in without]
        header = build.emit_provider.header(build.Interface(usual.handles, kept))
        path = tmp_path / "include/mlx/c/mlx.h"
        path.parent.mkdir(parents=True)
        path.write_text(header + "".join(f"int {text};\n" for text in declarations))
        return build.installed.fit(tmp_path, usual, variants)

    return fit


def test_the_usual_headers_need_no_change(fit):
    found = fit()
    assert (found.adapters, found.left_out) == ("", [])


def test_later_forms_are_called_with_the_same_arguments(fit, build, tmp_path):
    found = fit([call.partition("(")[0] for call in CALLS], LATER)
    assert not found.left_out
    program = [
        '#include <cstdio>\n#include "include/mlx/c/mlx.h"',
        *(f"int {declaration} {{ return {value}; }}" for declaration, value in LATER.items()),
        "namespace shim { void succeed(int) {} }",
        found.adapters,
        "int main() {",
        *(f'std::printf("%d ", shim::{call});' for call in CALLS),
        "}",
    ]
    (tmp_path / "main.cpp").write_text("\n".join(program))
    compile_it = [*build.target.compiler(), "-std=c++20", f"-I{ROOT / 'vendor'}", "main.cpp"]
    subprocess.run(compile_it, cwd=tmp_path, check=True)
    assert list(map(int, subprocess.check_output(tmp_path / "a.out").split())) == [*CALLS.values()]


def test_an_optional_function_that_does_not_fit_is_left_out(fit):
    kron = "mlx_kron(mlx_array* res, const mlx_array a, float b, const mlx_stream s)"
    found = fit(["mlx_kron", "mlx_linalg_svd"], [kron])
    assert found.left_out == ["mlx_kron", "mlx_linalg_svd"]
    assert not {function.name for function in found.interface.functions} & set(found.left_out)


def test_a_function_that_was_left_out_raises_when_called():
    program = """
        import json
        loads = json.loads
        json.loads = lambda text: loads(text) | {"left_out": "mlx_kron"}
        import pymlxc as mlx
        try:
            mlx.kron(mlx.ones(2), mlx.ones(2))
        except mlx.MLXError as error:
            print(error)
    """
    assert "needs mlx_kron, which this mlx-c lacks" in output_of(program)


def test_needed_functions_that_do_not_fit_give_one_message(fit):
    matmul = "mlx_matmul(mlx_array* res, mlx_array a, mlx_array b, bool new_one, mlx_stream s)"
    expected = "lacks mlx_cumsum, has an unknown form of mlx_matmul. Install .* unset MLX_C_PREFIX"
    with pytest.raises(SystemExit, match=expected):
        fit(["mlx_matmul", "mlx_cumsum"], [matmul])
