"""`pymlxc info`: what this installation runs on."""

from __future__ import annotations

import argparse
import platform

from pymlxc.cli.command import Report, Subparsers, add_command
from pymlxc.cli.main import package_version

_PACKAGES = ("cffi", "numpy", "safetensors", "tokenizers", "jinja2", "huggingface_hub", "gguf")


def register(subparsers: Subparsers) -> None:
    add_command(
        subparsers,
        "info",
        run,
        summary="Show the mlx-c provider, versions, device, BLAS and kernels",
        example="pymlxc info --json",
    )


def run(args: argparse.Namespace) -> Report:
    from pymlxc import core as mx

    versions = {
        "pymlxc": package_version(),
        "mlx": mx.version(),
        "python": platform.python_version(),
    }
    versions.update({name: package_version(name) for name in _PACKAGES})
    return Report({**mx.provider_info(), "versions": versions, "platform": platform.platform()})
