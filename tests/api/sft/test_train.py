"""Supervised fine-tuning through the public API, on a tiny model."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.api.sft import SFTConfig
from pymlxc.common.cancel import Cancelled
from support import tiny
from support.chats import chat, echo_chats, write_jsonl

ROWS = echo_chats(10)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


def train(folder, rows=ROWS, **settings):
    settings = {"batch_size": 4, "learning_rate": 1e-2, **settings}
    return mlx.load_model(folder).train_sft(rows, SFTConfig(), **settings)


def weights(result):
    return np.concatenate([p.numpy().ravel() for p in result.adapter.all_trainable_params()])


def test_it_learns_and_the_saved_adapter_holds_what_was_learnt(folder, tmp_path):
    held_out = echo_chats(6, start=100)
    before = mlx.run_model_eval(mlx.load_model(folder), held_out).metrics.loss
    result = train(folder, echo_chats(24), epochs=3, valid=held_out, save_path=tmp_path / "out")
    after = mlx.run_model_eval(mlx.load_model(folder), held_out, adapter_path=tmp_path / "out")
    assert after.metrics.loss < before - 1
    assert after.metrics.loss == pytest.approx(result.run.validations[-1].metrics["loss"], abs=1e-4)
    assert mlx.load_sft_checkpoint_metadata(result.adapter_path) == result.adapter_metadata


def test_every_epoch_sees_every_row(folder):
    result = train(folder, epochs=2)
    assert (result.steps, result.optimizer_steps, result.epochs, result.samples) == (6, 6, 2, 20)
    assert result.run.loss_tokens == 2 * result.data.target_tokens
    assert result.run.tokens == 2 * result.data.tokens
    assert len(result.losses) == 6 and result.last_loss == result.losses[-1]


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 3, "gradient_accumulation_steps": 4},
        {"batch_size": 2, "gradient_accumulation_steps": 5, "group_by_length": True},
        {"batch_size": 5, "sequence_packing": True, "max_seq_len": 80},
    ],
)
def test_accumulation_grouping_and_packing_equal_one_large_batch(folder, settings):
    whole, split = train(folder, batch_size=10, epochs=2), train(folder, epochs=2, **settings)
    assert split.losses == pytest.approx(whole.losses, abs=1e-4)
    np.testing.assert_allclose(weights(split), weights(whole), atol=5e-4)


def test_recomputing_layers_changes_nothing_even_with_dropout(folder):
    lora = mlx.LoRAConfig(dropout=0.5)
    plain, recomputed = (
        train(folder, lora=lora, gradient_checkpointing=on) for on in (False, True)
    )
    norms = [[step.grad_norm for step in result.run.history] for result in (plain, recomputed)]
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
    np.testing.assert_allclose(weights(recomputed), weights(plain), atol=5e-4)
    assert train(folder).losses[1:] != pytest.approx(plain.losses[1:], abs=1e-4)


@pytest.mark.parametrize(
    ("weights_as", "lora_as"), [("bfloat16", "float32"), ("float32", "bfloat16")]
)
def test_layers_are_recomputed_whatever_the_adapters_dtype(tmp_path, weights_as, lora_as):
    folder, lora = tiny.make_model(tmp_path, dtype=weights_as), mlx.LoRAConfig(dtype=lora_as)
    plain, recomputed = (
        train(folder, lora=lora, gradient_checkpointing=on).run.history for on in (False, True)
    )
    norms = [step.grad_norm for step in plain]
    assert [step.grad_norm for step in recomputed] == pytest.approx(norms, rel=0.02)


def test_padding_changes_neither_the_loss_nor_the_gradient(folder):
    ids, mask = [11, 12, 13, 14, 15, 16, 5, 6, 2], [0] * 6 + [1] * 3
    steps = []
    for pad, count in [(0, 0), (0, 24), (2, 55)]:
        row = {
            "input_ids": ids + [pad] * count,
            "loss_mask": mask + [1] * count,
            "attention_mask": [1] * 9 + [0] * count,
        }
        (step,) = train(folder, [row]).run.history
        steps.append((step.weight, step.loss, step.grad_norm))
    assert steps[0][0] == 3
    assert steps[1] == pytest.approx(steps[0]) and steps[2] == pytest.approx(steps[0])


def test_token_ids_need_no_tokenizer(tmp_path):
    folder = tiny.make_model(tmp_path, tokenizer=False)
    losses = train(folder, [[5, 6, 7, 8], [9, 10, 11]], epochs=5).losses
    assert losses[-1] < losses[0] - 0.5
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        train(folder)


def test_rows_are_held_to_the_models_context(tmp_path):
    folder = tiny.make_model(tmp_path, max_position_embeddings=32)
    with pytest.warns(mlx.DataWarning, match="limit of 32 tokens"):
        result = train(folder, [chat("a", "b" * 50), chat("a" * 50, "b")])
    assert (result.data.truncated, result.data.left_out, result.run.tokens) == (1, 1, 32)


@pytest.mark.cpu_only
def test_a_cancelled_run_resumes_bit_for_bit(folder, tmp_path):
    settings = {
        "max_steps": 10,
        "lora": mlx.LoRAConfig(dropout=0.1),
        "schedule": "cosine",
        "group_by_length": True,
    }
    cancel = threading.Event()
    events = {"batchEnd": lambda event: event.step == 3 and cancel.set()}
    with pytest.raises(Cancelled):
        train(folder, checkpoint_dir=tmp_path, cancel=cancel, events=events, **settings)
    resumed = train(folder, checkpoint_dir=tmp_path, resume=True, **settings)
    whole = train(folder, **settings)
    assert (resumed.resumed_from.step, resumed.steps) == (4, 10)
    assert resumed.losses == whole.losses[4:]
    assert np.array_equal(weights(resumed), weights(whole))


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"rows": ROWS[::-1]}, "the training data"), ({"max_seq_len": 99}, "max_seq_len")],
)
def test_resuming_with_other_data_is_refused(folder, tmp_path, change, reason):
    train(folder, checkpoint_dir=tmp_path, max_steps=1)
    with pytest.raises(ValueError, match=reason):
        train(folder, checkpoint_dir=tmp_path, max_steps=2, resume=True, **change)


def test_checkpoints_prompts_and_probes_follow_their_cadence(folder, tmp_path):
    recorder = mlx.new_probe_recorder()
    config = SFTConfig(
        batch_size=2,
        learning_rate=1e-2,
        checkpoint_dir=tmp_path,
        checkpoint_every=2,
        eval_every=5,
        eval_prompts=["say"],
        eval_max_tokens=4,
        probe_sink=recorder,
    )
    model = mlx.load_model(folder)
    result = model.train_sft(ROWS, config)
    assert [Path(path).name for path in result.checkpoints] == ["step-000002", "step-000004"]
    (said,) = result.evaluations
    assert (said.step, said.prompt) == (5, "say")
    # A random model may stop within a character, which streaming holds back.
    assert said.text.rstrip("\ufffd") == model.generate("say", max_tokens=4).rstrip("\ufffd") != ""
    assert [event.training.loss for event in recorder.events()] == result.losses
    metrics = result.metrics(config)
    assert (metrics.checkpoint_count, metrics.evaluation_count) == (2, 1)

    saved = json.loads((tmp_path / "step-000004" / "sft_checkpoint.json").read_text())
    assert (saved["version"], saved["path"]) == (1, result.checkpoints[1])
    assert (saved["step"], saved["samples"], saved["loss"]) == (4, 8, result.losses[3])
    assert saved["lora"]["target_keys"] == ["q_proj", "v_proj"]
    assert saved["adamw"]["learning_rate"] == 1e-2
    noted = mlx.SFTResult()
    mlx.apply_sft_resume_metadata(noted, SFTConfig(resume_path=result.checkpoints[1]))
    assert noted.resumed_from == result.checkpoint_metadata[1]


def test_a_folder_supplies_the_validation_rows(folder, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    write_jsonl(tmp_path / "valid.jsonl", ROWS[:3])
    result = train(folder, tmp_path, max_steps=1)
    assert (result.data.samples, result.valid_data.samples) == (10, 3)
    assert len(result.run.validations) == 1


def test_merge_happens_after_saving(folder, tmp_path):
    model = mlx.load_model(folder)
    path = tmp_path / "tuned.safetensors"
    model.train_sft(ROWS, SFTConfig(batch_size=5, learning_rate=1e-2, save_path=path, merge=True))
    assert mlx.training_model(model).adapter is None
    reloaded = mlx.run_model_eval(mlx.load_model(folder), ROWS, adapter_path=path)
    merged = mlx.run_model_eval(model, ROWS)
    assert merged.metrics.loss == pytest.approx(reloaded.metrics.loss, abs=1e-4)


def test_bad_input_is_refused_before_the_model_changes(folder, tmp_path):
    model = mlx.load_model(folder)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file is a file"):
        model.train_sft(ROWS, save_path=tmp_path / "file" / "adapter")
    with pytest.raises(FileExistsError, match="holds other weights"):
        model.train_sft(ROWS, save_path=folder / "model.safetensors")
    with pytest.raises(mlx.DataError, match="row 2"):
        model.train_sft(ROWS, valid=[ROWS[0], {"q": 1}])
    with pytest.raises(TypeError, match="did you mean 'batch_size'"):
        model.train_sft(ROWS, batchsize=2)
    assert mlx.training_model(model).adapter is None


def test_gos_batch_builders(folder):
    tokenizer = mlx.load_model(folder).tokenizer()
    config = SFTConfig(batch_size=2, gradient_accumulation_steps=3)
    assert [len(b.targets) for b in mlx.build_sft_training_batches(tokenizer, ROWS, config)] == [
        6,
        4,
    ]
    config.sequence_packing = True
    assert [len(b.targets) for b in mlx.build_sft_training_batches(tokenizer, ROWS, config)] == [1]
    assert [len(b.targets) for b in mlx.build_sft_batches(tokenizer, ROWS, config)] == [2] * 5


def test_an_interrupted_run_saves_to_save_path_but_replaces_no_adapter(folder, tmp_path):
    def cancelled_after(steps):
        cancel = threading.Event()
        events = {"batchEnd": lambda event: event.step + 1 == steps and cancel.set()}
        with pytest.raises(Cancelled):
            train(folder, save_path=tmp_path, cancel=cancel, events=events)
        step = mlx.load_sft_checkpoint_metadata(tmp_path).step
        return step, (tmp_path / "adapter.safetensors").read_bytes()

    first = cancelled_after(2)
    assert first[0] == 2 and cancelled_after(1) == first


@pytest.mark.parametrize(
    "change", [{"rank": 4}, {"alpha": 64}, {"target_keys": ["up_proj"]}, {"dropout": 0.5}]
)
def test_lora_settings_that_an_attached_adapter_would_ignore_are_refused(folder, tmp_path, change):
    own = mlx.LoRAConfig(2, 3, target_keys=["k_proj"], dropout=0.1)
    train(folder, lora=own, max_steps=1, save_path=tmp_path)
    model = mlx.load_model(folder, adapter_path=tmp_path)
    assert model.train_sft(ROWS, lora=own, max_steps=1).steps == 1
    with pytest.raises(ValueError, match="already has an adapter"):
        model.train_sft(ROWS, lora=mlx.LoRAConfig(**change))


def test_a_tilde_is_the_home_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    train(folder, max_steps=1, checkpoint_dir="~/run")
    assert train(folder, resume_path="~/run", save_path=Path("~/out")).resumed_from.step == 1
    assert sorted(path.name for path in tmp_path.glob("home/*")) == ["out", "run"]


@pytest.mark.cpu_only
def test_a_cpu_reports_no_padding(folder):
    result = train(folder, valid=ROWS)
    evaluated = mlx.run_model_eval(mlx.load_model(folder), ROWS, batch=mlx.DatasetBatchConfig(4))
    assert [r.padding_share for r in (result.data, result.valid_data, evaluated.data)] == [0, 0, 0]


def test_epochs_are_not_planned_before_they_are_trained(folder):
    seen = []
    events = {"start": lambda event: seen.append(event.process.total_steps) or event.process.stop()}
    assert train(folder, epochs=10**9, events=events).stopped and seen == [3 * 10**9]


@pytest.mark.parametrize(("name", "value"), [("lora", None), ("adamw", 1e-3)])
def test_a_nested_config_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=f"{name} must be of type"):
        mlx.SFTConfig(**{name: value}).check()


@pytest.mark.parametrize("build", [mlx.build_sft_batches, mlx.build_sft_training_batches])
def test_gos_batch_builders_have_the_targets_that_training_has(folder, build):
    tokenizer, rows = mlx.load_model(folder).tokenizer(), [chat("a", "b", "c", "d")]
    counts = []
    for scope in ("last_reply", "replies", "all"):
        (made,) = build(tokenizer, rows, SFTConfig(train_on=scope))
        counts.append(sum(made.batch.loss_mask[0]))
        assert (
            counts[-1] == mlx.load_model(folder).train_sft(rows, train_on=scope).data.target_tokens
        )
    assert counts == sorted(set(counts))
    with pytest.raises(ValueError, match="train_on"):
        build(tokenizer, rows, SFTConfig(train_on="everything"))
