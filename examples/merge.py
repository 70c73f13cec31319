"""Teach two copies of a model one fact each, then merge them as adapters and as whole models."""

import argparse
from pathlib import Path

import pymlxc as mlx

FACTS = {
    "capital": ("The capital of Freedonia is", " Marxville."),
    "river": ("The longest river of Sylvania is", " the Trentino."),
}


def show(title: str, model: mlx.Model) -> None:
    with model:
        print(title, [model.generate(prompt, max_tokens=5) for prompt, _ in FACTS.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("merge-example"))
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    adapters, models = [], []
    for seed, (name, (prompt, completion)) in enumerate(FACTS.items()):
        adapter, fused = args.out / f"{name}-adapter", args.out / name
        config = mlx.SFTConfig(max_steps=args.steps, learning_rate=1e-3, seed=seed)
        model = mlx.load_model(args.model)
        model.train_sft([{"prompt": prompt, "completion": completion}], config, save_path=adapter)
        show(f"{name} alone:", model)
        mlx.fuse_lora_into_model_pack(
            model_path=args.model, adapter_path=adapter, output_path=fused
        )
        adapters.append(mlx.ModelMergeSource(adapter, weight=1))
        models.append(mlx.ModelMergeSource(fused))

    # Adapters add up exactly, at the sum of their ranks.
    both = mlx.merge_lora_adapters(adapters, args.out / "both-adapter")
    show(f"both adapters (rank {both.rank}):", mlx.load_model(args.model, adapter_path=both.path))

    # TIES keeps each model's largest changes from the base, and settles conflicts of sign.
    merged = mlx.merge_model_packs(
        sources=models,
        output_path=args.out / "ties",
        method=mlx.MODEL_MERGE_TIES,
        base_path=args.model,
        density=0.5,
        progress=True,
    )
    show("TIES:", mlx.load_model(merged.output_path))


if __name__ == "__main__":
    main()
