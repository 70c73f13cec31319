import errno
import io
import json
import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest

from pymlxc.api.models.loading import load_internal
from pymlxc.api.models.lora_config import LoRAConfig
from pymlxc.common.cancel import Cancelled
from pymlxc.train.loop import journal, outputs
from pymlxc.train.loop.folder import list_checkpoints
from support.runs import finish, logged, make_rows, make_trainer, start, weights
from support.tiny import make_model

RUN = {"max_steps": 10, "dropout": 0.3, "schedule": "cosine", "warmup_steps": 3, "seed": 5}


def stop_after(steps):
    return {"batchEnd": lambda event: event.step + 1 == steps and event.process.stop()}


def course(folder):
    keys = ("step", "epoch", "loss", "learning_rate", "grad_norm")
    return [[entry[key] for key in keys] for entry in logged(folder)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    make_trainer(model, checkpoint_dir=folder, **RUN).run()
    return folder


@pytest.fixture(scope="module")
def stopped(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    assert make_trainer(model, checkpoint_dir=folder, events=stop_after(3), **RUN).run().stopped
    return folder


def assert_same_run(folder, unbroken):
    adapter = "adapter.safetensors"
    assert (folder / adapter).read_bytes() == (unbroken / adapter).read_bytes()
    assert course(folder) == course(unbroken)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "at", "last_saved"),
    [("SIGINT", 3, 3), ("SIGTERM", 5, 5), ("SIGHUP", 2, 2), ("SIGKILL", 6, 4)],
)
def test_a_signalled_process_resumes_bit_for_bit(model, unbroken, tmp_path, name, at, last_saved):
    process = start(model, (at, name), checkpoint_dir=tmp_path, checkpoint_every=4, **RUN)
    finish(process)
    assert process.returncode == -getattr(signal, name)
    resumed = make_trainer(model, checkpoint_dir=tmp_path, resume=True, **RUN).run()
    assert resumed.report.history[0].step == last_saved + 1
    assert_same_run(tmp_path, unbroken)


@pytest.mark.cpu_only
def test_the_folder_is_resumable_at_every_moment_of_a_save(model, unbroken, tmp_path, monkeypatch):
    """A copy of the folder is what a kill would leave. One is taken at each sync and deletion."""
    out, copies, copying = tmp_path / "out", [], threading.Lock()

    def with_copy(function):
        def wrapped(*arguments, **keywords):
            if (out / "step-000007").exists() and copying.acquire(blocking=False):
                copies.append(shutil.copytree(out, tmp_path / f"copy-{len(copies)}"))
                copying.release()
            return function(*arguments, **keywords)

        return wrapped

    settings = {"checkpoint_every": 7, "keep_checkpoints": 1, **RUN}
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", with_copy(os.fsync))
        patch.setattr(os, "unlink", with_copy(os.unlink))
        make_trainer(model, checkpoint_dir=out, **settings).run()
    states = {tuple(sorted(str(p.relative_to(c)) for p in c.rglob("*"))): c for c in copies}
    assert len(states) > 4
    for copy in states.values():
        make_trainer(model, checkpoint_dir=copy, resume=True, **settings).run()
        assert_same_run(copy, unbroken)
        assert not list(copy.glob(".*"))


@pytest.mark.cpu_only
@pytest.mark.parametrize("steps", [4, 10])
def test_a_stop_at_the_end_of_an_epoch_or_the_run_resumes(model, unbroken, tmp_path, steps):
    make_trainer(model, checkpoint_dir=tmp_path, events=stop_after(steps), **RUN).run()
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"kind": "train", "st')
    make_trainer(model, checkpoint_dir=tmp_path, resume=True, **RUN).run()
    assert_same_run(tmp_path, unbroken)


@pytest.mark.cpu_only
def test_cancel_saves_and_the_same_trainer_can_go_on(model, unbroken, tmp_path):
    cancel = threading.Event()
    events = {"batchStart": lambda event: event.step == 1 and cancel.set()}
    trainer = make_trainer(model, checkpoint_dir=tmp_path, cancel=cancel, events=events, **RUN)
    with pytest.raises(Cancelled):
        trainer.run()
    assert list_checkpoints(tmp_path) == [tmp_path / "step-000002"]
    cancel.clear()
    trainer.resume()
    assert_same_run(tmp_path, unbroken)


