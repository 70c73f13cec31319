"""``pymlxc fuse``: write a model with an adapter's update in its weights."""

import argparse

from pymlxc.cli import export_check
from pymlxc.cli.command import Report
from pymlxc.cli.flags import add_source_model
from pymlxc.cli.pack_flags import add_dtype, add_output

SUMMARY = "Add a LoRA adapter to a model's weights and write the result"
EXAMPLE = "pymlxc fuse --adapter adapter --out fused --check valid.jsonl"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_source_model(parser)
    parser.add_argument(
        "--adapter", required=True, metavar="DIR", help="a go-mlx, mlx-lm or PEFT adapter"
    )
    add_output(parser)
    add_dtype(parser)
    group = parser.add_argument_group("quantised models (default: changed layers become dense)")
    choice = group.add_mutually_exclusive_group()
    choice.add_argument(
        "--dequantize", action="store_true", help="write all layers dense, as transformers needs"
    )
    choice.add_argument(
        "--requantize",
        action="store_true",
        help="quantise the changed layers again, which can lose most of the update",
    )
    export_check.add_flags(parser)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.packs.fuse import fuse_lora_into_model_pack

    checker = export_check.checker_from(args)
    result = fuse_lora_into_model_pack(
        model_path=args.model,
        adapter_path=args.adapter,
        output_path=args.out,
        labels=dict(args.labels),
        dtype=args.dtype,
        dequantize=args.dequantize,
        requantize=args.requantize,
        progress=args.progress,
    )
    values = {
        "output_path": result.output_path,
        "fused_weights": result.fused_weights,
        "survival": result.survival,
        "update_kept": result.update_kept,
    }
    text = (
        f"fused {result.fused_weights} layers into {args.out}; "
        f"the weights hold {result.update_kept:.1%} of the update"
    )
    return export_check.with_check(Report(values, text), checker, result.output_path, args.progress)
