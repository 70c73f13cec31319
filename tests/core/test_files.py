"""safetensors, GGUF and exported functions: whole, cut short and lying."""

import io
import json
import os
import struct

import numpy as np
import pytest
import safetensors.numpy

from pymlxc import core as mx
from pymlxc.core.native import LEFT_OUT
from pymlxc.core.tensorfile import TensorFile
from support.arrays import close, normal, output_of, rand

HAS_GGUF = "mlx_load_gguf" not in LEFT_OUT
needs_gguf = pytest.mark.skipif(not HAS_GGUF, reason="this mlx-c has no GGUF")


@pytest.fixture
def path(tmp_path):
    """A name that would be a printf format, if an error of Apple's mlx-c quoted it."""
    return tmp_path / "100%s%n é"


def contents(tensors):
    return {name: (a.dtype, a.shape, a.bytes()) for name, a in dict(tensors).items()}


@pytest.mark.parametrize("dtype", mx.DType, ids=str)
def test_safetensors_round_trip(path, dtype):
    tensors = {"a%n": mx.array([[1, 0, 3]], dtype), "é": mx.array(1, dtype), "e": mx.zeros((0, 2))}
    mx.save_safetensors(path, tensors, {"note": "kept"})
    assert contents(mx.load_all_safetensors(path)) == contents(tensors)
    assert TensorFile(path).metadata == {"note": "kept"}


def test_the_reference_library_reads_and_writes_the_same(path):
    x = normal(2, 3)
    mx.save_safetensors(path, {"t": mx.array(x).T, "odd": mx.array([True])})
    close(safetensors.numpy.load_file(path)["t"], x.T, 0)
    safetensors.numpy.save_file({"b": x, "a": x[0]}, path)
    assert [name for name, _ in mx.load_safetensors(path)] == ["a", "b"]
    loaded = mx.load_all_safetensors(path)
    mx.save_safetensors(path, {"b": loaded["b"] * 2})
    close([mx.load_all_safetensors(path)["b"], loaded["a"]], [2 * x, x[0]], 0)
    assert (mx.map_get(loaded, "z"), mx.map_get(loaded, "a")[1]) == ((None, False), True)


def test_streams():
    tensors, stream = {"x": rand(2, 3), "blocks": mx.arange(2**20 + 3)}, io.BytesIO()
    mx.save_safetensors_to_writer(stream, 0, "memory", tensors)
    data = stream.getvalue()
    for load in (mx.load_safetensors_from_reader, mx.load_all_safetensors_from_reader):
        assert contents(load(io.BytesIO(data + b"more"), len(data), "memory")) == contents(tensors)
    with pytest.raises(ValueError, match="upload ends after 9"):
        mx.load_all_safetensors_from_reader(io.BytesIO(data[:9]), len(data), "upload")


def test_a_failed_save_leaves_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match="expected an Array"):
        mx.save_safetensors(path, {"x": rand(2), "y": None})
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


@pytest.mark.parametrize(
    "lie",
    [
        {"shape": [3]},
        {"shape": [-2]},
        {"shape": [2**32 + 2]},
        {"shape": [2**62, 2**62]},
        {"data_offsets": [0, 2**40]},
        {"data_offsets": [8, 0]},
        {"dtype": "F64"},
        {"dtype": "F8_E4M3", "shape": [8]},
        {"dtype": "%s%n"},
    ],
)
def test_a_lying_safetensors_header_is_refused(path, lie):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **lie}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(8))
    with pytest.raises(ValueError, match="not a usable safetensors file"):
        mx.load_all_safetensors(path)


@pytest.mark.parametrize("kind", ["safetensors", pytest.param("gguf", marks=needs_gguf)])
def test_every_truncation_is_refused(path, kind):
    getattr(mx, f"save_{kind}")(path, {"x": rand(2, 4)})
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(ValueError, match="not a usable"):
            getattr(mx, f"load_all_{kind}")(path)


