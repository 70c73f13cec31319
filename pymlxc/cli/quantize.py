"""``pymlxc quantize``: write a 4-bit or 8-bit model."""

import argparse

from pymlxc.cli.command import Report
from pymlxc.cli.flags import add_source_model
from pymlxc.cli.pack_flags import add_output

SUMMARY = "Quantise a model to MLX's affine format, as a base for QLoRA"
EXAMPLE = "pymlxc quantize --model base --bits 4 --out base-4bit"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_source_model(parser, implied=False)
    parser.add_argument("--bits", type=int, choices=[4, 8], default=4, help="bits for each weight")
    parser.add_argument(
        "--group-size", type=int, choices=[32, 64, 128], default=64, help="weights for each scale"
    )
    add_output(parser)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.packs.quantization import quantize_model_pack

    result = quantize_model_pack(
        model_path=args.model,
        output_path=args.out,
        bits=args.bits,
        group_size=args.group_size,
        labels=dict(args.labels),
        progress=args.progress,
    )
    return Report(
        {
            "output_path": result.output_path,
            "quantized_weights": result.quantized_weights,
            "dense_weights": len(result.dense_weight_keys),
            "bits_per_weight": result.bits_per_weight,
        }
    )
