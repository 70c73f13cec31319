"""Fine-tune a small chat model to turn café orders into JSON, on rows generated here."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import pymlxc as mlx

NAMES = ["Ada", "Bram", "Chloe", "Dev", "Elif", "Femi", "Greta", "Hugo", "Ines", "Jun"]
DRINKS = ["latte", "mocha", "espresso", "cappuccino", "lemonade", "smoothie"]
SIZES = {"small": "S", "medium": "M", "large": "L"}
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
PHRASES = [
    "Hi, it's {name}. Could I get {order}?",
    "{name} would like {order}, please.",
    "Make that {order} for {name}.",
]
HELD_OUT = 16


def make_orders(count: int) -> list[dict[str, Any]]:
    """Different chats, each an order in words and the same order as JSON."""
    rng = random.Random(0)
    orders: dict[str, str] = {}
    while len(orders) < count:
        name, drink = rng.choice(NAMES), rng.choice(DRINKS)
        size, number = rng.choice(list(SIZES)), rng.choice(list(COUNTS))
        said = rng.choice(PHRASES).format(name=name, order=f"{number} {size} {drink}s")
        ticket = {"for": name, "item": drink, "size": SIZES[size], "qty": COUNTS[number]}
        orders[said] = json.dumps(ticket)
    return [
        {
            "messages": [
                {"role": "system", "content": "You take orders."},
                {"role": "user", "content": said},
                {"role": "assistant", "content": ticket},
            ]
        }
        for said, ticket in orders.items()
    ]


def show(title: str, model: mlx.Model, held_out: list[dict[str, Any]]) -> None:
    loss = mlx.run_model_eval(model, held_out, batch=mlx.DatasetBatchConfig(4)).metrics.loss
    *prompt, _ = held_out[0]["messages"]
    print(f"{title}: held-out loss {loss:.3f}")
    print(f"  order:  {prompt[-1]['content']}")
    print(f"  answer: {' '.join(model.chat(prompt, max_tokens=40).split())}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("demo-adapter"))
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()

    rows = make_orders(400)
    held_out, training = rows[:HELD_OUT], rows[HELD_OUT:]
    config = mlx.SFTConfig(
        batch_size=4,
        max_steps=args.steps,
        learning_rate=2e-3,
        max_grad_norm=1.0,
        save_path=args.out,
    )
    with mlx.load_model(args.model) as model:
        show("Before", model, held_out)
        result = model.train_sft(training, config, progress=True)
        show("After", model, held_out)
    print(f"{result.steps} steps at {result.run.tokens_per_second:.0f} tokens a second.")
    print(f"The adapter is in {result.adapter_path}.")


if __name__ == "__main__":
    main()
