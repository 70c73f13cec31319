"""Builds the cffi extension and, unless MLX_C_PREFIX names an installed mlx-c, the bundled one.

pip runs this through setup.py. `python build_ffi.py` rebuilds what changed, in place.
CXX, CXXFLAGS and LDFLAGS are honoured.
"""

import contextlib
import hashlib
import json
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cffi import FFI

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "buildlib"))

import emit_provider  # noqa: E402
import emit_wrappers  # noqa: E402
import installed  # noqa: E402
import target  # noqa: E402
from interface import Interface, read_interface  # noqa: E402

VENDOR = ROOT / "vendor"
SHIM = ROOT / "pymlxc/core/shim"
EXTENSION = "_mlxc.abi3.so"
STABLE_ABI = "-DPy_LIMITED_API=0x030A0000"  # One build serves Python 3.10 and later.
COMMON_FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-pthread"]
ORIGIN = "@loader_path" if target.MACOS else "$ORIGIN"
# vendor/cpu/vector/ is compiled once for each level, and one is chosen at run time. A level that
# differs from another only in its bfloat16 products has just that file.
AVX512 = ["-march=x86-64-v4", "-mprefer-vector-width=512"]
LEVELS = {"baseline": ("*.cpp", []), "amx_emulated": ("blocks.cpp", ["-DEMULATE_AMX"])}
X86_LEVELS = {
    "avx2": ("*.cpp", ["-march=x86-64-v3"]),
    "avx512": ("*.cpp", AVX512),
    "avx512_bf16": ("blocks.cpp", [*AVX512, "-mavx512bf16"]),
    "amx": ("blocks.cpp", [*AVX512, "-mavx512bf16", "-mprfchw", "-DUSE_AMX"]),
}
# These let loops vectorise, and unlike -ffast-math keep infinities and NaN.
VECTOR_FLAGS = [
    "-O3",
    "-fopenmp-simd",
    "-ffp-contract=fast",
    "-fno-trapping-math",
    "-fno-math-errno",
]


@dataclass(frozen=True)
class Unit:
    """One object file."""

    name: str
    source: Path
    flags: list[str]
    includes: list[str]


def build(destination: Path, scratch: Path) -> list[Path]:
    """Build into `destination`, the folder of pymlxc.core, and return the files written."""
    destination.mkdir(parents=True, exist_ok=True)
    toolchain = Toolchain(scratch)
    record: dict[str, str] = {}
    outputs = [destination / EXTENSION, destination / "_build.json"]
    provider = destination / target.shared_library("mlxc")
    if prefix := target.installed_prefix():
        folder = target.library_folder(prefix)
        tables = (read_interface(VENDOR / f"mlxc/{name}.txt") for name in ("interface", "variants"))
        fit = installed.fit(prefix, *tables)
        extension = _extension_unit(fit.interface, scratch, [prefix / "include"], fit.adapters)
        objects = toolchain.compile([extension])
        search = [f"-L{folder}", f"-Wl,-rpath,{folder}"]
        if target.LINUX:
            # Only the older kind of search path also finds a libmlx that lies beside libmlxc.
            search.append("-Wl,--disable-new-dtags")
        record.update(provider="installed", prefix=str(prefix), left_out=" ".join(fit.left_out))
        provider.unlink(missing_ok=True)  # Left by an earlier build.
    else:
        mlx = target.mlx_folder()
        parts = ["mlxc"] if target.MACOS else ["mlxc", "cpu", "cuda"]
        interface = read_interface(*(VENDOR / part / "interface.txt" for part in parts))
        units = _provider_units(interface, parts, scratch, mlx)
        extension = _extension_unit(interface, scratch, [scratch, VENDOR])
        *provider_objects, extension_object = toolchain.compile([*units, extension])
        objects = [extension_object]
        outputs.append(provider)
        system = f"-Wl,-install_name,@rpath/{provider.name}" if target.MACOS else "-ldl"
        libmlx = [f"-L{mlx / 'lib'}", "-lmlx", f"-Wl,-rpath,{ORIGIN}/../../mlx/lib"]
        toolchain.link(provider_objects, provider, [*libmlx, system])
        search = [f"-L{destination}", f"-Wl,-rpath,{ORIGIN}"]
        wheel = target.BACKEND_WHEELS[target.backend()]
        record.update(provider="bundled", mlx=target.MLX_VERSION, wheel=wheel)
    python_symbols = ["-undefined", "dynamic_lookup"] if target.MACOS else []
    toolchain.link(objects, outputs[0], [*search, "-lmlxc", *python_symbols])
    outputs[1].write_text(json.dumps(record) + "\n", encoding="utf-8")
    return outputs