def test_what_is_not_a_file_of_tensors(path):
    with pytest.raises(FileNotFoundError):
        mx.load_safetensors(path)
    with pytest.raises(IsADirectoryError):
        mx.import_function(path.parent)
    mx.save_safetensors(path, {})
    with pytest.raises(ValueError, match="no tensors"):
        mx.load_all_safetensors(path)
    os.mkfifo(path.parent / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        mx.load_safetensors(path.parent / "pipe")


def test_a_file_that_changes_while_it_is_read_raises(path):
    mx.save_safetensors(path, {"a": rand(2), "b": rand(2)})
    tensors = mx.load_safetensors(path)
    next(tensors)
    os.truncate(path, 20)
    with pytest.raises(OSError, match="changed while"):
        next(tensors)


@needs_gguf
def test_gguf_round_trip_and_the_reference_reader(path):
    gguf = pytest.importorskip("gguf")
    tensors = {"t": rand(2, 3).T, "h": rand(4).astype("float16"), "i": mx.arange(3)}
    mx.save_gguf(path, tensors)
    assert contents(mx.load_gguf(path)) == contents(mx.load_all_gguf(path)) == contents(tensors)
    for tensor in gguf.GGUFReader(path).tensors:
        close(tensor.data, tensors[tensor.name], 0)


@pytest.mark.skipif(HAS_GGUF, reason="this mlx-c has GGUF")
def test_a_provider_without_gguf_says_so(path):
    with pytest.raises(RuntimeError, match="which this mlx-c lacks"):
        mx.save_gguf(path, {"x": rand(2)})


@needs_gguf
def test_no_damaged_gguf_header_crashes(path):
    gguf = pytest.importorskip("gguf")
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q8_0
    writer.add_custom_alignment(32)
    writer.add_array("numbers", [1, 2])
    writer.add_array("words", ["a", "b"])
    writer.add_tensor("q.weight", gguf.quantize(normal(2, 32), kind), raw_dtype=kind)
    writer.add_tensor("f", normal(2, 4))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    loaded = mx.load_all_gguf(path)
    parts = (loaded[f"q.{part}"] for part in ("weight", "scales", "biases"))
    close(mx.dequantize(*parts, 32, 8), normal(2, 32), 0.03)
    program = """
        import os, pathlib
        from pymlxc import core as mx
        path, refused = pathlib.Path(os.environ["FILE"]), 0
        whole = path.read_bytes()
        for place in range(len(whole)):
            for byte in (0, 2, 9, 255):
                path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
                try:
                    [array.bytes() for _, array in mx.load_gguf(path)]
                except (ValueError, RuntimeError):
                    refused += 1
        print(refused)
    """
    assert int(output_of(program, FILE=str(path))) > 100


def test_an_exported_function_runs_in_another_process(path):
    weight = rand(3, 2)
    mx.export_function(path, mx.new_closure(lambda x: mx.tanh(x @ weight)), [rand(1, 3)])
    program = f"""
        from pymlxc import core as mx
        print(mx.import_function({str(path)!r}).apply(mx.ones((1, 3)))[0].floats())
    """
    close(np.array(json.loads(output_of(program))), np.tanh(weight.numpy().sum(0)))


def test_exported_keywords_and_shapes(path):
    closure = mx.new_closure_kwargs(lambda args, named: [args[0] - named["by"]])
    mx.export_function_kwargs(path, closure, [rand(2)], {"by": rand(2)}, True)
    imported = mx.import_function(path)
    close(imported.apply_kwargs([mx.ones(5)], {"by": mx.full(5, 3.0)}), [[-2] * 5])
    with pytest.raises(RuntimeError, match="No imported function found"):
        imported.apply(mx.ones(5))
    with pytest.raises(ValueError, match="must not contain %"):
        imported.apply_kwargs([], {"%n": rand(2)})
    imported.free()
    with pytest.raises(ValueError, match="freed"):
        imported.apply()


def test_a_failed_export_leaves_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError):
        mx.export_function(path, mx.new_closure(lambda x: 1 / 0), [rand(2)])
    assert path.read_bytes() == b"old"


def test_a_truncated_function_is_refused(path):
    mx.export_function(path, mx.new_closure(lambda x: x[1:] * rand(1)), [rand(2)])
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(ValueError, match="not a function that this MLX exported"):
            mx.import_function(path)


def test_captured_views_are_exported_with_their_own_values(path):
    views = [rand(2, 2).T, rand(2, 2)[::-1], mx.broadcast_to(rand(1), (2, 2))]
    mx.eval(*views)
    views.append(views[0] * 2)
    mx.export_function(path, mx.Closure(lambda xs: [xs[0] + view for view in views]), [rand(1)])
    close(mx.import_function(path)(mx.zeros(1)), views, 0)
