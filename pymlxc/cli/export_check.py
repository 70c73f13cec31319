"""`--check`, with which `fuse` and `gguf` try their output on the user's rows."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from pymlxc.cli import datasets, flags
from pymlxc.cli.command import Report
from pymlxc.common.checks import COUNT, POSITIVE_COUNT
from pymlxc.common.settings import declared
from pymlxc.train.data.settings import DatasetBatchConfig

if TYPE_CHECKING:
    from pymlxc.api.export import ExportChecker

_USUAL = {name: setting.cli_default for _, name, setting in declared(DatasetBatchConfig)}
_NEED_CHECK = (
    "max_samples",
    "columns",
    "encoding",
    "as_chat",
    "no_as_chat",
    "max_seq_len",
    "device",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--check`, and the flags that say how to read its rows."""
    group = parser.add_argument_group("checking the output")
    group.add_argument(
        "--check",
        action="append",
        metavar="FILE",
        help="read the output back, and compare its loss on these rows with the base's and the "
        "adapter's; takes what eval's --data does",
    )
    group.add_argument(
        "--max-samples",
        type=flags.of_kind(POSITIVE_COUNT),
        metavar="N",
        help="use only the first N rows",
    )
    datasets.add_reading_flags(group)
    datasets.add_as_chat(group)
    datasets.add_no_as_chat(group)
    group.add_argument(
        "--max-seq-len",
        type=flags.of_kind(COUNT),
        metavar="N",
        help="keep this many of a row's first tokens; 0 allows the model's whole context "
        f"(default: {_USUAL['max_seq_len']})",
    )
    flags.add_device(group)


def checker_from(args: argparse.Namespace) -> ExportChecker | None:
    """Read the rows now, so that a mistake in them shows before anything is written."""
    if not args.check:
        for name in _NEED_CHECK:
            if (value := getattr(args, name)) is not None and value is not False:
                raise ValueError(f"--{name.replace('_', '-')} applies only with --check FILE")
        return None
    from pymlxc.api.export import ExportChecker

    length = _USUAL["max_seq_len"] if args.max_seq_len is None else args.max_seq_len
    return ExportChecker(
        datasets.load_as_trained(args, args.check),
        args.model,
        args.adapter or "",
        batch=DatasetBatchConfig(_USUAL["batch_size"], length),
        max_samples=args.max_samples or 0,
        device=args.device or "",
    )


def with_check(report: Report, checker: ExportChecker | None, path: str, progress: bool) -> Report:
    """The report with the figures of a check of the output at `path`, if one was asked for."""
    if checker is None:
        return report
    found = checker.check(path, progress=progress)
    values: dict[str, Any] = {name: value for name, value in vars(found).items() if name != "data"}
    values |= {"samples": found.data.samples, "tokens": found.data.target_tokens}
    shares = {name: f"{values[name]:.1%}" for name in ("gain_kept", "agreement") if values[name]}
    text = f"{report.render(False)}\n\n{Report(values | shares).render(False)}"
    return Report({**report.values, **values}, text)
