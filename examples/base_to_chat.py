"""Teach a base model to answer chats and then stop, by training its end-of-turn token's row."""

import argparse
import random
from pathlib import Path
from typing import Any

import pymlxc as mlx

THINGS = ["lamp", "kettle", "bicycle", "ladder", "violin", "blanket", "teapot", "mirror"]
COLOURS = ["red", "green", "blue", "yellow", "white", "black", "grey"]
END_OF_TURN, HELD_OUT = "<|im_end|>", 20


def make_chats() -> list[dict[str, Any]]:
    chats = [
        {
            "messages": [
                {"role": "user", "content": f"My {thing} is {colour}. {question}"},
                {"role": "assistant", "content": f"It is {colour}."},
            ]
        }
        for thing in THINGS
        for colour in COLOURS
        for question in ("What colour is it?", "Name its colour.")
    ]
    random.Random(0).shuffle(chats)
    return chats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--out", type=Path, default=Path("chat-adapter"))
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()

    chats = make_chats()
    mlx.load_model(args.model).train_sft(
        chats[HELD_OUT:],
        train_tokens=[END_OF_TURN],
        max_steps=args.steps,
        batch_size=4,
        learning_rate=1e-3,
        save_path=args.out,
    )
    model, clean = mlx.load_model(args.model, adapter_path=args.out), 0
    mlx.seed(0)
    for chat in chats[:HELD_OUT]:
        reply = model.chat(chat["messages"][:1], max_tokens=12, temperature=0.8)
        clean += reply.count(".") == 1 and reply.endswith(".")
        print(repr(reply))
    print(f"{clean} of {HELD_OUT} replies end after their one sentence")


if __name__ == "__main__":
    main()
