"""Runs vendor/cuda/attention.cpp's launches on a CPU, with the C++ in warps/."""

import ast
import ctypes
import math
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

VENDOR = Path(__file__).parents[2] / "vendor"
_WARPS = Path(__file__).with_name("warps")
_DTYPES = ("bfloat16", "float16", "float32", "int32")  # In the order of warps/mlx/mlx.h.
_C_TYPES = ("pymlxc::bf16", "pymlxc::f16", "float", "int")
_STORAGE = (np.uint16, np.float16, np.float32, np.int32)
_MARGIN = 4096  # Bytes of NaN on each side of an array.


class Launch(NamedTuple):
    """Each array is its number, its dtype's number and its shape."""

    body: str
    inputs: list
    outputs: list
    scalars: list
    blocks: tuple
    threads: tuple
    shared_bytes: int

    def parameters(self):
        """The type and name of each parameter of the kernel."""
        return [
            *((f"const {_C_TYPES[x[1]]}*", f"in{i}") for i, x in enumerate(self.inputs)),
            *((f"{_C_TYPES[x[1]]}*", f"out{i}") for i, x in enumerate(self.outputs)),
            *((type(x).__name__, f"s{i}") for i, x in enumerate(self.scalars)),
        ]


class _Buffer:
    def __init__(self, dtype, shape, shift=0):
        size = np.dtype(_STORAGE[dtype]).itemsize
        self._bytes = np.full(math.prod(shape) * size + 2 * _MARGIN + 32, 0xFF, np.uint8)
        self._start = _MARGIN + -self._bytes.ctypes.data % 16 + shift * size
        self._stop = self._start + math.prod(shape) * size
        self.array = self._bytes[self._start : self._stop].view(_STORAGE[dtype]).reshape(shape)
        self.bounds = [self._bytes.ctypes.data + place for place in (self._start, self._stop)]

    def has_clean_margins(self):
        return (np.delete(self._bytes, slice(self._start, self._stop)) == 0xFF).all()


class Machine:
    """Builds in `folder`, each kernel once."""

    def __init__(self, folder):
        self._folder, self._libraries = folder, {}
        for name in ("ptx", "tiles", "attention"):
            (folder / f"cuda_{name}.h").write_text('""')
        self._compile("plan", _WARPS / "plan.cpp")
        library = self._compile("machine.so", _WARPS / "machine.cpp", "-O2", "-shared")
        self._run_grid = ctypes.CDLL(library).run_grid
        self._run_grid.restype = ctypes.c_char_p
        self.products = 0  # How many mma instructions the last call of `attend` ran.

    def _compile(self, name, source, *flags):
        includes = [f"-I{folder}" for folder in (_WARPS, VENDOR, self._folder)]
        # A fortified longjmp refuses to change stacks.
        common = ["-std=c++20", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", *includes]
        subprocess.run(["g++", *common, source, *flags, "-o", self._folder / name], check=True)
        return str(self._folder / name)

    def plan(self, dtype, shape, kv_heads, scale, window=0, softcap=0.0, has_sinks=False):
        """The launches, and the numbers of out, lse, dq, dk and dv."""
        sizes = (_DTYPES.index(dtype), *shape[:3], kv_heads, shape[3], window, int(has_sinks))
        line = " ".join(map(str, (*sizes, scale, softcap)))
        printed = subprocess.check_output([self._folder / "plan"], input=line, text=True)
        *launches, results = map(ast.literal_eval, printed.splitlines())
        return [Launch(*launch) for launch in launches], results

    def _library(self, launches):
        source = '#include "ptx.h"\n#include "cuda/tiles.cuh"\n#include "cuda/attention.cuh"\n'
        for i, launch in enumerate(launches):
            pairs = launch.parameters()
            source += f"namespace kernel{i} {{ {''.join(f'{t} {n}; ' for t, n in pairs)}\n"
            source += f'extern "C" void entry{i}() {{ {launch.body} }}\n'
            source += f'extern "C" void bind{i}({", ".join(f"{t} {n}_" for t, n in pairs)}) {{\n'
            source += f"{''.join(f'{n} = {n}_; ' for _, n in pairs)} }} }}\n"
        if source not in self._libraries:
            path = self._folder / f"kernels{len(self._libraries)}.cpp"
            path.write_text(source)
            flags = "-Og", "-shared", self._folder / "machine.so"
            self._libraries[source] = ctypes.CDLL(self._compile(f"{path.stem}.so", path, *flags))
        return self._libraries[source]

    def attend(self, dtype, arrays, scale, window=0, softcap=0.0, shift=0, backwards=False):
        """Encoded q, k, v, first, sinks or None, and d_out -> encoded out, lse, dq, dk and dv.

        The inputs begin `shift` elements after an aligned address. `backwards` orders the warps.
        """
        q, k, _, _, sinks, _ = arrays
        options = scale, window, softcap, sinks is not None
        launches, results = self.plan(dtype, q.shape, k.shape[2], *options)
        library, buffers, self.products = self._library(launches), {}, 0
        for i, launch in enumerate(launches):
            for number, *form in launch.inputs:
                if number not in buffers:
                    buffers[number] = _Buffer(*form, shift)
                    buffers[number].array[...] = arrays[number]
            buffers.update({number: _Buffer(*form) for number, *form in launch.outputs})
            self._run(library[f"bind{i}"], library[f"entry{i}"], launch, buffers, backwards)
        assert all(buffer.has_clean_margins() for buffer in buffers.values())
        return [buffers[number].array for number in results]

    def _run(self, bind, entry, launch, buffers, backwards):
        assert launch.threads == (128, 1, 1) and launch.blocks[2] == 1
        bind(
            *(ctypes.c_void_p(buffers[x[0]].bounds[0]) for x in launch.inputs + launch.outputs),
            *(ctypes.c_float(x) if isinstance(x, float) else x for x in launch.scalars),
        )
        ends = [end for x in launch.inputs for end in buffers[x[0]].bounds]
        bounds, count = (ctypes.c_size_t * (len(ends) + 1))(*ends), ctypes.c_long()
        grid = *launch.blocks[:2], launch.shared_bytes
        fault = self._run_grid(entry, *grid, bounds, backwards, ctypes.byref(count))
        assert fault is None, fault
        self.products += count.value