def _extension_unit(
    interface: Interface, scratch: Path, includes: list[Path], adapters: str = ""
) -> Unit:
    wrappers = emit_wrappers.wrappers(interface)
    builder = FFI()
    builder.cdef((SHIM / "cdef.h").read_text(encoding="utf-8") + wrappers.cdef)
    builder.set_source("pymlxc.core._mlxc", f'#include "shim.h"\n{adapters}{wrappers.source}')
    source = scratch / "extension.cpp"
    with contextlib.redirect_stdout(None):
        builder.emit_c_code(str(source))
    source.write_text(emit_wrappers.passing_objects(source.read_text("utf-8")), "utf-8")
    folders = [SHIM, *includes, sysconfig.get_path("include")]
    return Unit("extension", source, ["-O2", STABLE_ABI], [f"-I{folder}" for folder in folders])


def _provider_units(interface: Interface, parts: list[str], scratch: Path, mlx: Path) -> list[Unit]:
    generated = {
        "mlx/c/mlx.h": emit_provider.header(interface),
        "handle_types.h": emit_provider.handle_types(interface),
        "forwarding.cpp": emit_provider.forwarding(interface, [f"{p}/{p}.h" for p in parts]),
    }
    for kernels in VENDOR.glob("cuda/*.cuh"):
        generated[f"cuda_{kernels.stem}.h"] = f'R"cuda({kernels.read_text("utf-8")})cuda"'
    for name, text in generated.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text(text, encoding="utf-8")
    includes = [f"-I{scratch}", f"-I{VENDOR}", "-isystem", str(mlx / "include")]
    sources = [scratch / "forwarding.cpp"]
    sources += [source for part in parts for source in sorted((VENDOR / part).glob("*.cpp"))]
    # Threads wait while vendor/cpu/ plans a kernel, so it gets -O2. The rest builds faster at -O1.
    units = [
        Unit(source.stem, source, ["-O2" if source.parent.name == "cpu" else "-O1"], includes)
        for source in sources
    ]
    if "cpu" in parts:
        levels = LEVELS | (X86_LEVELS if platform.machine() == "x86_64" else {})
        for level, (files, flags) in levels.items():
            flags = [*VECTOR_FLAGS, f"-DLEVEL={level}", *flags]
            for source in sorted((VENDOR / "cpu/vector").glob(files)):
                units.append(Unit(f"{source.stem}-{level}", source, flags, includes))
    return units


class Toolchain:
    """Compiles in parallel, and skips a unit whose flags, source and headers are unchanged."""

    def __init__(self, scratch: Path) -> None:
        self._compiler = target.compiler()
        self._scratch = scratch
        scratch.mkdir(parents=True, exist_ok=True)

    def compile(self, units: list[Unit]) -> list[Path]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(self._compile, units))

    def link(self, objects: list[Path], output: Path, flags: list[str]) -> None:
        # Renaming leaves the old library whole for any process that has it loaded.
        linked = output.with_name(f"new-{output.name}")
        command = ["-shared", "-pthread", *map(str, objects), "-o", str(linked), *flags]
        self._run([*command, *shlex.split(os.environ.get("LDFLAGS", ""))])
        linked.replace(output)

    def _compile(self, unit: Unit) -> Path:
        flags = [*COMMON_FLAGS, *unit.flags, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        inputs = [*unit.includes, str(unit.source)]
        # Paths stay out of the digest, because pip unpacks MLX somewhere new for every build.
        text = self._run(["-E", "-P", *flags, *inputs])
        digest = hashlib.sha256(repr([self._compiler, flags]).encode() + text).hexdigest()
        output = self._scratch / f"{unit.name}-{digest[:16]}.o"
        if not output.exists():
            partial = output.with_suffix(".partial")
            self._run(["-c", *flags, *inputs, "-o", str(partial)])
            partial.replace(output)
        return output

    def _run(self, arguments: list[str]) -> bytes:
        done = subprocess.run([*self._compiler, *arguments], capture_output=True)
        if done.returncode:
            target.stop(f"the compiler failed.\n{done.stderr.decode(errors='replace')}")
        return done.stdout


if __name__ == "__main__":
    build(ROOT / "pymlxc/core", ROOT / "build/native")