@pytest.mark.cpu_only
@pytest.mark.parametrize("length", ["max_steps", "epochs"])
@pytest.mark.usefixtures("layout")
def test_a_finished_run_at_a_constant_rate_can_be_extended(model, tmp_path, length):
    make_trainer(model, checkpoint_dir=tmp_path, **{length: 1}).run()
    longer = make_trainer(model, checkpoint_dir=tmp_path, resume=True, **{length: 2}).run()
    assert np.array_equal(weights(longer), weights(make_trainer(model, **{length: 2}).run()))


@pytest.mark.cpu_only
@pytest.mark.usefixtures("layout")
def test_the_best_adapter_and_patience_survive_a_resume(model, tmp_path):
    settings = {"valid": [make_rows(3, seed=9)], "eval_every": 1, "keep_best": True, "patience": 3}
    settings |= {"max_steps": 60, "learning_rate": 0.1}
    whole = make_trainer(model, **settings).run()
    events = stop_after(whole.step - 1)
    make_trainer(model, checkpoint_dir=tmp_path, events=events, **settings).run()
    resumed = make_trainer(model, checkpoint_dir=tmp_path, resume=True, **settings).run()
    assert resumed.report.stopped_early and resumed.report.validations == whole.report.validations
    assert np.array_equal(weights(resumed), weights(whole))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"data_seed": 1}, "data was 0 and is now 1"),
        ({"batch_size": 3}, "batch_size was 2 and is now 3"),
        ({"learning_rate": 0.5}, "learning_rate was 0.01 and is now 0.5"),
        ({"seed": 6}, "seed was 5"),
        ({"max_steps": 12}, "schedule's length was 10 and is now 12"),
        ({"lora": LoRAConfig(rank=4, dropout=0.3)}, "rank was 2"),
        ({"lora": LoRAConfig(rank=2, target_keys=["k_proj"])}, "LoRA targets changed"),
        ({"resume": False}, "already holds a run"),
    ],
)
def test_a_different_run_is_refused_and_nothing_changes(model, stopped, change, reason):
    before, decoder = contents(stopped), load_internal(model)
    with pytest.raises((ValueError, FileExistsError), match=reason):
        make_trainer(decoder, checkpoint_dir=stopped, **RUN | {"resume": True} | change)
    assert decoder.adapter is None and contents(stopped) == before


def test_another_model_of_the_same_shape_is_refused(stopped, tmp_path):
    other = make_model(tmp_path, seed=1, tokenizer=False)
    with pytest.raises(ValueError, match="the model changed"):
        make_trainer(other, checkpoint_dir=stopped, resume=True, **RUN)


def test_one_changed_weight_or_config_entry_is_another_model(model, stopped, tmp_path):
    for name in ("model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"):
        decoder = load_internal(model)
        weight = decoder.parameters()[name].clone()
        weight[-1, -1] += 0.01
        decoder.assign({name: weight})
        with pytest.raises(ValueError, match="the model's weights changed"):
            make_trainer(decoder, resume_path=stopped, **RUN)
    file = shutil.copytree(model, tmp_path / "copy") / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"transformers_version": "99"}))
    assert make_trainer(file.parent, resume_path=stopped, **RUN).step == 3
    file.write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(ValueError, match=r"rms_norm_eps was .* is now 0\.5"):
        make_trainer(file.parent, resume_path=stopped, **RUN)


@pytest.mark.parametrize("content", [None, b"", b"half"])
def test_a_damaged_newest_checkpoint_names_the_last_whole_one(model, tmp_path, content):
    settings = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "max_steps": 3}
    make_trainer(model, **settings).run()
    for checkpoint in list_checkpoints(tmp_path)[1:]:
        file = checkpoint / "resume.state"
        file.unlink() if content is None else file.write_bytes(content)
    for how in (settings | {"resume": True}, {"resume_path": tmp_path}):
        with pytest.raises(ValueError, match="000001 is whole: move step-000002, step-000003 out"):
            make_trainer(model, **how)
    shutil.rmtree(tmp_path / "step-000001")
    with pytest.raises(ValueError, match="no whole checkpoint"):
        make_trainer(model, **settings, resume=True)


def test_a_run_that_came_between_the_check_and_the_lock_is_kept(model, tmp_path):
    late = make_trainer(model, checkpoint_dir=tmp_path, max_steps=1)
    make_trainer(model, checkpoint_dir=tmp_path, max_steps=1, seed=3).run()
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="another run has written"):
        late.run()
    assert contents(tmp_path) == before


