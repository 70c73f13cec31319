"""Teach a model by GRPO to finish `max(59, 63) =`, from nothing but a check of its answers.

The model is never shown an answer. The questions are generated, and no pair of numbers is in both
the training set and the held-out set.
"""

import argparse
import itertools
import random

import pymlxc as mlx

HELD_OUT = 64


def questions(count: int) -> list[dict[str, str]]:
    """Distinct pairs of two-digit numbers, with the larger one first about half the time."""
    rng = random.Random(0)
    rows = []
    for pair in rng.sample(list(itertools.combinations(range(10, 100), 2)), count):
        a, b = rng.sample(pair, 2)
        rows.append({"prompt": f"max({a}, {b}) =", "answer": str(max(a, b))})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="grpo-adapter")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rows = questions(HELD_OUT + 1000)
    held_out, train = rows[:HELD_OUT], rows[HELD_OUT:]
    config = mlx.GRPOConfig(
        reward_funcs=[mlx.grpo_reward_exact_answer()],
        group_size=8,
        batch_size=4,
        max_tokens=3,  # a space and two digits
        learning_rate=4e-4,
        warmup_steps=5,
        kl_coefficient=0.02,
        max_grad_norm=1.0,
        max_steps=args.steps,
        seed=args.seed,
        checkpoint_dir=args.out,
    )
    model = mlx.load_model(args.model)

    def report(when: str) -> None:
        sampled = mlx.mean_grpo_reward(model, held_out, config)
        greedy = mlx.mean_grpo_reward(model, held_out, config, greedy=True)
        print(f"held-out reward {when}: {sampled:.3f} sampled, {greedy:.3f} greedy")

    report("before")
    result = mlx.train_grpo(model, train, config, progress=True)
    report("after")
    metrics = result.metrics
    print(
        f"{metrics.steps} steps in {result.duration:.0f} s; KL from the base {metrics.kl_mean:.2f} "
        f"a token; {metrics.tied_share:.0%} of groups tied; the adapter is in {args.out}"
    )


if __name__ == "__main__":
    main()
