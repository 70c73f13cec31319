"""Dry runs, memory limits and early refusals, against the peaks and results of real runs."""

import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from pymlxc.common.sizes import size_in_bytes
from pymlxc.core import device
from pymlxc.packs.weights import PackWeights
from pymlxc.train.loop import memory
from pymlxc.train.loop.sizing.gauge import Gauge
from pymlxc.train.loop.splitting import lengths_of
from support import tiny
from support.backends import pretend_mac
from support.chats import write_jsonl
from support.memory import (
    MB,
    assert_same_run,
    count_arrays_only,
    record_peaks,
    rows,
    run_method,
)
from support.methods import pairs
from support.runs import TESTS, finish, make_trainer, ring

pytestmark = pytest.mark.cpu_only
LONG = 12  # times the rows' usual length
TRAIN = "train --model model --data rows.jsonl --out out"
# The best weights take memory of their own only after a later step, here before the worst batch.
BEST_IS_OLD = {"keep_best": True, "epochs": 3, "eval_every": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("sizing") / "model"
    return tiny.make_model(path, tokenizer=False, num_hidden_layers=3, max_position_embeddings=4096)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each run begins with a collection, which need not go through what other tests have left."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def steady_peaks(monkeypatch):
    """The memory that the kernels keep and that queued work holds is small only in a real model."""
    monkeypatch.setattr(memory, "keep_pages", lambda _: 0)
    previous = mlx.set_memory_limit(0)
    yield
    mlx.set_memory_limit(previous)


@pytest.fixture
def workspace(tmp_path, folder, monkeypatch):
    (tmp_path / "model").symlink_to(folder)
    write_jsonl(tmp_path / "rows.jsonl", rows(*[20] * 8, *[400] * 2))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def files(root):
    return {path: path.is_file() and path.read_bytes() for path in Path(root).rglob("*")}


def grown(run):
    """What a call adds to the arrays that other tests have left."""
    mlx.gc()
    return mlx.get_active_memory(), run()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sft", {"gradient_accumulation_steps": 2, "method": "dora", "sequence_packing": True}),
        ("sft", {"method": "full", "shuffle": False, **BEST_IS_OLD}),
        ("kto", {}),
        ("distill", {}),
    ],
)
def test_a_dry_run_gives_the_counts_and_the_peak_of_the_real_one(folder, name, settings):
    before, (dry, untouched) = grown(
        lambda: run_method(name, folder, LONG, dry_run=True, **settings)
    )
    real, trained = run_method(name, folder, LONG, **settings)
    found = dry.estimate
    assert (found.steps, found.samples, found.tokens) == (real.steps, real.samples, real.tokens)
    assert found.validations == len(real.validations) + bool(real.baseline)
    assert found.peak_memory - before == pytest.approx(real.peak_memory - before, rel=0.15)
    assert found.expected_seconds > found.validation_seconds >= 0
    base = mlx.load_model(folder).internal().forward(mlx.array([[5, 6, 7]])).numpy()
    assert np.array_equal(untouched, base) and not np.array_equal(trained, base)


def test_grpo_is_estimated_with_full_completions(folder):
    dry, real = (run_method("grpo", folder, LONG, dry_run=it)[0] for it in (True, False))
    assert (dry.estimate.steps, dry.estimate.samples) == (real.steps, real.samples)
    assert real.tokens <= dry.estimate.tokens == 3 * (37 * LONG + 5 * 2)
    assert real.peak_memory <= dry.estimate.peak_memory


def test_a_long_validation_row_sets_the_peak(folder):
    def peak(valid):
        before, model = grown(lambda: mlx.load_model(folder))
        found = mlx.train_sft(model, rows(8), valid=valid, dry_run=True).run.estimate
        return found.peak_memory - before

    assert peak(rows(8, 8, 900)) > 1.5 * peak(rows(8))


def test_a_dry_run_leaves_the_models_adapter_alone(folder):
    model = mlx.load_model(folder)
    found = mlx.train_sft(model, rows(9, 8), dry_run=True, rank=2, merge=True).run.estimate
    assert model.internal().adapter is None and found.target_tokens == 4 + 4
    adapter = mlx.train_sft(model, rows(9, 8), rank=2).adapter
    values = [value.numpy().copy() for value in adapter.values()]
    assert found.trainable_parameters == sum(value.size for value in values)
    mlx.train_sft(model, rows(9, 8), dry_run=True, merge=True)
    assert model.internal().adapter is adapter
    assert all(map(np.array_equal, values, (value.numpy() for value in adapter.values())))


