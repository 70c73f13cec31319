"""An array that a traced function stores has no value afterwards, and any use of it raises."""

import pytest

from pymlxc import core as mx
from pymlxc.common.errors import MLXError
from pymlxc.core.export import export_traces

X = [[1.0, 2.0]]


def inside_a_gradient(fn, _):
    mx.value_and_grad(lambda xs: mx.vmap(fn)(xs)[0].sum()).apply(mx.array(X))


TRACES = {
    "compile": lambda fn, _: mx.compile_shapeless(fn)(mx.array(X)),
    "export": lambda fn, folder: export_traces(folder / "first.mlxfn", fn, [[mx.array(X)]]),
    "vmap": lambda fn, _: mx.vmap(fn)([mx.array(X)]),
    "vmap in a gradient": inside_a_gradient,
}
USES = {
    "read": lambda kept, _: kept.tolist(),
    "op": lambda kept, _: kept + 1,
    "eval_async": lambda kept, _: mx.eval_async(kept),
    "save": lambda kept, folder: mx.save_safetensors(folder / "x.safetensors", {"x": kept}),
    "compile": lambda kept, _: mx.compile_shapeless(lambda xs: xs[0] + kept)(mx.array(X)),
    "export": lambda kept, folder: export_traces(folder / "f", lambda _: kept, [[mx.array(X)]]),
}


@pytest.mark.parametrize("trace", TRACES)
def test_a_stored_stand_in_is_refused_and_a_stored_constant_is_not(trace, tmp_path):
    kept = []
    TRACES[trace](lambda xs: kept.extend([xs[0] * 2, mx.ones(1) * 2]) or xs, tmp_path)
    for use in USES.values():
        with pytest.raises(MLXError, match="has no value outside"):
            use(kept[0], tmp_path)
    assert "float32" in repr(kept[0])
    assert kept[1].tolist() == [2]


def test_one_trace_of_an_export_cannot_use_the_arrays_of_another(tmp_path):
    kept = []

    def remembering(xs):
        kept.append(xs[0] * 2)
        return xs[0] + kept[0]

    with pytest.raises(MLXError, match="has no value outside"):
        export_traces(tmp_path / "f", remembering, [[mx.ones(1)], [mx.ones(2)]])


@pytest.mark.parametrize("trace", TRACES)
def test_an_export_cannot_capture_the_stand_ins_around_it(trace, tmp_path):
    def exporting(outer):
        export_traces(tmp_path / "inner", lambda xs: xs[0] + outer[0], [[mx.ones(1)]])
        return outer

    with pytest.raises(RuntimeError, match="cannot export"):
        TRACES[trace](exporting, tmp_path)


def test_what_a_gradient_stores_keeps_its_value():
    kept = []
    mx.value_and_grad(lambda xs: kept.append(xs[0] * 2) or kept[0].sum()).apply(mx.array(X))
    assert kept[0].tolist() == [[2, 4]]
