"""A short run of each method. `python -m support.methods MODEL` prints them all, on any rank."""

import json
import sys
from functools import partial

import numpy as np

import pymlxc as mlx

# Batches of 3, 3 and 1, so that the ranks get unequal shares, and once one gets none.
RUN = {"batch_size": 3, "epochs": 2, "learning_rate": 1e-3}


def figures(model, result, *names):
    steps = result.run.history
    return {
        "loss": [step.loss for step in steps],
        "logits": model.internal().forward(mlx.array([[5, 6, 7]])).numpy().ravel().tolist(),
        **{name: [step.metrics[name] for step in steps] for name in names},
    }


def grpo(folder):
    model = mlx.load_model(folder)
    decoder = model.internal()
    # So that completions end at different times, which moves the others' random draws.
    decoder.stop_ids = frozenset(range(0, decoder.config.vocab_size, 4))
    prompts = [{"input_ids": list(range(5, 7 + at))} for at in range(7)]
    rewards = [lambda context: context.rollout.token_ids[-1] / 100]
    result = mlx.train_grpo(model, prompts, reward_funcs=rewards, group_size=3, max_tokens=6, **RUN)
    return figures(model, result, "reward", "completion_length")


def pairs(count=7):
    """Rows of token ids. The chosen replies are of low ids, and the rejected ones of high."""
    rng = np.random.default_rng(0)
    ranges = {"prompt_ids": (3, 60), "chosen_ids": (3, 12), "rejected_ids": (40, 49)}
    return [
        {key: rng.integers(*ids, rng.integers(2, 7)).tolist() for key, ids in ranges.items()}
        for _ in range(count)
    ]


def preference(train, rows, names, folder, **settings):
    model = mlx.load_model(folder)
    return figures(model, train(model, rows, **RUN, **settings), "entropy", *names)


dpo = partial(preference, mlx.train_dpo, pairs(), ["rewards/margins"])
kto = partial(preference, mlx.train_kto, pairs(5), ["kl"])
RUNS = {
    "grpo": grpo,
    "dpo": dpo,
    "orpo with DoRA and tokens": partial(
        dpo, loss="orpo", method="dora", add_tokens=["<new>"], train_tokens=[5, 41]
    ),
    "kto": kto,
    # A larger eps keeps Adam from scaling the rounding in a near-zero gradient up to a real step.
    "dpo of the whole model": partial(dpo, method="full", adamw=mlx.AdamWConfig(eps=1e-5)),
}

if __name__ == "__main__":
    print(json.dumps({name: run(sys.argv[1]) for name, run in RUNS.items()}))
