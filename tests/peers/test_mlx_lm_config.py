"""One config file, run by `mlx_lm.lora` and by `pymlxc train`."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from pymlxc.train.loop.schedule import learning_rate_at
from support import tiny
from support.chats import chat, echo_chats, write_jsonl

mlx_lm = pytest.importorskip("mlx_lm")
CONFIG = """\
model: model
train: true
data: data
num_layers: 1
"""
GENTLE = """\
lora_parameters: {rank: 256, scale: 20.0, dropout: 0.0}
lr_schedule: {name: cosine_decay, arguments: [2e-5, 8, 1e-6], warmup: 3}
"""
STEEP = """\
grad_accumulation_steps: 2
lr_schedule: {name: cosine_decay, arguments: [1e-3, 6, 1e-4], warmup: 4, warmup_init: 1e-5}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    import mlx.core as mx

    monkeypatch.chdir(tmp_path)
    tiny.make_model("model")
    Path("data").mkdir()
    mx.disable_compile()  # On a CPU it calls a C++ compiler for each shape.
    yield
    mx.enable_compile()


def train_theirs(out):
    from mlx_lm import lora

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["lora", "-c", "config.yaml", "--adapter-path", out])
        lora.main()


def train_both(config, theirs="theirs", ours="ours"):
    Path("config.yaml").write_text(config)
    train_theirs(theirs)
    assert main(["train", "-c", "config.yaml", "--adapter-path", ours, "--quiet"]) == 0


def matrices(adapter):
    weights = mlx.training_model(mlx.load_model(adapter_path=adapter)).adapter.weights()
    pairs = {name: [each.numpy() for each in pair] for name, pair in weights.pairs.items()}
    return pairs, weights.scales


def shape(adapter):
    pairs, scales = matrices(adapter)
    return {name: ([each.shape for each in pair], scales[name]) for name, pair in pairs.items()}


def flat(adapter):
    return np.concatenate([each.ravel() for pair in matrices(adapter)[0].values() for each in pair])


def held_out_loss(adapter=""):
    model = mlx.load_model("model", adapter_path=adapter)
    return mlx.run_model_eval(model, "held_out.jsonl").metrics.loss


def colours(count, seed, fewest, most):
    """Chats whose replies are so many random words, so that only their form can be learnt."""
    rng, words = np.random.default_rng(seed), ["red", "green", "blue", "black", "white", "grey"]
    counts = rng.integers(fewest, most + 1, count)
    return [chat(f"name {n} colours", " ".join(rng.choice(words, n))) for n in counts]


@pytest.mark.parametrize("seed", [0, 1])
def test_one_config_gives_the_same_shape_and_a_loss_within_2_percent(seed):
    """Each has its own first weights and order. A high rank and a low rate make seeds agree."""
    write_jsonl(Path("data/train.jsonl"), colours(32, 0, 16, 22))
    write_jsonl(Path("held_out.jsonl"), colours(16, 1, 16, 22))
    train_both(f"{CONFIG}{GENTLE}iters: 12\nseed: {seed}")
    base, theirs, ours = map(held_out_loss, ("", "theirs", "ours"))
    print(f"loss: base {base:.3f}, mlx-lm {theirs:.3f}, ours {ours:.3f}")
    assert shape("ours") == shape("theirs") and len(shape("theirs")) == 7
    assert theirs < 0.6 * base and ours == pytest.approx(theirs, rel=0.02)


