"""Export a model for llama.cpp at two sizes, and read the files' headers back."""

import argparse
from pathlib import Path

import pymlxc as mlx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("gguf-example"))
    args = parser.parse_args()

    for format in (mlx.GGUF_QUANTIZE_Q8_0, mlx.GGUF_QUANTIZE_Q4_K_M):
        result = mlx.quantize_model_pack_to_gguf(
            model_path=args.model, output_path=args.out / format.value, format=format, progress=True
        )
        info = mlx.read_gguf_info(result.weight_path)
        megabytes = Path(info.path).stat().st_size / 1e6
        print(f"{format.value}: {info.architecture}, {info.num_layers} layers, {megabytes:.1f} MB")
        print("  tensors:", result.tensor_types, *result.notes, sep="\n    ")
        print(f"  run it with: llama-cli -m {result.weight_path}")


if __name__ == "__main__":
    main()
