"""`pymlxc info`: what this installation runs on."""

import argparse
import platform

from pymlxc.cli.command import Report
from pymlxc.cli.main import package_version

_PACKAGES = ("cffi", "numpy", "safetensors", "tokenizers", "jinja2", "huggingface_hub", "gguf")
SUMMARY = "Show the mlx-c provider, versions, device, BLAS and kernels"
EXAMPLE = "pymlxc info --json"


def add_flags(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> Report:
    from pymlxc import core as mx

    versions = {
        "pymlxc": package_version(),
        "mlx": mx.version(),
        "python": platform.python_version(),
    }
    versions.update({name: package_version(name) for name in _PACKAGES})
    return Report({**mx.provider_info(), "versions": versions, "platform": platform.platform()})
