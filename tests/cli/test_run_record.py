"""A run's record, and a resume that needs nothing else."""

import shutil
import threading
from pathlib import Path

import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from support import tiny
from support.chats import echo_chats, write_jsonl
from support.runs import logged

RUN = "--model model --out out --steps 4 --save-every 2 --lr 1e-2 --batch-size 2 --seed 3 --quiet"
ROWS = "--data table.csv --columns prompt=q,response=a --encoding cp1252 --as-chat --valid 0.25"
LINES = {
    "train": f"train {ROWS} --preset recommended --dropout 0.1 --no-shuffle --train-on all",
    "full": "train --data data --method full --layers 1 --keep-best --eval-every 2",
    "dpo": "dpo --data pairs.jsonl --valid pairs.jsonl --adapter start --loss ipo --beta 0.3",
    "kto": "kto --data pairs.jsonl --rank 2 --max-seq-len 40 --desirable-weight 2",
    "distill": "distill --data data --teacher model --teacher-adapter start --teacher-cache-mb 3",
    "grpo": "grpo --data data --reward own.py:length --reward-weight 2 --max-tokens 3 --as-chat",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    mlx.new_lora(mlx.load_model(tiny.make_model("model")), mlx.LoRAConfig(4)).save("start")
    write_jsonl(Path("data/train.jsonl"), echo_chats(6))
    write_jsonl(Path("data/valid.jsonl"), echo_chats(2, start=50))
    pairs = [
        {"prompt": [{"role": "user", "content": f"{n}?"}], "chosen": "Yes", "rejected": "No"}
        for n in range(4)
    ]
    write_jsonl(Path("pairs.jsonl"), pairs)
    Path("table.csv").write_text("q,a\n" + "".join(f"é {n},{n}\n" for n in range(8)), "cp1252")
    Path("own.py").write_text("def length(context):\n    return len(context.rollout.text)\n")


@pytest.fixture
def refusal(capsys):
    def refusal(line):
        assert main(line.split()) == 2
        return capsys.readouterr().err.splitlines()[-1]

    return refusal


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LINES)
def test_a_run_that_was_moved_resumes_exactly_from_anywhere(name, tmp_path, monkeypatch):
    assert main(f"{LINES[name]} {RUN}".split()) == 0
    record = mlx.read_run_record("out")
    whole = {file.name: tiny.load_weights(file) for file in Path("out").glob("*.safetensors")}
    losses = [entry["loss"] for entry in logged(Path("out"))]
    shutil.rmtree("out/step-000004")
    monkeypatch.chdir(tmp_path)
    Path("project").rename("moved")
    assert main([record.command, "--resume", "--out", "moved/out", "--quiet"]) == 0
    assert [entry["loss"] for entry in logged(Path("moved/out"))] == losses
    ((file, weights),) = whole.items()
    again = tiny.load_weights(Path("moved/out/step-000004", file))
    assert name == "full" or all((again[key] == weights[key]).all() for key in weights)
    now = str(mlx.read_run_record("moved/out").settings)
    assert now.replace("/moved/", "/project/") == str(record.settings)


def test_what_the_record_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    main(f"train --data data {RUN} --warmup 50%".split())
    record, project = mlx.read_run_record("out"), tmp_path / "project"
    expected = {"model": f"{project}/model", "data": [f"{project}/data"], "warmup_steps": 2}
    assert expected.items() <= record.settings.items() and "valid" not in record.settings
    assert (record.version, record.versions["pymlxc"]) == (1, mlx.__version__)
    assert "hf_secret" not in Path("out/pymlxc_run.json").read_text()
    assert main(["train", "-c", "out/pymlxc_run.json", "--out", "again"]) == 0
    assert logged(Path("again"))[-1]["loss"] == logged(Path("out"))[-1]["loss"]


def test_a_run_is_tied_to_the_cpu_only_if_it_could_have_had_a_gpu(monkeypatch):
    for out, has_gpu in (("without", False), ("beside", True)):
        model = mlx.load_model("model", device="cpu")
        with monkeypatch.context() as patch:
            patch.setattr(mlx.core, "gpu_available", lambda has_gpu=has_gpu: has_gpu)
            model.train_sft("data", checkpoint_dir=out, max_steps=1)
        assert mlx.read_run_record(out).settings.get("device") == ("cpu" if has_gpu else None)


def test_flags_win_where_a_resume_allows_it(refusal):
    main(f"train --data data {RUN}".split())
    before = Path("out/pymlxc_run.json").read_text()
    assert "learning_rate was 0.01 and is now 0.5" in refusal("train --resume --out out --lr 0.5")
    assert "a run of train, not of dpo" in refusal("dpo --resume --out out")
    assert Path("out/pymlxc_run.json").read_text() == before
    assert mlx.resume_run("out", epochs=2).steps == 6
    assert mlx.read_run_record("out").settings["epochs"] == 2


def test_a_library_run_keeps_the_librarys_defaults(refusal):
    def train(data, out, **settings):
        model = mlx.load_model("model")
        return model.train_sft(data, checkpoint_dir=out, max_steps=3, **settings).losses

    whole, cancel = train("data/train.jsonl", "whole"), threading.Event()
    stop = {"events": {"batchEnd": lambda _: cancel.set()}, "cancel": cancel}
    with pytest.raises(mlx.Cancelled):
        train(mlx.load_dataset("data/train.jsonl"), "stopped", **stop)
    assert mlx.resume_run("stopped").losses == whole[1:]
    train(echo_chats(6), "memory")
    assert refusal("train --resume --out memory").endswith("cannot name them; add --data")
    assert mlx.resume_run("memory", data="data/train.jsonl", steps=4).steps == 4
    train("data", "own", loss=lambda logits, targets: mlx.token_cross_entropy(logits, targets))
    assert "has a loss function of its own" in refusal("train --resume --out own")


def test_a_folder_without_a_usable_record_is_explained(refusal):
    main(f"train --data data {RUN}".split())
    assert "required: --out" in refusal("train --resume")
    assert "nowhere holds no run" in refusal("train --resume --out nowhere")
    assert "is one checkpoint" in refusal("train --resume --out out/step-000002")
    tiny.edit_json(Path("out/pymlxc_run.json"), version=2)
    assert "a newer pymlxc wrote it" in refusal("train --resume --out out")
    tiny.edit_json(Path("out/pymlxc_run.json"), version=1, settings={"rank": [1]})
    assert "move it away and give the flags" in refusal("train --resume --out out")
    Path("out/pymlxc_run.json").write_text("")
    assert "move it away and give the flags" in refusal(f"train --data data {RUN} --resume")
    Path("out/pymlxc_run.json").unlink()
    assert "has no pymlxc_run.json" in refusal("train --resume --out out")
    assert main(f"train --data data {RUN} --resume --steps 5".split()) == 0
