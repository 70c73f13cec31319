"""Teach a model by DPO to select the right column, on pairs made from text-to-SQL chats.

The rule: the chosen reply is a row's own query, and the rejected one is that query with another
of the table's columns selected. Without --data, a folder of WikiSQL chats, the rows are generated.
"""

import argparse
import random
import re
from pathlib import Path
from typing import Any

import pymlxc as mlx

Row = dict[str, Any]
COLUMNS = ["Team", "Coach", "City", "Stadium", "Founded", "Wins"]


def generated_chats(count: int, seed: int) -> list[list[Row]]:
    rng, chats = random.Random(seed), []
    for _ in range(count):
        wanted, known = rng.sample(COLUMNS, 2)
        asked = f"columns: {', '.join(COLUMNS)}\nQ: Which {wanted.lower()} has {known.lower()} 7?"
        query = f"SELECT {wanted} FROM clubs WHERE {known} = 7"
        chats.append([{"role": "user", "content": asked}, {"role": "assistant", "content": query}])
    return chats


def as_pairs(chats: list[list[Row]]) -> list[Row]:
    rng, pairs = random.Random(0), []
    for *prompt, reply in chats:
        columns = re.findall("columns: (.*)", prompt[-1]["content"])[0].split(", ")
        selected, rest = reply["content"].split(" FROM ", 1)
        right = max((name for name in columns if name in selected), key=len, default="")
        if right:
            wrong = rng.choice([name for name in columns if name != right])
            rejected = f"{selected.replace(right, wrong)} FROM {rest}"
            pairs.append({"prompt": prompt, "chosen": reply["content"], "rejected": rejected})
    return pairs


def share_preferred(model: mlx.Model, pairs: list[Row]) -> float:
    """The share of pairs whose chosen reply is the likelier."""

    def surprise(pair: Row, side: str) -> float:
        chat = [*pair["prompt"], {"role": "assistant", "content": pair[side]}]
        metrics = mlx.run_model_eval(model, [{"messages": chat}]).metrics
        return metrics.loss * metrics.tokens

    return sum(surprise(pair, "chosen") < surprise(pair, "rejected") for pair in pairs) / len(pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("dpo-example"))
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    chats = [generated_chats(200, seed=0), generated_chats(12, seed=1)]
    if args.data:
        splits = (mlx.load_dataset(args.data, split=split) for split in ("train", "valid"))
        chats = [[sample.messages for sample in split] for split in splits]
    train, valid = map(as_pairs, chats)

    model = mlx.load_model(args.model)
    before = share_preferred(model, valid)
    config = mlx.DPOConfig(max_steps=args.steps, learning_rate=5e-4, checkpoint_dir=args.out)
    result = mlx.train_dpo(model, train, config, valid=valid, batch_size=4, progress=True)
    print(f"On {len(valid)} held-out pairs, the chosen reply is the likelier in")
    print(f"{before:.0%} before training, and {share_preferred(model, valid):.0%} after.")
    print(f"rewards/accuracies: {result.metrics['eval_rewards/accuracies']:.2f}")


if __name__ == "__main__":
    main()
