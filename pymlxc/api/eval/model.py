"""All that is measured of a loaded model: its loss, its answers, and the same for its base."""

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pymlxc import core as mx
from pymlxc.api.as_trained import open_as_trained
from pymlxc.api.eval.answers import (
    answer,
    check_questions,
    named_metrics,
    needs_replies,
    unanswered,
    warn_of_cuts,
)
from pymlxc.api.eval.predictions import EvalPrediction, check_output, saved
from pymlxc.api.eval.questions import Question, has_replies, read_questions
from pymlxc.api.eval.report import EvalAnswers, EvalConfig, EvalReport
from pymlxc.api.eval.run import new_model_eval_runner, run_dataset_eval
from pymlxc.api.models import training_model
from pymlxc.api.models.adapter import AdaptableDecoder, load_adapter
from pymlxc.common.checks import check_count
from pymlxc.common.options import configured
from pymlxc.common.progress import progress_bar
from pymlxc.common.records import StrPath
from pymlxc.train.data.dataset import Data
from pymlxc.train.data.record import DataError
from pymlxc.train.loop.memory import bounded_cache
from pymlxc.train.methods.grpo.rewards import AnswerReward
from pymlxc.tuning.lora import off_its_model


class _Side(NamedTuple):
    """The model or its base. Each has its own prompts, as an adapter may bring a chat format."""

    report: EvalReport
    questions: list[Question]
    predictions: list[EvalPrediction]


def run_model_eval(
    model: Any,
    dataset: Data,
    cfg: EvalConfig | None = None,
    *,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **settings: Any,
) -> EvalReport:
    """Measure a model's loss on a dataset's replies, and with `metrics`, score its own answers.

    Args:
        model: A model from `load_model`, with whatever adapter it has.
        dataset: A file, a folder with a valid split, a data set's name on the Hub, or rows.
            With `metrics` or `compare_base`, they are read with the `as_chat` and `columns` that
            the adapter's run recorded, unless they come from `load_dataset`.
        cfg: An `EvalConfig`. Without one, only the loss is measured.
        cancel: Setting this event ends the evaluation with `Cancelled`.
        progress: Whether to show progress on stderr.
        **settings: Any field of the config, such as `metrics`, `max_tokens`, `predictions_path`
            and `compare_base`.

    Example:
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> report = mlx.run_model_eval(model, "valid.jsonl", metrics=["exact_match"], max_tokens=8)
        >>> loss, share_right = report.metrics.loss, report.answers.scores["exact_match"]
    """
    cfg, decoder = configured(EvalConfig, cfg, settings), training_model(model)
    if cfg.predictions_path and not cfg.metrics:
        raise ValueError("predictions_path needs metrics, such as ['exact_match']")
    check_count("max_samples", cfg.max_samples)
    with bounded_cache(0, decoder.device == mx.DEVICE_GPU):
        if cfg.metrics or cfg.compare_base:
            return _in_full(decoder, dataset, cfg, cancel, progress)
        # Release 0.1.0 measured this, and knew nothing of a run's record.
        rows = open_as_trained(
            dataset, _trained(decoder, cfg), limit=cfg.max_samples, only_warn=True
        )
        runner = new_model_eval_runner(decoder)
        return run_dataset_eval(runner, rows, cfg, cancel=cancel, progress=progress)


def _trained(decoder: AdaptableDecoder, cfg: EvalConfig) -> StrPath:
    """The folder that may have the record of the run which made the model what it is."""
    return cfg.adapter_path or (decoder.adapter.info().path if decoder.adapter else decoder.name)


def _in_full(
    decoder: AdaptableDecoder,
    dataset: Data,
    cfg: EvalConfig,
    cancel: threading.Event | None,
    progress: bool,
) -> EvalReport:
    began = time.perf_counter()
    check_count("max_tokens", cfg.max_tokens, 1)
    check_count("generation_batch_size", cfg.generation_batch_size, 1)
    metrics = named_metrics(cfg.metrics)
    if cfg.compare_base and decoder.adapter is None and not cfg.adapter_path:
        raise ValueError("compare_base switches the adapter off, and the model has none")
    needs = needs_replies(metrics)
    trained = _trained(decoder, cfg)
    reading = open_as_trained(dataset, trained, limit=cfg.max_samples, needs_replies=needs)
    has_loss = needs or has_replies(reading)
    if not all(isinstance(each, AnswerReward) for each in metrics.values()):
        reading.told = True  # as in GRPO, the other columns are there for the user's function
    if cfg.quality_probes and not has_loss:
        raise DataError(f"quality probes look at the loss, and {reading.name} has no replies")
    path = Path(cfg.predictions_path).expanduser() if cfg.predictions_path else None
    if path:
        check_output(path, reading)
    if cfg.adapter_path:
        load_adapter(decoder, cfg.adapter_path)
    loss_only = replace(cfg, adapter_path="", metrics=[], predictions_path="", compare_base=False)

    def start() -> _Side:
        questions = list(read_questions(decoder, reading, needs)) if metrics else []
        if metrics:
            check_questions(questions, cfg.max_tokens)
        if has_loss:
            runner = new_model_eval_runner(decoder)
            report = run_dataset_eval(runner, reading, loss_only, cancel=cancel, progress=progress)
        else:
            info = decoder.info()
            report = EvalReport(model_info=info, adapter=info.adapter, config=loss_only)
        return _Side(report, questions, unanswered(questions))

    def finish(side: _Side, name: str) -> EvalAnswers:
        count = sum(not each.skipped for each in side.questions)
        with progress_bar(count, name, "row", progress) as bar:
            return answer(decoder, side.questions, side.predictions, metrics, cfg, cancel, bar)

    own, base = start(), None
    if cfg.compare_base:
        # Before the slow part, as the base may be unable to read rows that the adapter can.
        with _as_base(decoder):
            base = start()
        _check_comparable(own.report, base.report)
    if metrics:
        bases = base.predictions if base else []
        with saved(path, own.predictions, bases) if path else nullcontext():
            own.report.answers = finish(own, "answers")
            if base:
                with _as_base(decoder):
                    base.report.answers = finish(base, "base's answers")
        warn_of_cuts(own.report.answers)
    seconds = time.perf_counter() - began
    return replace(own.report, config=cfg, duration=seconds, base=base.report if base else None)


@contextmanager
def _as_base(decoder: AdaptableDecoder) -> Iterator[None]:
    try:
        with off_its_model(decoder.adapter):
            yield
    except DataError as error:
        raise DataError(f"the base model cannot be compared: {error}") from error


def _check_comparable(tuned: EvalReport, base: EvalReport) -> None:
    if base.metrics.tokens != tuned.metrics.tokens:
        warnings.warn(
            f"the base's loss is a mean over {base.metrics.tokens:,} tokens and the adapter's over "
            f"{tuned.metrics.tokens:,}, as it brings its own tokens or chat format; so the two "
            "losses are not directly comparable",
            stacklevel=4,
        )
