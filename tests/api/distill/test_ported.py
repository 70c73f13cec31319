"""Runners that bring their own logits, as code ported from Go does."""

import hashlib
import math
from pathlib import Path

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.api.distill import (
    DistillConfig,
    DistillEvalResult,
    DistillRunner,
    distill_batch_cache_key,
    distillation_batch_loss,
    new_memory_distill_logit_cache,
    run_distillation,
)
from pymlxc.common.records import to_json

ROWS = [[1, 2], [3, 4, 5, 6], [7, 8, 9]]


@pytest.mark.parametrize("wrap", [list, np.array, mlx.array])
def test_the_batch_loss_has_no_temperature_factor(wrap):
    # At T = 2 the teacher says (0.2, 0.8) and the student (0.5, 0.5). The second position is off.
    teacher, student = [[[0.0, 2 * math.log(4)], [9.0, 0.0]]], [[[1.0, 1.0], [0.0, 9.0]]]
    entropy = -0.2 * math.log(0.2) - 0.8 * math.log(0.8)
    for kind, value in [("kl", math.log(2) - entropy), ("soft_cross_entropy", math.log(2))]:
        config = DistillConfig(temperature=2, loss=kind)
        loss = distillation_batch_loss(wrap(teacher), wrap(student), [[0.25, 0]], config)
        assert (loss.value, loss.teacher_entropy) == pytest.approx((value, entropy), abs=1e-6)
        assert (loss.tokens, loss.temperature, loss.kind) == (1, 2, kind)


def test_equal_logits_have_no_divergence_and_rows_may_be_ragged():
    logits = [[[1e4, 0.0, -3.0]], [[0.5, 0.1, 2.0], [0.0, 0.0, 0.0]], []]
    loss = distillation_batch_loss(logits, logits, [])
    assert (loss.kl, loss.tokens) == (0, 3)


@pytest.mark.parametrize(
    ("student", "mask", "settings", "message"),
    [
        ([[[0.0, 1.0, 2.0]]], None, {}, r"shape \[1, 2\] for the teacher and \[1, 3\]"),
        ([], None, {}, "1 rows and the student's 0"),
        ([[[0.0, math.inf]]], None, {}, "student's logits are not finite"),
        ([[[0.0, 1.0]]], [[0]], {}, "selects no position"),
        ([[[0.0, 1.0]]], None, {"temperature": -1}, "temperature"),
        ([[[0.0, 1.0]]], None, {"loss": "mse"}, "unknown loss 'mse'"),
    ],
)
def test_bad_logits_and_settings_are_refused(student, mask, settings, message):
    with pytest.raises(ValueError, match=message):
        distillation_batch_loss([[[0.0, 1.0]]], student, mask, DistillConfig(**settings))


@pytest.mark.parametrize(
    ("logits", "message"), [([], "are empty"), ([[]], "are empty"), ([[[]]], "empty vocabulary")]
)
def test_empty_logits_are_called_empty(logits, message):
    with pytest.raises(ValueError, match=message):
        distillation_batch_loss(logits, logits)


def test_the_cache_key_is_the_hash_of_gos_json():
    batch = mlx.SFTBatch(mlx.Batch([[1, 2]], [2], [[0.0, 1.0]]), [[2, 3]])
    text = b'{"tokens":[[1,2]],"targets":[[2,3]],"mask":[[0,1]]}'
    assert distill_batch_cache_key(batch) == hashlib.sha256(text).hexdigest()


def test_the_memory_cache_copies_and_keeps_to_its_bound():
    cache = new_memory_distill_logit_cache(max_bytes=40)
    listed, array = [[[0.1, 0.2]]], np.ones((1, 2, 3), np.float32)
    for key, logits in [("list", listed), ("array", array), ("too much", listed)]:
        cache.put_teacher_logits(key, logits)
    listed[0][0][0] = array[0, 0, 0] = cache.get_teacher_logits("array")[0][0, 0, 1] = 9
    assert cache.get_teacher_logits("list") == ([[[0.1, 0.2]]], True)
    assert (cache.get_teacher_logits("array")[0] == 1).all()
    assert (cache.get_teacher_logits("too much")[1], cache.num_bytes) == (False, 40)


def runner(calls, **callbacks):
    def teacher(batch):
        calls.append(("teacher", batch.step))
        return [[[0.0, float(token)] for token in row] for row in batch.sft.targets]

    return DistillRunner(
        build_batches=lambda dataset, config: mlx.build_dataset_batches(None, dataset, config),
        teacher_logits=teacher,
        student_logits=lambda batch, taught: [np.zeros_like(row) for row in taught],
        apply_loss=lambda batch, loss: calls.append(("apply", batch.step, batch.epoch)),
        **callbacks,
    )


def test_callbacks_run_in_gos_order_and_the_second_epoch_skips_the_teacher(tmp_path):
    calls = []
    ported = runner(
        calls,
        teacher_cache=new_memory_distill_logit_cache(),
        save_checkpoint=lambda context: calls.append(("save", Path(context.path).name)),
        evaluate=lambda context: calls.append(("evaluate", context.step)) or DistillEvalResult(),
    )
    sink = mlx.ProbeSinkFunc(lambda event: calls.append(("probe", event.step)))
    cadence = {"checkpoint_dir": tmp_path, "checkpoint_every": 3, "eval_every": 3}
    result = run_distillation(ported, ROWS, epochs=2, max_samples=2, probe_sink=sink, **cadence)
    assert calls == [
        *[("teacher", 1), ("apply", 1, 1), ("probe", 1)],
        *[("teacher", 2), ("apply", 2, 1), ("probe", 2)],
        *[("apply", 3, 2), ("save", "step-000003"), ("evaluate", 3), ("probe", 3)],
        *[("apply", 4, 2), ("probe", 4)],
    ]
    metrics, (short, long, *_) = result.metrics, result.losses
    assert (metrics.teacher_cache_hits, metrics.teacher_cache_misses, metrics.tokens) == (2, 2, 8)
    assert metrics.loss == pytest.approx((short.value + 3 * long.value) / 4)
    assert (result.evaluations[0].step, result.evaluations[0].epoch) == (3, 2)
    saved = mlx.load_distill_checkpoint_metadata(result.checkpoints[0])
    assert saved == result.checkpoint_metadata[0] and saved.loss == short.value
    assert to_json(result)["config"]["loss"] == "kl"


def test_a_resume_goes_on_after_the_checkpoint(tmp_path):
    whole = run_distillation(runner([]), ROWS, epochs=2)
    settings = {"epochs": 2, "checkpoint_dir": tmp_path, "checkpoint_every": 4}
    first = run_distillation(runner([]), ROWS, **settings)
    calls = []
    resumed = run_distillation(runner(calls), ROWS, resume_path=first.checkpoints[0], **settings)
    assert [call for call in calls if call[0] == "apply"] == [("apply", 5, 2), ("apply", 6, 2)]
    assert (resumed.resumed_from.step, resumed.metrics.loss) == (4, whole.metrics.loss)
    with pytest.raises(ValueError, match=r"it was run at temperature 1\.0"):
        run_distillation(runner([]), ROWS, resume=True, temperature=2, **settings)


def test_a_runner_without_logits_says_how_to_train():
    with pytest.raises(ValueError, match="new_model_distill_runner"):
        run_distillation(DistillRunner(), ROWS)
