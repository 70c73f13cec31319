"""What the build decides, and what it and the import say when they cannot go on."""

import importlib
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pymlxc import core
from support.project import PACKAGE, ROOT

SYSTEMS = {
    "linux": ("linux", "x86_64", ("glibc", "2.36"), ""),
    "arm linux": ("linux", "aarch64", ("glibc", "2.35"), ""),
    "mac": ("darwin", "arm64", ("", ""), "15.1"),
    "old linux": ("linux", "x86_64", ("glibc", "2.31"), ""),
    "alpine": ("linux", "x86_64", ("", ""), ""),
    "risc-v": ("linux", "riscv64", ("glibc", "2.39"), ""),
    "windows": ("win32", "AMD64", ("", ""), ""),
    "intel mac": ("darwin", "x86_64", ("", ""), "14.0"),
    "old mac": ("darwin", "arm64", ("", ""), "13.6"),
}


@pytest.fixture
def target(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "buildlib")
    for name in ("MLX_C_PREFIX", "PYMLXC_BACKEND", "CXX"):
        monkeypatch.delenv(name, raising=False)
    return importlib.import_module("target")


@pytest.fixture
def pretend(target, monkeypatch):
    def pretend(system):
        name, machine, libc, macos = SYSTEMS[system]
        monkeypatch.setattr(target, "MACOS", name == "darwin")
        monkeypatch.setattr(target, "LINUX", name == "linux")
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(platform, "libc_ver", lambda: libc)
        monkeypatch.setattr(platform, "mac_ver", lambda: (macos,))
        monkeypatch.setattr(platform, "platform", lambda: system)

    return pretend


def wheels(requirements):
    return [
        each.split("=")[0].rstrip(">") for each in requirements if "mlx" in each or "blas" in each
    ]


@pytest.mark.parametrize(
    ("system", "backend", "to_build", "to_run"),
    [
        ("linux", "", ["mlx-cpu"], ["mlx-cpu", "scipy-openblas32"]),
        ("arm linux", "cpu", ["mlx-cpu"], ["mlx-cpu", "scipy-openblas32"]),
        ("linux", "cuda", ["mlx-cpu"], ["mlx-cuda-13", "scipy-openblas32"]),
        ("mac", "", ["mlx-metal"], ["mlx-metal"]),
    ],
)
def test_the_build_picks_one_backend(
    system, backend, to_build, to_run, target, pretend, monkeypatch
):
    pretend(system)
    monkeypatch.setenv("PYMLXC_BACKEND", backend)
    assert wheels(target.build_requirements()) == to_build
    assert wheels(target.run_requirements()) == to_run


@pytest.mark.parametrize("system", list(SYSTEMS)[3:])
def test_an_unsupported_platform_is_told_what_would_do(system, target, pretend):
    pretend(system)
    with pytest.raises(SystemExit, match=f"no wheel for {system}.*glibc 2.35.*MLX_C_PREFIX"):
        target.build_requirements()


def test_a_backend_of_another_platform_is_refused(target, pretend, monkeypatch):
    pretend("linux")
    monkeypatch.setenv("PYMLXC_BACKEND", "metal")
    with pytest.raises(SystemExit, match="use cpu or cuda"):
        target.run_requirements()


def test_an_installed_provider_needs_no_wheel_on_any_platform(
    target, pretend, tmp_path, monkeypatch
):
    pretend("alpine")
    monkeypatch.setenv("MLX_C_PREFIX", str(tmp_path))
    with pytest.raises(SystemExit, match="BUILD_SHARED_LIBS"):
        target.build_requirements()
    for name in ("include/mlx/c/mlx.h", "lib64/libmlxc.so"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert wheels([*target.build_requirements(), *target.run_requirements()]) == []


@pytest.mark.parametrize("settings", [{"PATH": ""}, {"CXX": "no-such-compiler"}, {"CXX": "false"}])
def test_a_missing_compiler_is_told_how_to_get_one(settings, target, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=r"no C\+\+20 compiler was found.*install.*set CXX"):
        target.compiler()


def test_the_headers_of_another_mlx_are_refused(target, pretend, tmp_path, monkeypatch):
    pretend("linux")
    header = "".join(f"#define MLX_VERSION_{part}\n" for part in ("MAJOR 0", "MINOR 31", "PATCH 2"))
    for name, text in {"mlx/include/mlx/version.h": header, "mlx/lib/libmlx.so": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match=r"holds MLX 0\.31\.2.*pip install mlx-cpu=="):
        target.mlx_folder()


@pytest.fixture
def python_in(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE.parent))
    return lambda folder, *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True
    )


@pytest.mark.bundled_only
def test_a_libmlx_of_another_version_is_one_line_from_the_command(target, tmp_path, python_in):
    library = tmp_path / "mlx/lib" / target.shared_library("mlx")
    library.parent.mkdir(parents=True)
    source = b'namespace mlx { namespace core { const char* version() { return "0.31.2"; } } }'
    compile_it = [*target.compiler(), "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(compile_it, input=source, check=True)

    done = python_in(tmp_path, "-m", "pymlxc", "info")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and f"needs libmlx {core.version()}" in line
    assert "is 0.31.2" in line and "pip install" in line
    assert "ImportError: pymlxc needs libmlx" in python_in(tmp_path, "-c", "import pymlxc").stderr


def test_python_started_in_a_checkout_borrows_the_installed_extension(tmp_path, python_in):
    built = shutil.ignore_patterns("*.so", "*.dylib", "_build.json", "__pycache__")
    checkout = Path(shutil.copytree(PACKAGE, tmp_path / "pymlxc", ignore=built))
    script = "import json, pymlxc as m; print(json.dumps([m.__file__, (m.ones(2) + 1).tolist()]))"
    done = python_in(tmp_path, "-c", script)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [str(checkout / "__init__.py"), [2, 2]]

    with open(checkout / "core/native.py", "a") as stream:
        stream.write("# a later version\n")
    assert "no installed copy matches" in python_in(tmp_path, "-c", script).stderr
