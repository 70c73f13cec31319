"""`pymlxc info`: what this installation runs on."""

import argparse
import platform

from pymlxc.cli.command import Report

_PACKAGES = ("cffi", "numpy", "safetensors", "tokenizers", "jinja2", "huggingface_hub", "gguf")
SUMMARY = "Show the mlx-c provider, versions, device, BLAS and kernels"
EXAMPLE = "pymlxc info --json"


def add_flags(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> Report:
    from pymlxc import core as mx
    from pymlxc.api.run_record import versions

    return Report(
        {**mx.provider_info(), "versions": versions(_PACKAGES), "platform": platform.platform()}
    )
