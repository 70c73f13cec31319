"""The library's entry points, with a newcomer's mistakes and habits."""

from pathlib import Path

import pytest

import pymlxc as mlx
from support import chats, tiny

ROWS = chats.echo_chats(2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("home") / "model")


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (lambda m: m.train_sft(ROWS, mlx.TrainConfig()), "SFTConfig"),
        (lambda m: m.train_sft(ROWS, {"batch_size": 2}), "SFTConfig"),
        (lambda m: mlx.train_grpo(m, ROWS, mlx.SFTConfig()), "GRPOConfig"),
        (lambda m: mlx.run_model_eval(m, ROWS, mlx.DatasetBatchConfig(4)), "EvalConfig"),
        (lambda m: mlx.run_model_eval(m, ROWS, batch=4), "DatasetBatchConfig"),
        (lambda m: mlx.run_distillation(mlx.DistillRunner(), ROWS, batch=4), "DatasetBatchConfig"),
        (lambda m: mlx.run_dataset_eval(m, ROWS), "EvalRunner"),
        (lambda m: mlx.run_distillation(m, ROWS), "DistillRunner"),
        (lambda m: mlx.run_grpo_reasoning_training(m, ROWS), "GRPORunner"),
        (lambda m: mlx.load_dataset(ROWS, "valid"), "DatasetConfig"),
        (lambda m: mlx.fuse_lora_into_model_pack(mlx.QuantizeGGUFOptions()), "FuseLoRAOptions"),
    ],
)
def test_an_argument_of_another_type_is_told_the_right_one(folder, call, wanted):
    with pytest.raises(TypeError, match=f"must be of type {wanted}, not"):
        call(mlx.load_model(folder))


def test_a_tilde_is_the_home_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(tmp_path)
    assert mlx.load_tokenizer("~/model").vocab_size == tiny.VOCAB_SIZE
    mlx.run_model_eval(mlx.load_model("~/model"), ROWS).save("~/report.json")
    assert (folder.parent / "report.json").exists() and not any(Path().iterdir())
