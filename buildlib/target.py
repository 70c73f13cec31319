"""Decides what to build against: the provider, the MLX wheel and the compiler."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

# MLX's C++ ABI changes with every release, so the bundled provider takes exactly one.
MLX_VERSION = "0.32.5"
BACKEND_WHEELS = {"cpu": "mlx-cpu", "cuda": "mlx-cuda-13", "metal": "mlx-metal"}
LINUX = sys.platform == "linux"
MACOS = sys.platform == "darwin"
OLDEST_GLIBC = (2, 35)
OLDEST_MACOS = (14, 0)

_USE_PREFIX = "or build mlx-c yourself and set MLX_C_PREFIX to where it is installed"


def stop(message: str) -> NoReturn:
    """End the build with one message and no traceback."""
    raise SystemExit(f"pymlxc cannot be built: {message}")


def installed_prefix() -> Path | None:
    """Where the user's mlx-c is installed, or None for the bundled provider."""
    value = os.environ.get("MLX_C_PREFIX")
    if not value:
        return None
    prefix = Path(value).expanduser().resolve()
    if not (prefix / "include/mlx/c/mlx.h").is_file() or not library_folder(prefix):
        stop(
            f"MLX_C_PREFIX={value} lacks include/mlx/c/mlx.h or a shared libmlxc in lib/. "
            "Install mlx-c there with BUILD_SHARED_LIBS=ON, or unset it for the bundled provider."
        )
    return prefix


def library_folder(prefix: Path) -> Path | None:
    folders = (prefix / "lib", prefix / "lib64")
    return next((f for f in folders if (f / shared_library("mlxc")).exists()), None)


def shared_library(name: str) -> str:
    return f"lib{name}.{'dylib' if MACOS else 'so'}"


def backend() -> str:
    """The MLX backend for the bundled provider, once this platform is known to have one."""
    choices = ("metal",) if MACOS else ("cpu", "cuda")
    chosen = os.environ.get("PYMLXC_BACKEND") or choices[0]
    if chosen not in choices:
        stop(f"PYMLXC_BACKEND={chosen} is not available here; use {' or '.join(choices)}.")
    machine = platform.machine()
    if MACOS:
        supported = machine == "arm64" and _at_least(platform.mac_ver()[0], OLDEST_MACOS)
    else:
        libc, version = platform.libc_ver()
        supported = LINUX and machine in ("x86_64", "aarch64")
        supported = supported and libc == "glibc" and _at_least(version, OLDEST_GLIBC)
    if not supported:
        stop(
            f"MLX has no wheel for {platform.platform()}. Use Linux on x86-64 or Arm with glibc "
            f"2.35 or later (WSL will do), macOS 14 or later on Apple silicon, {_USE_PREFIX}."
        )
    return chosen


def _at_least(version: str, oldest: tuple[int, int]) -> bool:
    return tuple(int(part) for part in f"{version}.0".split(".")[:2]) >= oldest


def build_requirements() -> list[str]:
    """All Linux backends have one C++ ABI, so the small CPU wheel serves to build for CUDA too."""
    if installed_prefix():
        return []
    return [f"{BACKEND_WHEELS['metal' if backend() == 'metal' else 'cpu']}=={MLX_VERSION}"]


def run_requirements() -> list[str]:
    """The backend wheels all install the same file, so the build picks one; an extra could not."""
    requirements = ["cffi>=1.17", "numpy>=1.26", "safetensors>=0.4.3"]
    if not installed_prefix():
        requirements.append(f"{BACKEND_WHEELS[backend()]}=={MLX_VERSION}")
        if not MACOS:
            requirements.append("scipy-openblas32>=0.3.28")
    return requirements


def mlx_folder() -> Path:
    """The MLX wheel's folder, with lib/ and include/, of the pinned version."""
    remedy = f"Run: pip install {build_requirements()[0]}"
    for entry in sys.path:
        folder = Path(entry, "mlx")
        header = folder / "include/mlx/version.h"
        if header.is_file() and (folder / "lib" / shared_library("mlx")).is_file():
            words = header.read_text(encoding="utf-8").split()
            parts = ("MAJOR", "MINOR", "PATCH")
            found = ".".join(words[words.index(f"MLX_VERSION_{part}") + 1] for part in parts)
            if found != MLX_VERSION:
                stop(f"{folder} holds MLX {found}, but {MLX_VERSION} is needed. {remedy}")
            return folder
    stop(f"libmlx is not installed. {remedy}")


def compiler() -> list[str]:
    """The command of a C++20 compiler that can build an extension for this Python."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        stop("it needs CPython with the GIL. Use a standard build of Python 3.10 or later.")
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        stop("Python.h is missing. Install your Python's headers (apt install python3-dev).")
    remedy = "xcode-select --install" if MACOS else "apt install g++ (11 or later)"
    named = shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]) and _compiles_cpp20(command):
            return command
    tried = ", ".join(command[0] for command in candidates)
    stop(f"no C++20 compiler was found (tried {tried}). Run {remedy}, or set CXX to one.")


def _compiles_cpp20(command: list[str]) -> bool:
    probe = [*command, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    source = b"#include <concepts>\nstatic_assert(std::integral<int>);"
    return subprocess.run(probe, input=source, capture_output=True).returncode == 0