@pytest.mark.cpu_only
def test_a_failing_bar_log_or_curve_does_not_end_the_run(model, unbroken, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    class FullAtFirst(io.FileIO):
        calls = 0

        def write(self, data):
            self.calls += 1
            return full() if self.calls in (2, 3) else super().write(data[:100])

    closed = io.StringIO()
    closed.write = closed.flush = full
    monkeypatch.setattr(sys, "stderr", closed)
    monkeypatch.setattr(journal, "open", lambda *args, **_: FullAtFirst(*args), raising=False)
    monkeypatch.setattr(outputs, "draw_curves", full)
    with pytest.warns(RuntimeWarning, match="training goes on") as caught:
        make_trainer(model, checkpoint_dir=tmp_path, progress=True, **RUN).run()
    assert len(caught) == 2
    assert_same_run(tmp_path, unbroken)


def test_a_handler_that_prints_to_a_closed_pipe_loses_no_step(model, tmp_path):
    def show(event):
        if event.step == 1:
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        make_trainer(model, checkpoint_dir=tmp_path, events={"batchEnd": show}).run()
    assert list_checkpoints(tmp_path) == [tmp_path / "step-000002"]


def test_folders_that_cannot_be_resumed_or_reused(model, stopped, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no run"):
        make_trainer(model, checkpoint_dir=tmp_path, resume=True)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        make_trainer(model, resume_path=tmp_path / "mistyped")
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        make_trainer(model, checkpoint_dir=model)
    with pytest.raises(NotADirectoryError):
        make_trainer(model, checkpoint_dir=model / "config.json")


def test_a_damaged_or_newer_checkpoint_is_refused(model, stopped, tmp_path):
    state = shutil.copytree(stopped, tmp_path / "run") / "step-000003" / "resume.state"
    whole = state.read_bytes()
    header = json.loads(whole[8 : 8 + int.from_bytes(whole[:8], "little")])
    assert header["__metadata__"]["version"] == "2"
    for content, reason in (
        (whole[:-9], "resume.state"),
        (whole[:-64] + bytes(64), "checksum"),
        (whole.replace(b'steps\\": 3', b'steps\\": 2'), "checksum"),
        (whole.replace(b'"version":"2"', b'"version":"3"'), "format version 3"),
    ):
        state.write_bytes(content)
        with pytest.raises(ValueError, match=reason):
            make_trainer(model, resume_path=state.parent, **RUN)


def test_a_checkpoint_of_weights_alone_starts_a_new_run_from_them(model, stopped, tmp_path):
    exact = make_trainer(model, resume_path=stopped, **RUN)
    exact.adapter.save(tmp_path)
    bare = make_trainer(model, resume_path=tmp_path)
    assert (exact.step, bare.step) == (3, 0)
    assert np.array_equal(weights(bare), weights(exact))
    with pytest.raises(ValueError, match="shapes"):
        make_trainer(model, resume_path=tmp_path, lora=LoRAConfig(rank=4))


def test_two_runs_cannot_write_to_one_folder(model, tmp_path):
    def intrude(event):
        with pytest.raises(FileExistsError, match="another run is writing"):
            make_trainer(model, checkpoint_dir=tmp_path).run()

    make_trainer(model, checkpoint_dir=tmp_path, max_steps=2, events={"batchEnd": intrude}).run()
    assert len(logged(tmp_path)) == 2


def test_the_weight_file_of_a_checkpoint_resumes_it_exactly(model, stopped):
    file = stopped / "step-000003" / "adapter.safetensors"
    assert make_trainer(model, resume_path=file, **RUN).step == 3


def test_a_new_run_replaces_our_own_unfinished_log_but_no_other(model, tmp_path):
    log = tmp_path / "metrics.jsonl"
    log.write_text('{"accuracy": 0.9}\n')
    with pytest.raises(FileExistsError, match="pymlxc did not write"):
        make_trainer(model, checkpoint_dir=tmp_path)
    log.write_text('{"kind": "train", "step": 1}\n{"kind": "tr')
    make_trainer(model, checkpoint_dir=tmp_path, max_steps=2).run()
    assert [entry["step"] for entry in logged(tmp_path)] == [1, 2]


def test_what_a_kill_left_beside_the_folder_is_removed(model, tmp_path):
    for name in (".run.0123abcd.partial", ".run2.0123abcd.partial"):
        (tmp_path / name / "step-000001").mkdir(parents=True)
    make_trainer(model, checkpoint_dir=tmp_path / "run", max_steps=1).run()
    assert sorted(os.listdir(tmp_path)) == [".run2.0123abcd.partial", "run"]