def test_the_command_writes_nothing_and_describes_what_a_resume_has_left(workspace, capsys):
    def run(flags):
        assert main([*TRAIN.split(), "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    before = files(workspace)
    whole = run("--no-shuffle --dry-run --steps 2 --report-to tensorboard")
    assert files(workspace) == before and whole["fits"]
    first, before = run("--no-shuffle --steps 1"), files(workspace)
    rest = run("--no-shuffle --dry-run --steps 2 --resume")
    assert files(workspace) == before
    assert (rest["steps"], rest["tokens"]) == (1, whole["tokens"] - first["tokens"])
    assert main([*TRAIN.split(), "--dry-run", "--resume", "--no-shuffle", "--steps", "2"]) == 0
    assert re.search(r"peak memory +[\d.]+ [kMG]B\n.*expected time", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(
    ("command", "data"),
    [
        ("dpo", pairs(2)),
        ("kto", pairs(2)),
        ("distill --teacher model", rows(5, 6)),
        ("grpo --reward exact_answer --max-tokens 2", [{"input_ids": [5, 6], "answer": "1"}]),
    ],
)
def test_every_command_makes_a_dry_run_without_a_folder(workspace, capsys, command, data):
    write_jsonl(workspace / "rows.jsonl", data)
    before = files(workspace)
    assert main([*command.split(), *TRAIN.split()[1:-2], "--dry-run", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert files(workspace) == before and found["steps"] == 1 and found["peak_memory"] > 0


@pytest.mark.parametrize(
    ("name", "share", "settings", "checkpoints"),
    [
        ("sft", 0.6, {"dropout": 0.2}, False),
        ("dpo", 0.7, {}, False),
        ("sft", 0.85, {"batch_size": 1, "max_steps": 2}, True),
    ],
)
def test_a_limit_is_kept_and_keeps_the_result(
    folder, monkeypatch, name, share, settings, checkpoints
):
    count_arrays_only(monkeypatch)
    before, whole = grown(lambda: run_method(name, folder, LONG, **settings))
    limit = round((before + share * (whole[0].peak_memory - before)) / 0.97)
    peaks = record_peaks(monkeypatch)
    limited = run_method(name, folder, LONG, memory_limit=limit, **settings)
    choice = limited[0].memory_choice
    assert (choice.gradient_checkpointing, choice.splits) == (checkpoints, not checkpoints)
    assert max(limited[0].peak_memory, *peaks) <= limit
    assert_same_run(limited, whole)


def test_a_resume_under_a_limit_is_exact(folder, tmp_path, monkeypatch):
    count_arrays_only(monkeypatch)
    before, (dry, _) = grown(lambda: run_method("sft", folder, LONG, dry_run=True))
    limit = round((before + 0.7 * (dry.estimate.peak_memory - before)) / 0.97)
    settings = {"memory_limit": limit, "dropout": 0.2, "checkpoint_every": 1}
    whole, logits = run_method("sft", folder, LONG, checkpoint_dir=tmp_path, **settings)
    monkeypatch.setattr(Gauge, "peak", None)  # It takes the choice from the checkpoint.
    rest, again = run_method("sft", folder, LONG, resume_path=tmp_path / "step-000001", **settings)
    assert whole.memory_choice.splits and rest.memory_choice == whole.memory_choice
    assert np.array_equal(again, logits)


def test_when_nothing_fits_the_error_has_the_smallest_figure(workspace, monkeypatch, capsys):
    count_arrays_only(monkeypatch)
    limit = round((mlx.get_active_memory() + 1.2 * MB) / 0.97)
    assert main([*TRAIN.split(), "--memory-limit", str(limit)]) == 1
    error = capsys.readouterr().err
    assert "even with checkpointing" in error and "--max-seq-len (the longest row has 399" in error
    assert not Path("out").exists()
    needed = size_in_bytes(re.search(r"needs about (.+?B)", error)[1])
    smallest = "--dry-run --grad-checkpoint --micro-batch-tokens 1 --json"
    assert main([*TRAIN.split(), *smallest.split()]) == 0
    measured = json.loads(capsys.readouterr().out)["needed_memory"]
    assert limit < needed < 1.15 * measured
    assert main([*TRAIN.split(), "--memory-limit", str(2 * measured), "--steps", "1"]) == 0
    assert "to stay within" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--dry-run"])
def test_a_late_batch_that_cannot_fit_is_found_at_the_start(workspace, monkeypatch, capsys, flags):
    count_arrays_only(monkeypatch, available=4 * MB)
    total, peaks = mlx.get_active_memory() + 4 * MB, record_peaks(monkeypatch)
    assert main([*TRAIN.split(), "--no-shuffle", *flags.split()]) == 1
    assert re.search("worst batch.*--memory-limit.*--grad-checkpoint", "".join(capsys.readouterr()))
    assert not Path("out").exists() and max(mlx.get_peak_memory(), *peaks) <= total
    assert main([*TRAIN.split(), "--no-shuffle", "--steps", "2", *flags.split()]) == 0


def test_ctrl_c_ends_a_dry_run_that_has_no_folder(workspace, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Gauge, "run", interrupt)
    assert main([*TRAIN.split()[:-2], "--dry-run"]) == 130


ON_A_RANK = """
import sys, pytest
from pymlxc.cli.main import main
from support.memory import count_arrays_only
count_arrays_only(pytest.MonkeyPatch(), int(sys.argv[1]))
sys.exit(main(sys.argv[2:]))
"""


def test_a_dry_run_fails_if_any_rank_lacks_memory(workspace):
    line = [*TRAIN.split(), "--no-shuffle", "--dry-run", "--json", "--distributed-timeout", "20"]
    path = {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", ON_A_RANK, str(available), *line],
            env=os.environ | path | own,
            stdout=subprocess.PIPE,
        )
        for available, own in zip((2**40, 2 * MB), ring(workspace), strict=True)
    ]
    found = json.loads(finish(*ranks)[0][0])
    assert not found["fits"] and "another rank's memory" in found["advice"]
    assert [rank.returncode for rank in ranks] == [1, 1]


def test_the_check_is_free_for_a_small_run_and_changes_no_other(folder, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(Gauge, "run", None)
        before, (plain, logits) = grown(lambda: run_method("distill", folder, LONG, dropout=0.2))
    count_arrays_only(monkeypatch, available=2 * (plain.peak_memory - before))
    peaks = record_peaks(monkeypatch)
    checked, again = run_method("distill", folder, LONG, dropout=0.2)
    assert len(peaks) > 2 and np.array_equal(again, logits)
    assert [s.metrics for s in checked.history] == [s.metrics for s in plain.history]


@pytest.mark.parametrize(
    ("flags", "share", "words"),
    [
        ("train --dry-run", 0.9, "the model model takes .*pymlxc quantize"),
        ("train --method full", 3, "full fine-tuning of model .*--method lora"),
        ("distill --teacher model", 1.5, "with its teacher"),
    ],
)
def test_a_model_that_is_too_large_is_not_loaded(
    workspace, monkeypatch, capsys, flags, share, words
):
    count_arrays_only(monkeypatch, round(share * Path("model/model.safetensors").stat().st_size))
    monkeypatch.setattr(PackWeights, "read", lambda *_: pytest.fail("it read a tensor"))
    assert main([*flags.split(), *TRAIN.split()[1:]]) == 1
    assert re.search(words, capsys.readouterr().err)


@pytest.mark.parametrize("available", [0, 4 * MB])
def test_a_run_that_the_check_refuses_can_be_started(workspace, monkeypatch, capsys, available):
    count_arrays_only(monkeypatch, available)
    assert main(TRAIN.split()) == 1 and "add --no-memory-check" in capsys.readouterr().err
    unchecked = [*TRAIN.split(), "--no-memory-check"]
    assert main([*unchecked, "--dry-run"]) == main([*unchecked, "--memory-limit", "2MB"]) == 1
    monkeypatch.setattr(Gauge, "run", None)
    assert main(unchecked) == 0 and Path("out/step-000003").exists()


def test_a_mac_may_swap_for_its_gpu(folder, monkeypatch):
    pretend_mac(monkeypatch)
    size = mlx.get_active_memory() + (folder / "model.safetensors").stat().st_size
    small = device.DeviceInfo(memory_size=size * 3 // 4, max_recommended_working_set_size=size // 2)
    monkeypatch.setattr(device, "get_device_info", lambda: small)
    assert mlx.check_model_fits(folder) > 0
    small.memory_size = small.max_recommended_working_set_size = size // 3
    with pytest.raises(MemoryError, match="was not loaded"):
        mlx.check_model_fits(folder)


def test_the_limit_counts_the_whole_process_on_a_cpu(folder):
    with pytest.raises(MemoryError, match=r"the memory limit is 30 MB.*raise --memory-limit"):
        mlx.check_model_fits(folder, mlx.SFTConfig(memory_limit="30MB"))
    with pytest.raises(MemoryError, match="before any batch"):
        run_method("sft", folder, memory_limit="30MB")


def test_an_objective_that_cannot_be_measured_says_so(folder):
    with pytest.raises(ValueError, match="NextToken lacks"):
        make_trainer(folder, memory_limit="100GB")


def test_metal_is_estimated_and_limited_by_its_arrays_alone(folder, monkeypatch):
    pretend_mac(monkeypatch)
    before, whole = grown(lambda: run_method("sft", folder, LONG))
    found = run_method("sft", folder, LONG, dry_run=True)[0].estimate
    assert found.available_memory == 12 << 30
    assert found.peak_memory - before == pytest.approx(whole[0].peak_memory - before, rel=0.15)
    limit, seen = round((before + 0.7 * (found.peak_memory - before)) / 0.97), []

    def note(event):
        seen.append(mlx.set_memory_limit(0))

    mlx.set_memory_limit(2**40)

    limited = run_method("sft", folder, LONG, memory_limit=limit, events={"start": note})
    assert limited[0].memory_choice.splits and 0.9 * limit < seen[0] < limit
    assert_same_run(limited, whole)


def pretend_card(monkeypatch, total, peak, granted=False):
    """A CUDA card of `total` bytes, on which `peak` gives the readings."""

    def refusing(*arguments, **keywords):
        if (found := peak(*arguments, **keywords)) > total and not granted:
            raise mlx.MLXError("cudaMallocAsync(&data, size, stream) failed: out of memory")
        return found

    def free():
        return round(total) - mlx.get_active_memory() - mlx.get_cache_memory()

    monkeypatch.setattr(device, "get_device_info", device.DeviceInfo)
    monkeypatch.setattr(device, "free_device_memory", free)
    monkeypatch.setattr(Gauge, "peak", refusing)


@pytest.mark.parametrize("granted", [True, False])
def test_cuda_tries_a_doubtful_batch_since_it_only_refuses(folder, monkeypatch, granted):
    pretend_mac(monkeypatch)
    readings, peak = {}, Gauge.peak

    def remembered(gauge, groups, *arguments, **keywords):
        """Queued work moves a reading by some percent, so each batch keeps its first."""
        key = (*lengths_of(groups), *arguments, *keywords.items())
        return readings.setdefault(key, peak(gauge, groups, *arguments, **keywords))

    monkeypatch.setattr(Gauge, "peak", remembered)
    before, (dry, _) = grown(lambda: run_method("sft", folder, LONG, dry_run=True))
    total = before + 0.92 * (dry.estimate.peak_memory - before)
    pretend_card(monkeypatch, total, remembered, granted)
    if granted:
        assert run_method("sft", folder, LONG)[0].steps == 2
    else:
        with pytest.raises(MemoryError, match="worst batch needs about"):
            run_method("sft", folder, LONG)


def test_a_flat_stretch_of_readings_does_not_hide_a_batch_that_is_too_large(folder, monkeypatch):
    pretend_mac(monkeypatch)
    mlx.gc()
    before = mlx.get_active_memory()
    tokens, peaks = (32, 96, 160, 288, 512), (1.11, 2.27, 4.13, 4.98, 9.24)

    def peak(gauge, groups, *_, **__):
        return before + round(MB * np.interp(gauge.objective.splitter.size(groups), tokens, peaks))

    pretend_card(monkeypatch, before + 9 * MB, peak)
    with pytest.raises(MemoryError, match="worst batch needs about"):
        run_method("sft", folder, LONG)
