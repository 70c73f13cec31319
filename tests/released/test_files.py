"""What a release wrote still opens and resumes, and its programs give the same results."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import pymlxc as mlx
from pymlxc.common.records import from_json, to_json
from released import programs
from released.results import RELEASES, cases, differences

pytestmark = pytest.mark.usefixtures("inside")
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)

# Other vector widths and BLAS kernels move the results by about 4e-6.
TOLERANCE = 2e-5
# 0.1.0 rounded bfloat16 weights after each update, where float32 masters are now kept. So these
# results differ by a weight's last place, which is 1/128 of its value at most.
BFLOAT16_TOLERANCE = 1e-2


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def assert_holds(new, old):
    """`new` has all that the JSON value `old` has, and perhaps more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("release", "program", "resume"),
    cases(),
    ids=[f"{case[0].name}-{case[1]}{'-resumed' * case[2]}" for case in cases()],
)
def test_programs_give_the_releases_results(release, program, resume):
    exported_by = read("published/job.json")["mlx_version"]
    if program == "published-job" and exported_by != mlx.provider_info()["mlx"]:
        with pytest.raises(ValueError, match=exported_by):
            programs.published_job()
        return
    tolerance = BFLOAT16_TOLERANCE if "bfloat16" in program else TOLERANCE
    found = differences(release, program, resume)
    assert all(value <= tolerance for value in found.values()), found


@pytest.mark.cpu_only  # The stored runs have a CPU's order of rows.
@each_release
def test_a_resume_goes_on_with_the_log(release):
    log = Path("runs/sft/metrics.jsonl")
    before = log.read_text().splitlines()
    programs.sft(checkpoint_dir="runs/sft", resume=True)
    after = log.read_text().splitlines()
    assert after[: programs.STOP] == before
    assert [json.loads(line)["step"] for line in after] == list(range(1, programs.STEPS + 1))


@pytest.mark.cpu_only
@each_release
@pytest.mark.parametrize("program", ["sft", "sft-float32", "distill"])
def test_a_run_resumes_on_its_own_file_with_a_note_and_on_no_other(release, program):
    resume = partial(programs.PROGRAMS[program], checkpoint_dir=f"runs/{program}", resume=True)
    file = Path("train.jsonl")
    rows = file.read_text()
    file.write_text(rows.replace("our barn", "our farm"))
    with pytest.raises(ValueError, match="the training data changed"):
        resume()
    file.write_text(rows)
    with pytest.warns(mlx.DataWarning, match="4 of its rows are now read differently.*line 1"):
        assert len(resume()["losses"]) == programs.STEPS - programs.STOP


@each_release
def test_the_adapter_is_written_back_unchanged(release):
    mlx.training_model(mlx.load_model("model", adapter_path="adapter")).adapter.save("again")
    assert_holds(read("again/adapter_config.json"), read("adapter/adapter_config.json"))
    new, old = (load_file(f"{folder}/adapter.safetensors") for folder in ("again", "adapter"))
    np.testing.assert_equal(new, old)


@each_release
def test_the_kv_snapshot_is_written_back_unchanged(release):
    mlx.load_kv_snapshot("float32.kv").save("again.kv")
    assert Path("again.kv").read_bytes() == Path("float32.kv").read_bytes()


@each_release
@pytest.mark.parametrize("method", ["sft", "distill", "grpo"])
def test_checkpoint_metadata_is_written_back_whole(release, method):
    load, save = (getattr(mlx, f"{verb}_{method}_checkpoint_metadata") for verb in ("load", "save"))
    files = list(Path().rglob(f"{method}_checkpoint.json"))
    assert len(files) >= 2
    for file in files:
        save("again.json", load(file.parent))
        assert_holds(read("again.json"), read(file))


@each_release
@pytest.mark.parametrize(
    ("file", "record"),
    [
        ("evaluation.json", "EvalReport"),
        ("adapter_provenance.json", "LoRAFuseProvenance"),
        ("model_merge_provenance.json", "ModelMergeProvenance"),
    ],
)
def test_records_are_read_whole(release, file, record):
    stored = read(f"records/{file}")
    assert_holds(to_json(from_json(getattr(mlx, record), stored)), stored)


@each_release
def test_quantising_records_what_it_did(release):
    mlx.quantize_model_pack(model_path="model", output_path="quantized", group_size=32)
    text = Path("quantized/quantize_provenance.json").read_text(encoding="utf-8")
    written = json.loads(text.replace(f"{Path.cwd()}/", ""))
    assert_holds(written, read("records/quantize_provenance.json"))


@each_release
def test_the_guides_own_objective_trains_through_internal_modules(release):
    # The imports and the program are those of "Adding a loss" in 0.1.0's docs/architecture.md.
    from pymlxc.train.data.feed import make_feed, micro_batch
    from pymlxc.train.loop.objective import Objective
    from pymlxc.train.loop.trainer import LoRATrainer

    decoder = mlx.training_model(mlx.load_model("model"))

    class WithZLoss(Objective):
        metrics = ("z_loss",)

        def prepare(self, items, training):
            return micro_batch(decoder, items, pack_length=0)

        def loss(self, batch, extras):
            logits = decoder.logits(decoder.hidden_states(batch))
            entropy = mlx.sum(batch.weights * mlx.token_cross_entropy(logits, batch.targets))
            z = mlx.sum(batch.weights * mlx.square(mlx.logsumexp(logits, -1)))
            return [entropy + 1e-4 * z, z]

    config = mlx.SFTConfig(batch_size=4, max_steps=2)
    feed = make_feed(decoder, "train.jsonl", None, config.batching(), config)
    trainer = LoRATrainer(decoder, WithZLoss(), feed.data, config)
    trainer.run()

    means = trainer.report.means
    plain = mlx.load_model("model").train_sft("train.jsonl", config).run.means["loss"]
    assert trainer.report.steps == 2
    assert means["loss"] - plain == pytest.approx(1e-4 * means["z_loss"], rel=1e-2)
