"""Distil a model that carries an adapter into the same model without it.

Without --data and --teacher-adapter, it generates a task and fine-tunes a teacher for it first.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import pymlxc as mlx

MONTHS = ["January", "February", "March", "April", "May", "June", "July", "August"]


def generated_rows(count: int, seed: int) -> list[dict[str, Any]]:
    """Chats that ask for a date in ISO form."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        year, month, day = rng.randint(1950, 2049), rng.randrange(len(MONTHS)), rng.randint(1, 28)
        asked = mlx.Message("user", f"File this date: {day} {MONTHS[month]} {year}")
        filed = mlx.Message("assistant", f"date={year}-{month + 1:02d}-{day:02d}")
        rows.append({"messages": [asked, filed]})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="rows to distil on")
    parser.add_argument("--valid", type=Path, help="held-out rows, needed with --data")
    parser.add_argument("--teacher-adapter", type=Path)
    parser.add_argument("--out", type=Path, default=Path("distill-example"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--valid-rows", type=int, default=100, help="how many of them to use")
    args = parser.parse_args()
    if args.data and not args.valid:
        parser.error("--data needs --valid")

    rows = mlx.load_dataset(args.data or generated_rows(200, seed=0))
    valid = mlx.load_dataset(args.valid or generated_rows(16, seed=1), split="valid")
    teacher = mlx.load_model(args.model, adapter_path=args.teacher_adapter or "")
    if not args.teacher_adapter:
        print("Fine-tuning a teacher", flush=True)
        teacher.train_sft(
            rows, batch_size=4, max_steps=args.steps, learning_rate=2e-3, seed=1, progress=True
        )

    print("Distilling", flush=True)
    config = mlx.DistillConfig(
        batch=mlx.DatasetBatchConfig(batch_size=4),
        max_steps=args.steps,
        learning_rate=1e-3,
        max_grad_norm=1.0,
        # A student that began as its teacher did, on the same rows, would have an easy time.
        seed=2,
    )
    runner = mlx.new_model_distill_runner(teacher, mlx.load_model(args.model))
    held_out = valid.samples()[: args.valid_rows]
    result = mlx.run_distillation(runner, rows, config, valid=held_out, progress=True)

    assert result.adapter and result.valid_before and result.valid_after
    result.adapter.save(args.out)
    before, after = result.valid_before.kl, result.valid_after.kl
    print(f"Held-out KL to the teacher: {before:.4f} before, {after:.4f} after")
    print(f"The student's adapter is in {args.out}; it took {result.duration:.0f} s.")


if __name__ == "__main__":
    main()
