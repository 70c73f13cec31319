"""`pymlxc eval`: the loss on held-out data, and the scores of the model's own answers."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pymlxc.cli import datasets, flags
from pymlxc.cli.command import Report, note
from pymlxc.cli.scores import describe
from pymlxc.common.checks import POSITIVE_COUNT
from pymlxc.train.data.settings import DatasetBatchConfig

if TYPE_CHECKING:
    from pymlxc.api.eval import EvalReport

SUMMARY = "Measure a model's loss on a dataset's replies, and score its own answers"
EXAMPLE = (
    "pymlxc eval --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter adapter "
    "--data valid.jsonl --metric exact_match --compare-base"
)
_FOR_METRICS = ("max_tokens", "generation_batch_size", "predictions")
_FIGURES = (
    *("loss", "perplexity", "tokens", "samples", "seconds", "scored", "unscored", "cut_short"),
    *("data_samples", "truncated", "left_out", "padding_share"),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    datasets.add_data_flags(parser, training=False, as_trained=True)
    count: dict[str, Any] = {"type": flags.of_kind(POSITIVE_COUNT), "metavar": "N"}
    file: dict[str, Any] = {"type": flags.path, "metavar": "FILE"}
    add = parser.add_argument_group("evaluation").add_argument
    add("--max-samples", **count, help="use only the first N rows")
    add("--compare-base", action="store_true", help="measure again with the adapter switched off")
    add("--report", **file, help="also write go-mlx's full JSON report")
    add = parser.add_argument_group("answers").add_argument
    add(
        "--metric",
        action="append",
        metavar="NAME",
        help="have the model answer each row, and score that with exact_match, contains, "
        "exact_answer, contains_answer or FILE.py:NAME; repeat it for several",
    )
    add("--max-tokens", **count, help="the longest answer (default: 256)")
    add("--generation-batch-size", **count, help="rows that are answered together (default: 16)")
    add("--predictions", **file, help="write each row's answer and scores as JSONL")


def run(args: argparse.Namespace) -> Report:
    from pymlxc.api.as_trained import other_targets
    from pymlxc.api.eval import EvalConfig, run_model_eval
    from pymlxc.api.eval.answers import named_metrics, needs_replies
    from pymlxc.api.eval.predictions import check_output

    given = {name: value for name in _FOR_METRICS if (value := getattr(args, name))}
    if given and not args.metric:
        raise ValueError(f"--{min(given).replace('_', '-')} needs --metric, such as exact_match")
    if args.compare_base and not args.adapter:
        raise ValueError("--compare-base switches the adapter off, so it needs --adapter DIR")
    predictions = given.pop("predictions", "")
    metrics = named_metrics(args.metric or [])
    for name in metrics:
        if name in _FIGURES or name.startswith("base_"):
            raise ValueError(f"the metric {name} has the name of another figure; rename it")
    config = EvalConfig(
        DatasetBatchConfig(**flags.values(args, DatasetBatchConfig)),
        max_samples=args.max_samples or 0,
        metrics=metrics,
        compare_base=args.compare_base,
        predictions_path=predictions,
        **given,
    )
    # A command line that release 0.1.0 took must keep its result.
    is_released = "model" in getattr(args, "given", ()) and not (
        metrics or args.compare_base or args.columns
    )
    dataset = datasets.load_as_trained(
        args, args.data, needs_replies=needs_replies(metrics), only_warn=is_released
    )
    if predictions:
        check_output(Path(predictions), dataset)
    if args.report:
        _check_report(args)
    report = run_model_eval(flags.load_model_from(args), dataset, config, progress=args.progress)
    if report.metrics.tokens and (text := other_targets(args.adapter or args.model, args.no_eos)):
        note(f"pymlxc: note: {text}")
    if args.report:
        report.save(args.report)
    own, base = _figures(report), _figures(report.base) if report.base else {}
    rest = {"samples": report.metrics.samples} if report.metrics.tokens else {}
    rest |= datasets.data_values(report.data) if report.data else {}
    values = own | {f"base_{name}": value for name, value in base.items()} | rest
    values["seconds"] = report.duration
    return Report(values, describe(values, report))


def _figures(report: EvalReport) -> dict[str, Any]:
    """Those that are measured for the base too."""
    loss, answers = report.metrics, report.answers
    figures = {"loss": loss.loss, "perplexity": loss.perplexity, "tokens": loss.tokens}
    figures = figures if loss.tokens else {}  # prompts alone have no loss
    if answers is None:
        return figures
    counts = {name: getattr(answers, name) for name in ("scored", "unscored", "cut_short")}
    return answers.scores | counts | figures


def _check_report(args: argparse.Namespace) -> None:
    from pymlxc.api.eval.report import check_report_path

    path = Path(args.report)
    if args.predictions and path.resolve() == Path(args.predictions).resolve():
        raise ValueError(f"--report and --predictions both name {path}")
    check_report_path(path)
