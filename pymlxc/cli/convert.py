"""``pymlxc convert``: write an adapter in another format."""

import argparse
from typing import TYPE_CHECKING

from pymlxc.cli.command import Report
from pymlxc.cli.pack_flags import ADAPTER_FORMATS, add_output

if TYPE_CHECKING:
    from pymlxc.packs.adapters.files import LoRAAdapterInfo

SUMMARY = "Convert a LoRA adapter between the formats of go-mlx, mlx-lm, PEFT and pymlxc"
EXAMPLE = "pymlxc convert --adapter adapter --to peft --out adapter-peft"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--adapter", required=True, metavar="DIR", help="the adapter; its format is detected"
    )
    parser.add_argument("--to", required=True, choices=ADAPTER_FORMATS, help="the format to write")
    add_output(parser, labels=False)
    parser.add_argument(
        "--model",
        metavar="M",
        help="the base model, to check the adapter against; needed if it is multimodal, "
        "or if the adapter changes its embeddings or head",
    )


def run(args: argparse.Namespace) -> Report:
    from pymlxc.packs.adapter_ops import convert_lora_adapter

    info = convert_lora_adapter(args.adapter, args.out, args.to, args.model)
    return adapter_report(info)


def adapter_report(info: "LoRAAdapterInfo") -> Report:
    """What a command that wrote an adapter prints."""
    settings = {name: getattr(info, name) for name in ("format", "rank", "alpha", "target_keys")}
    return Report({"output_path": info.path, **settings})
