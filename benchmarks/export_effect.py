"""What rounding does to a fine-tune: each kind of export, checked on held-out rows.

    python benchmarks/export_effect.py --adapter adapter --data valid.jsonl

The adapter's model must be dense. Its 8-bit and 4-bit copies are made here, and take the same
adapter.
"""

import argparse
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pymlxc as mlx

# For each width of the base, the options of its exports. One with a format is a GGUF file.
EXPORTS: dict[int, list[dict[str, Any]]] = {
    16: [{}, {"format": "q8_0"}, {"format": "q4_k_m"}, {"format": "q4_0"}],
    8: [{"requantize": True}],
    4: [{}, {"requantize": True}],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: the one that the adapter names")
    parser.add_argument("--adapter", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--max-samples", type=int, default=32)
    args = parser.parse_args()
    model = args.model or mlx.adapter_base(args.adapter)
    warnings.simplefilter("ignore")
    print(
        "bits | export | survival | update kept | base | adapter | export | gain kept | agreement"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for bits, exports in EXPORTS.items():
            base = model if bits == 16 else Path(scratch, f"{bits}-bit")
            if bits != 16:
                mlx.quantize_model_pack(model_path=model, output_path=base, bits=bits)
            checker = mlx.ExportChecker(args.data, base, args.adapter, max_samples=args.max_samples)
            for options in exports:
                paths = {"model_path": base, "adapter_path": args.adapter}
                figures = measure(checker, Path(scratch, "export"), paths | options)
                print(bits, options or "fuse", *figures, sep=" | ", flush=True)


def measure(checker: mlx.ExportChecker, out: Path, options: dict[str, Any]) -> list[str]:
    write = (
        mlx.quantize_model_pack_to_gguf if "format" in options else mlx.fuse_lora_into_model_pack
    )
    result: Any = write(output_path=out, **options)
    found = checker.check(out)
    shutil.rmtree(out)
    losses = found.base_loss, found.adapter_loss, found.export_loss
    figures = getattr(result, "survival", None), result.update_kept, *losses
    return ["-" if x is None else f"{x:.4f}" for x in (*figures, found.gain_kept, found.agreement)]


if __name__ == "__main__":
    main()
