"""Loss and perplexity, against NumPy and through runners of the caller's own."""

import math
import threading

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.api.data import DatasetBatchConfig, SFTBatch, SFTSample
from pymlxc.api.eval import (
    EvalBatchMetrics,
    EvalConfig,
    EvalQualityCheck,
    EvalQualityProbe,
    EvalRunner,
    run_dataset_eval,
    run_model_eval,
)
from pymlxc.common.cancel import Cancelled
from pymlxc.common.records import to_json
from support import tiny
from support.chats import echo_chats


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return mlx.load_model(tiny.make_model(tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize(
    "batch",
    [
        DatasetBatchConfig(1),
        DatasetBatchConfig(4),
        DatasetBatchConfig(64),
        DatasetBatchConfig(3, group_by_length=True),
        DatasetBatchConfig(2, max_seq_len=64, sequence_packing=True),
    ],
)
def test_the_loss_is_the_mean_over_targets_however_rows_are_batched(model, batch):
    rng = np.random.default_rng(0)
    rows, losses = [], []
    for length in (3, 40, 7, 12, 33, 5, 9):
        ids, prompt = rng.integers(0, tiny.VOCAB_SIZE, length), length // 2
        rows.append({"input_ids": ids, "loss_mask": np.arange(length) >= prompt})
        tokens = mlx.from_numpy(ids[None].astype(np.int32))
        logits = mlx.training_model(model).forward(tokens).numpy()[0].astype(np.float64)
        log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        losses += [-log_probs[at - 1, ids[at]] for at in range(prompt, length)]
    metrics = run_model_eval(model, rows, batch=batch).metrics
    assert (metrics.samples, metrics.tokens) == (7, len(losses))
    assert metrics.loss == pytest.approx(np.mean(losses), abs=1e-5)
    assert metrics.perplexity == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)


def test_the_report_has_gos_keys_and_checks(model):
    def below_two(context):
        return EvalQualityCheck(pass_=context.metrics.loss < 2, score=len(context.samples))

    probes = [EvalQualityProbe("below_two", below_two), EvalQualityProbe("empty")]
    rows = [{"prompt": "a", "response": ""}, *echo_chats(9)]
    with pytest.warns(mlx.DataWarning):
        report = to_json(
            run_model_eval(model, rows, EvalConfig(max_samples=4, quality_probes=probes))
        )
    assert [(c["name"], c["pass"], c["score"]) for c in report["quality"]["checks"]] == [
        ("samples_present", True, 1),
        ("token_coverage", True, 1),
        ("loss_finite", True, 1),
        ("perplexity_finite", True, 1),
        ("response_coverage", False, 0.75),
        ("below_two", False, 4),
        ("empty", False, 0),
    ]
    batch = {"BatchSize": 1, "MaxSeqLen": 0, "SequencePacking": False, "NoEOS": False}
    assert report["config"] == {"batch": batch, "max_samples": 4}
    assert (report["version"], report["model_info"]["NumLayers"]) == (1, 2)
    assert isinstance(report["duration"], int) and report["data"]["left_out"] == 1


SAMPLES = [SFTSample(text="a")]


def runner(*measured, **callbacks):
    batches = [
        SFTBatch(mlx.Batch(tokens=[[1, 2, 3]], loss_mask=[[0, 1, 0]])),
        SFTBatch(mlx.Batch(tokens=[[1, 2, 3, 4]], length=[3])),
        SFTBatch(),
    ]
    answers = iter(measured)
    return EvalRunner(
        build_batches=lambda dataset, config: batches[: len(measured)],
        evaluate_batch=lambda batch: next(answers),
        **callbacks,
    )


def test_a_runner_that_reports_no_tokens_has_them_counted():
    measured = [EvalBatchMetrics(loss=loss) for loss in (4.0, 1.0, math.nan)]
    adapter = mlx.LoRAAdapterInfo(name="tuned", rank=4)
    report = run_dataset_eval(
        runner(*measured, load_adapter=lambda path: adapter), SAMPLES, EvalConfig(adapter_path="x")
    )
    assert (report.metrics.loss, report.metrics.tokens) == (1.75, 4)
    assert report.adapter == report.model_info.adapter == adapter


def test_a_huge_loss_has_infinite_perplexity_and_fails_its_check():
    report = run_dataset_eval(runner(EvalBatchMetrics(loss=1e4)), SAMPLES)
    assert report.metrics.perplexity == math.inf and not report.quality.checks[3].pass_


@pytest.mark.parametrize(
    ("broken", "samples", "error", "message"),
    [
        (EvalRunner(), SAMPLES, ValueError, "needs evaluate_batch"),
        (EvalRunner(evaluate_batch=print), SAMPLES, ValueError, "build_batches or tokenizer"),
        (runner(), [], ValueError, "no samples"),
        (runner(), SAMPLES, ValueError, "no batches"),
        (runner(EvalBatchMetrics(loss=math.nan)), SAMPLES, FloatingPointError, "batch 1 is nan"),
    ],
)
def test_what_cannot_be_evaluated_is_an_error(broken, samples, error, message):
    with pytest.raises(error, match=message):
        run_dataset_eval(broken, samples)


def test_it_can_be_cancelled(model):
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(Cancelled):
        run_model_eval(model, echo_chats(2), cancel=cancel)


def test_a_bare_function_as_a_probe_is_refused(model):
    with pytest.raises(TypeError, match="must be an EvalQualityProbe"):
        run_model_eval(model, echo_chats(1), quality_probes=[lambda context: None])
