"""Finds and checks the native libraries, then imports the extension."""

import contextlib
import ctypes
import filecmp
import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType

_LIBMLX = "mlx/lib/libmlx.dylib" if sys.platform == "darwin" else "mlx/lib/libmlx.so"
_VERSION_SYMBOL = "_ZN3mlx4core7versionEv"  # const char* mlx::core::version()
_RECORD = "_build.json"
_REINSTALL = "Run `pip install .` in the pymlxc checkout"


def build_record() -> dict[str, str]:
    """What build_ffi.py built against: the provider, and its MLX version or its prefix."""
    folder = Path(__file__).parent
    if not (folder / _RECORD).is_file():
        folder = _installed_copy_of(folder)
        sys.modules["pymlxc.core"].__path__.append(str(folder))
    return dict(json.loads((folder / _RECORD).read_bytes()))


def _installed_copy_of(core: Path) -> Path:
    """Python started in a checkout imports its sources, which can use an installed extension."""
    sources = [path.name for path in core.glob("*.py")]
    for folder in (Path(entry, "pymlxc/core") for entry in sys.path):
        if (folder / _RECORD).is_file():
            same, _, _ = filecmp.cmpfiles(core, folder, sources, shallow=False)
            if same == sources:
                return folder
    raise ImportError(
        f"the pymlxc in {core.parent} has no native extension, and no installed copy matches it. "
        f"{_REINSTALL}, or `pip install -e .` to work on it."
    )


def load_extension(record: dict[str, str]) -> ModuleType:
    """Import the cffi module, or raise one ImportError that says what is wrong."""
    if record["provider"] == "bundled":
        _load_libmlx(record["mlx"], record["wheel"])
    try:
        return importlib.import_module("pymlxc.core._mlxc")
    except ImportError as error:
        source = record.get("prefix") or f"MLX {record['mlx']}"
        raise ImportError(
            f"pymlxc was built against {source} and cannot load it: {error}. A process holds one "
            "libmlx, so mlx.core of another version cannot be imported beside it. If the library "
            f"has moved or changed: {_REINSTALL} again."
        ) from None


def _load_libmlx(version: str, wheel: str) -> None:
    """Load it by path, so that an editable install finds it and a wrong one is never called."""
    remedy = f"Run: pip install --force-reinstall {wheel}=={version}"
    candidates = [Path(entry, _LIBMLX) for entry in sys.path]
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        tried = ", ".join(map(str, candidates))
        raise ImportError(f"pymlxc needs libmlx {version} and found none (tried {tried}). {remedy}")
    # From macOS 26 libmlx needs this neighbour, but cannot find it unless it is loaded already.
    with contextlib.suppress(OSError):  # If it is needed, the next error names it.
        ctypes.CDLL(os.path.abspath(path.with_name("libjaccl.dylib")))
    try:
        read_version = ctypes.CDLL(os.path.abspath(path))[_VERSION_SYMBOL]
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"pymlxc cannot load {path} as MLX {version}: {error}. {remedy}"
        ) from None
    read_version.restype = ctypes.c_char_p
    found = read_version().decode()
    if found != version:
        raise ImportError(f"pymlxc needs libmlx {version}, but {path} is {found}. {remedy}")


def find_blas() -> Path | None:
    """The scipy-openblas32 wheel's library. Importing the package would load it globally."""
    candidates = (Path(entry, "scipy_openblas32/lib/libscipy_openblas.so") for entry in sys.path)
    return next((path.absolute() for path in candidates if path.is_file()), None)
