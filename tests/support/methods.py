"""A short run of each method. `python -m support.methods MODEL` prints them all, on any rank."""

import json
import sys
from functools import partial

import numpy as np

import pymlxc as mlx

# Batches of 3, 3 and 1, so that the ranks get unequal shares, and once one gets none.
RUN = {"batch_size": 3, "epochs": 2, "learning_rate": 1e-3}


def figures(result, *names):
    steps = result.run.history
    params = result.adapter.all_trainable_params()
    return {
        "loss": [step.loss for step in steps],
        "weights": np.concatenate([param.numpy().ravel() for param in params]).tolist(),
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
    return figures(result, "reward", "completion_length")


def pairs(count=7):
    """Rows of token ids. The chosen replies are of low ids, and the rejected ones of high."""
    rng = np.random.default_rng(0)
    ranges = {"prompt_ids": (3, 60), "chosen_ids": (3, 12), "rejected_ids": (40, 49)}
    return [
        {key: rng.integers(*ids, rng.integers(2, 7)).tolist() for key, ids in ranges.items()}
        for _ in range(count)
    ]


def dpo(folder, **settings):
    result = mlx.train_dpo(mlx.load_model(folder), pairs(), **RUN, **settings)
    return figures(result, "rewards/margins", "entropy")


def kto(folder):
    return figures(mlx.train_kto(mlx.load_model(folder), pairs(5), **RUN), "kl", "entropy")


RUNS = {"grpo": grpo, "dpo": dpo, "orpo": partial(dpo, loss="orpo"), "kto": kto}

if __name__ == "__main__":
    print(json.dumps({name: run(sys.argv[1]) for name, run in RUNS.items()}))
