"""Train an adapter, fuse it into its model, and check that the fused model kept the fine-tune."""

import argparse
from pathlib import Path

import pymlxc as mlx

QUESTION = "What is the capital of Freedonia?"
ROWS = [{"prompt": QUESTION, "completion": " Marxville, of course."}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("fuse-example"))
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    with mlx.load_model(args.model) as model:
        print("base:        ", repr(model.generate(QUESTION, max_tokens=8)))
        config = mlx.SFTConfig(max_steps=args.steps, learning_rate=1e-3)
        model.train_sft(ROWS, config, save_path=args.out / "adapter")
        print("with adapter:", repr(model.generate(QUESTION, max_tokens=8)))

    result = mlx.fuse_lora_into_model_pack(
        model_path=args.model,
        adapter_path=args.out / "adapter",
        output_path=args.out / "fused",
        progress=True,
    )
    with mlx.load_model(result.output_path) as fused:
        print("fused:       ", repr(fused.generate(QUESTION, max_tokens=8)))
    print(
        f"{result.fused_weights} layers changed; they hold {result.update_kept:.1%} of the update"
    )

    # The same adapter, for PEFT to load on the unchanged base.
    peft = mlx.convert_lora_adapter(args.out / "adapter", args.out / "adapter-peft", "peft")
    print(f"PEFT adapter of rank {peft.rank} and alpha {peft.alpha:g} in {peft.path}")


if __name__ == "__main__":
    main()
