"""Read a prompt once, branch from it, and go on from a saved KV snapshot."""

import argparse
from pathlib import Path

import pymlxc as mlx

STORY = "The lighthouse keeper climbed the stairs, lit the lamp and looked out to sea. He saw"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("kv-example"))
    args = parser.parse_args()
    exact, small = args.out / "story.kv", args.out / "story-q8.kv"

    with mlx.load_model(args.model) as model, model.new_session() as session:
        session.prefill(STORY)
        for seed in (1, 2):
            branch = session.fork().generate(max_tokens=12, temperature=0.8, seed=seed)
            print(f"branch {seed}: {branch!r}")
        session.save_kv(exact)
        session.save_kv(small, kv_encoding="q8")
        unbroken = session.generate(max_tokens=12)
    print(f"unbroken: {unbroken!r}")

    # Another process could do the rest.
    with mlx.load_model(args.model) as model:
        for path in (exact, small):
            restored = model.new_session_from_kv(mlx.load_kv_snapshot(path))
            print(f"{path} ({path.stat().st_size:,} bytes): {restored.generate(max_tokens=12)!r}")


if __name__ == "__main__":
    main()
