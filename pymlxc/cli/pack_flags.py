"""Flags shared by the commands that write a model or an adapter to a new folder."""

import argparse

ADAPTER_FORMATS = ["go-mlx", "mlx-lm", "peft", "pymlxc"]


def add_output(parser: argparse.ArgumentParser, labels: bool = True) -> None:
    """Add ``--out`` and, for outputs with a provenance file, ``--label``."""
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the folder to write; it must hold no weights"
    )
    if labels:
        parser.add_argument(
            "--label",
            dest="labels",
            action="append",
            default=[],
            type=_label,
            metavar="KEY=VALUE",
            help="a note for the output's provenance; may be repeated",
        )


def add_dtype(parser: argparse.ArgumentParser) -> None:
    """Add ``--dtype``."""
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the dtype of the output's weights (default: as they are stored)",
    )


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, value
