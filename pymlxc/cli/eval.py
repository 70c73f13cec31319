"""`pymlxc eval`: loss and perplexity on held-out data."""

import argparse
from pathlib import Path

from pymlxc.cli import datasets, flags
from pymlxc.cli.command import Report
from pymlxc.common.checks import POSITIVE_COUNT
from pymlxc.common.records import read_json
from pymlxc.common.writable import check_writable
from pymlxc.train.data.settings import DatasetBatchConfig

SUMMARY = "Measure a model's loss and perplexity on a dataset's replies"
EXAMPLE = (
    "pymlxc eval --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter adapter --data valid.jsonl"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    datasets.add_data_flags(parser, training=False)
    group = parser.add_argument_group("evaluation")
    group.add_argument(
        "--max-samples",
        type=flags.of_kind(POSITIVE_COUNT),
        metavar="N",
        help="use only the first N rows",
    )
    group.add_argument(
        "--report", type=flags.path, metavar="FILE", help="also write go-mlx's full JSON report"
    )


def run(args: argparse.Namespace) -> Report:
    from pymlxc.api.eval import EvalConfig, run_model_eval

    batch = DatasetBatchConfig(**flags.values(args, DatasetBatchConfig))
    config = EvalConfig(batch, max_samples=args.max_samples or 0)
    dataset = datasets.load_split(args, args.data, "valid")
    if args.report:
        _check_report(Path(args.report))
    report = run_model_eval(flags.load_model_from(args), dataset, config, progress=args.progress)
    if args.report:
        report.save(args.report)
    metrics = report.metrics
    values = {"loss": metrics.loss, "perplexity": metrics.perplexity, "tokens": metrics.tokens}
    counts = datasets.data_values(report.data) if report.data else {}
    return Report({**values, "samples": metrics.samples, **counts, "seconds": report.duration})


def _check_report(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"--report needs the name of a file, and {path} is a folder")
    if path.exists() and not _is_replaceable(path):
        raise FileExistsError(f"--report would overwrite {path}, which is not an earlier report")
    check_writable(path.parent)


def _is_replaceable(path: Path) -> bool:
    """An earlier report or an empty file, but not the data, a model's file or /dev/stdout."""
    if path.is_symlink() or not path.is_file():
        return False
    try:
        return not path.stat().st_size or {"model_info", "metrics"} <= read_json(path).keys()
    except ValueError:
        return False
