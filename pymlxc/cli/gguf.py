"""``pymlxc gguf``: export a model for llama.cpp."""

import argparse

from pymlxc.cli.command import Report, note
from pymlxc.cli.flags import add_source_model
from pymlxc.cli.pack_flags import add_output

SUMMARY = "Export a model as a GGUF file that llama.cpp runs"
EXAMPLE = "pymlxc gguf --model fused --format q4_k_m --out fused-gguf"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_source_model(parser)
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=["f16", "q8_0", "q4_0", "q4_k_m"],
        default="q8_0",
        help="llama.cpp's name for the mix of tensor types",
    )
    add_output(parser)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.packs.gguf.export import quantize_model_pack_to_gguf

    result = quantize_model_pack_to_gguf(
        model_path=args.model,
        output_path=args.out,
        format=args.format,
        labels=dict(args.labels),
        progress=args.progress,
    )
    for text in result.notes:
        note(f"pymlxc: note: {text}")
    return Report(
        {
            "output_path": result.output_path,
            "weight_path": result.weight_path,
            "format": result.format.value,
            "tensor_types": result.tensor_types,
        }
    )
