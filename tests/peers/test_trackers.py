"""What TensorBoard's and W&B's own readers find after a run."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from tensorboard.util.tensor_util import make_ndarray

from pymlxc.cli.main import main
from support.fixtures import workspace  # noqa: F401
from support.runs import finish, logged, make_trainer, ring, start

TRAIN = (
    "train --model model --data train.jsonl --valid valid.jsonl --out out --rank 4 --lr 1e-2 "
    "--save-every 2 --eval-every 2 --quiet"
)
KINDS = ("train", "validation")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch, workspace):  # noqa: F811
    """Every address that W&B knows is a socket of ours, which nothing may connect to."""
    for name in list(os.environ):
        if name.startswith("WANDB_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}"
        for name in ("WANDB_BASE_URL", "WANDB__STATS_COREWEAVE_METADATA_BASE_URL"):
            monkeypatch.setenv(name, url)
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, url)
        for name in ("STATS", "META", "MACHINE_INFO"):
            monkeypatch.setenv(f"WANDB__DISABLE_{name}", "true")
        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("HOME", str(tmp_path))
        yield
        assert select.select([trap], [], [], 0)[0] == []


def tensorboard(folder):
    reader = EventAccumulator(str(Path(folder, "tensorboard")), {"tensors": 0}).Reload()

    def curve(tag):
        return [(it.step, make_ndarray(it.tensor_proto).item()) for it in reader.Tensors(tag)]

    (settings,) = reader.PluginTagToContent("hparams").values()
    return curve, parse_session_start_info_plugin_data(settings).hparams


def wandb_runs(folder):
    """The records in each of the folder's run files by their type, oldest file first."""
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        line = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
        printed = subprocess.run(line, capture_output=True, check=True, text=True).stdout
        records = defaultdict(list)
        for record in map(json.loads, printed.splitlines()):
            records[record["type"]].append(record[record["type"]])
        yield records


def wandb_curve(runs, tag):
    rows = [record["item"] for run in runs for record in run["history"]]
    return [(row["train/step"], row[tag]) for row in rows if tag in row]


def assert_curves(curve, folder):
    """`curve(tag)` has the losses of the folder's log."""
    train, valid = ([(it["step"], it["loss"]) for it in logged(folder, kind)] for kind in KINDS)
    valid.insert(0, (0, logged(folder)[0]["baseline_loss"]))
    for kind, expected in zip(KINDS, (train, valid), strict=True):
        np.testing.assert_allclose(curve(f"{kind}/loss"), expected, rtol=1e-6)


def test_a_resume_continues_the_curves_of_both(capfd):
    both = f"{TRAIN} --report-to tensorboard,wandb --json"
    assert main(f"{both} --steps 2 --project-name sql --run-name first".split()) == 0
    assert main(f"{both} --steps 5 --resume".split()) == 0
    out, err = capfd.readouterr()
    assert [json.loads(line)["steps"] for line in out.splitlines()] == [2, 5] and err == ""

    curve, settings = tensorboard("out")
    assert_curves(curve, "out")
    assert settings["rank"].number_value == 4
    assert settings["targets"].string_value == "q_proj,v_proj"

    runs = list(wandb_runs("out"))
    assert_curves(lambda tag: wandb_curve(runs, tag), "out")
    first, second = (run["run"][0] for run in runs)
    assert (first["project"], first["display_name"]) == ("sql", "first")
    assert (second["project"], second["run_id"], second["resume"]) == ("sql", first["run_id"], True)
    config = first["config"]["update"]
    assert (config["learning_rate"], config["batch_size"], config["rank"]) == (0.01, 4, 4)
    assert [run["exit"][0]["exit_code"] for run in runs] == [0, 0]


def test_tensorboard_catches_up_and_forgets_steps_that_are_trained_again():
    assert main(f"{TRAIN} --steps 2".split()) == 0
    resume = f"{TRAIN} --resume --report-to tensorboard"
    assert main(f"{resume} --steps 4".split()) == 0
    shutil.rmtree("out/step-000004")  # as if it had been killed before saving
    assert main(f"{resume} --steps 3".split()) == 0
    assert len(logged("out")) == 3
    assert_curves(tensorboard("out")[0], "out")


def test_a_run_that_the_program_opened_is_used_and_left_open():
    import wandb

    try:
        with wandb.init(project="own", config={"seed": "mine"}) as run:
            report = make_trainer("model", report_to="wandb").run().report
            assert wandb.run is run and run.config["seed"] == "mine" and run.config["rank"] == 2
            run.log({"score": 1, "train/step": 9})
    finally:
        wandb.teardown()
    (records,) = wandb_runs(".")
    assert wandb_curve([records], "train/loss") == [(it.step, it.loss) for it in report.history]
    assert wandb_curve([records], "score") == [(9, 1)]


def test_without_a_login_the_run_is_recorded_offline(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    with pytest.warns(RuntimeWarning, match="wandb login.*offline.*wandb sync") as caught:
        make_trainer("model", report_to="wandb", checkpoint_dir="out").run()
    assert len(caught) == 1
    assert [step for step, _ in wandb_curve(wandb_runs("out"), "train/loss")] == [1, 2, 3, 4]


def test_only_rank_0_reports():
    settings = {"report_to": "tensorboard", "progress": True}
    ranks = [
        start("model", environment=variables, checkpoint_dir=f"rank-{rank}", **settings)
        for rank, variables in enumerate(ring("."))
    ]
    (_, first), (_, second) = finish(*ranks)
    assert "train: step 4/4" in first and second == ""
    assert len(tensorboard("rank-0")[0]("train/loss")) == 4 and not Path("rank-1").exists()