@pytest.mark.parametrize(
    "more",
    [
        "",
        "mask_prompt: true\noptimizer: adamw\n"
        "optimizer_config: {adamw: {weight_decay: 5, betas: [0.8, 0.9], bias_correction: true}}",
    ],
    ids=["adam", "adamw, masked"],
)
def test_without_mlx_lms_two_further_targets_the_adapters_are_the_same(more, monkeypatch):
    """Both start from one adapter, and each update sees all rows, which are equally long."""
    import mlx.core as mx
    from mlx_lm import lora
    from mlx_lm.tuner import trainer

    rows = [chat("a", "b", f"say {n}", f"it is {n % 3}") for n in range(20, 36)]
    write_jsonl(Path("data/train.jsonl"), rows[:8])
    write_jsonl(Path("held_out.jsonl"), rows[8:])
    config = f"{CONFIG}{STEEP}{more}\n"
    train_both(f"{config}iters: 2", "start", "our-start")
    assert shape("our-start") == shape("start")
    assert flat("our-start").std() == pytest.approx(flat("start").std(), rel=0.05)

    train_both(f"{config}iters: 25\nresume_adapter_file: start/adapters.safetensors")
    for name, fewer in (("no-padding", 1), ("no-newline", 2)):

        def loss(model, batch, spans, fewer=fewer):
            return trainer.default_loss(model, batch, spans - mx.array([0, fewer]))

        monkeypatch.setattr(lora, "train", partial(trainer.train, loss=loss))
        train_theirs(name)
    losses = {name: held_out_loss(name) for name in ("", "theirs", "no-padding", "no-newline")}
    ours, theirs = held_out_loss("ours"), flat("no-newline")
    difference = np.linalg.norm(flat("ours") - theirs) / np.linalg.norm(theirs - flat("start"))
    print(f"loss: {losses}, ours {ours:.5f}; updates {difference:.1e}")
    assert ours < 0.9 * losses[""] and ours == pytest.approx(losses["no-newline"], rel=1e-3)
    assert difference < 2e-3 and ours != pytest.approx(losses["theirs"], rel=1e-3)


@pytest.mark.parametrize("warmup", [{}, {"warmup": 1}, {"warmup": 5, "warmup_init": 1e-4}])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cosine_decay", [1e-3, 12]),
        ("cosine_decay", [1e-3, 50, 1e-5]),
        ("linear_schedule", [1e-3, 2e-4, 9]),
        ("step_decay", [1e-3, 0.3, 4]),
        ("exponential_decay", [1e-3, 0.9]),
    ],
)
@pytest.mark.filterwarnings("ignore:train is mlx-lm's")
def test_every_update_has_the_same_rate(name, arguments, warmup):
    import mlx.core as mx
    from mlx_lm.tuner.utils import build_schedule

    schedule = {"name": name, "arguments": arguments, **warmup}
    config = mlx.load_recipe(
        {"train": True, "model": "model", "data": "data", "lr_schedule": schedule}
    ).config()
    theirs = [float(build_schedule(schedule)(mx.array(step))) for step in range(25)]
    assert [learning_rate_at(config, step, 25) for step in range(25)] == pytest.approx(
        theirs, abs=1e-9
    )


def test_long_rows_are_cut_at_the_same_token():
    write_jsonl(Path("data/train.jsonl"), colours(4, 0, 30, 30))
    train_both(f"{CONFIG}iters: 1\nmax_seq_length: 40", "start", "our-start")
    train_both(
        f"{CONFIG}iters: 1\nmax_seq_length: 40\nresume_adapter_file: start/adapters.safetensors"
    )
    moved = np.linalg.norm(flat("theirs") - flat("start"))
    assert np.linalg.norm(flat("ours") - flat("theirs")) < 0.02 * moved


def test_every_key_default_and_flag_of_mlx_lms_is_known():
    from mlx_lm import lora

    from pymlxc.api.recipes.mlx_lm_config import KEYS
    from pymlxc.cli.main import build_parser

    differing = {
        key
        for key, value in lora.CONFIG_DEFAULTS.items()
        if (value or None) != (KEYS[key][0] or None)
    }
    assert differing == {"train", "lora_parameters", "optimizer_config"}
    ours = build_parser()._subparsers._group_actions[0].choices["train"]._option_string_actions
    assert lora.build_parser()._option_string_actions.keys() <= ours.keys()


def test_without_keys_the_experts_and_routers_are_adapted_too():
    from support.peer_adapters import train_with_mlx_lm

    model = tiny.make_model("experts", "qwen3_moe")
    write_jsonl(Path("data/train.jsonl"), echo_chats(4))
    Path("theirs").mkdir()
    train_with_mlx_lm(model, Path("theirs"), 1, rank=8)
    tiny.edit_json(Path("theirs/adapter_config.json"), model="experts")
    line = "train --train --model experts --data data --iters 1 --num-layers 1 --adapter-path ours"
    assert main(line.split()) == 0
    assert shape("ours") == shape("theirs")
    assert json.loads(Path("ours/pymlxc_run.json").read_text())["settings"]["alpha"] == 160
