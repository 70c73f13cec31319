"""`make check-macos`: build for Apple silicon, and rehearse the import with each Metal wheel.

Zig supplies Clang, libc++'s headers and those of macOS. Nothing that is built here is run.
"""

import importlib
import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import dyld

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "buildlib")]

import target  # noqa: E402

VERSIONS = (14, 15, 26, 27)  # Apple builds a wheel for each.
ZIG = [sys.executable, "-m", "ziglang", "c++", "-target", f"aarch64-macos.{VERSIONS[0]}.0"]
TOOLCHAIN = {
    # Unoptimised code is quicker to build, and refers to no fewer symbols.
    "CXXFLAGS": "-O0 -g0 -fno-sanitize=undefined",
    # A Mac links its own libc++. Zig would first spend minutes building one.
    "LDFLAGS": "-nostdlib++ -undefined dynamic_lookup",
}


def unpacked_wheel(version, scratch):
    """A folder that stands for site-packages on this version of macOS."""
    site = scratch / f"mlx-{target.MLX_VERSION}-macos-{version}"
    if not site.is_dir():
        partial = site.with_name("download")
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        download += ["--dest", partial, "--platform", f"macosx_{version}_0_arm64"]
        subprocess.run([*download, f"mlx-metal=={target.MLX_VERSION}"], check=True)
        (path,) = partial.glob(f"*-{target.MLX_VERSION}-*_{version}_0_arm64.whl")
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(partial, [n for n in wheel.namelist() if not n.endswith(".metallib")])
        path.unlink()
        partial.rename(site)
    return site


def build(site, core, scratch):
    with (
        mock.patch.multiple(target, MACOS=True, LINUX=False),
        mock.patch.multiple(target, backend=lambda: "metal", compiler=lambda: ZIG),
        mock.patch.dict(os.environ, TOOLCHAIN, MLX_C_PREFIX=""),
        mock.patch("sys.path", [str(site), *sys.path]),
    ):
        importlib.import_module("build_ffi").build(core, scratch)


def rehearse_import(version, site, core):
    """Run the package's own loader, with `dyld.Process` in place of the system's."""
    process = dyld.Process(version)

    class Library:
        def __init__(self, path):
            self.image = process.open(path)

        def __getitem__(self, symbol):
            if f"_{symbol}" not in self.image.defined:
                raise AttributeError(f"symbol not found: {symbol}")
            return lambda: target.MLX_VERSION.encode()

    with mock.patch("sys.platform", "darwin"):
        loader = runpy.run_path(ROOT / "pymlxc/core/loader.py")
    with (
        mock.patch("sys.path", [str(site)]),
        mock.patch("ctypes.CDLL", Library),
        mock.patch("importlib.import_module", lambda _: process.open(core / "_mlxc.abi3.so")),
    ):
        loader["load_extension"](json.loads((core / "_build.json").read_bytes()))
    return process


def main(scratch):
    sites = {version: unpacked_wheel(version, scratch) for version in VERSIONS}
    core, failed = scratch / "pymlxc/core", False
    build(sites[VERSIONS[0]], core, scratch / "objects")
    for version, site in sites.items():
        try:
            process = rehearse_import(version, site, core)
        except (ImportError, OSError) as error:
            failed = True
            print(f"macOS {version}: FAILED: {error}")
        else:
            loaded = ", ".join(path.name for path in process.images)
            print(f"macOS {version}: loads {loaded}, and binds {process.bound} symbols")
    return failed


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
