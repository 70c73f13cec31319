"""Hands the native build to build_ffi.py. pyproject.toml describes the rest of the package."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path[:0] = [str(ROOT), str(ROOT / "buildlib")]

import target  # noqa: E402

import build_ffi  # noqa: E402


class BuildNative(build_ext):
    def run(self) -> None:
        root = ROOT if self.inplace or self.editable_mode else Path(self.build_lib)
        self._built = build_ffi.build(root / "pymlxc/core", ROOT / "build/native")

    def get_outputs(self) -> list[str]:
        return [str(path) for path in getattr(self, "_built", [])]


setup(
    install_requires=target.run_requirements(),
    ext_modules=[Extension("pymlxc.core._mlxc", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
