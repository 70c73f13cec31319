"""The flags that say which data to read and how to batch it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from pymlxc.cli import flags
from pymlxc.cli.command import note
from pymlxc.train.data.settings import DatasetBatchConfig, read_columns

if TYPE_CHECKING:
    from pymlxc.api.data import DataReport, DatasetConfig
    from pymlxc.train.data.reading import Reading


def add_source_flags(group: argparse._ArgumentGroup, training: bool, split: str = "valid") -> None:
    """Add `--data` and how to read it; for `training`, also `--valid`."""
    splits = "train and valid splits" if training else f"a {split} split"
    group.add_argument(
        "--data",
        required=True,
        action="append",
        metavar="FILE",
        help="a JSONL, JSON, CSV, TSV, Parquet, Arrow or text file, or a folder or Hugging Face "
        f"data set with {splits}; repeat it to join several",
    )
    if training:
        group.add_argument(
            "--valid",
            action="append",
            metavar="FILE",
            help="held-out rows to validate on, or a share of --data such as 0.05",
        )
    add_reading_flags(group)


def add_reading_flags(group: argparse._ArgumentGroup) -> None:
    """Add `--columns` and `--encoding`."""
    group.add_argument(
        "--columns",
        action="append",
        type=_checked_columns,
        metavar="KEY=COLUMN,...",
        help="the data's own names, as in prompt=question,response=sql; NAME= ignores a column",
    )
    group.add_argument("--encoding", metavar="NAME", help="for files that are not Unicode")


def add_data_flags(
    parser: argparse.ArgumentParser, training: bool, split: str = "valid", as_trained: bool = False
) -> None:
    """Add the flags of `add_source_flags`, and those of `DatasetBatchConfig`."""
    group = parser.add_argument_group("data")
    add_source_flags(group, training, split)
    add_as_chat(group)
    if as_trained:
        add_no_as_chat(group)
    flags.add_settings(group, DatasetBatchConfig)


def add_no_as_chat(group: argparse._ActionsContainer) -> None:
    """Add the flag that overrules what `load_as_trained` finds in a run's record."""
    group.add_argument(
        "--no-as-chat",
        action="store_true",
        help="read prompts as plain text, even if the adapter was trained with --as-chat",
    )


def add_as_chat(group: argparse._ArgumentGroup) -> None:
    """Add `--as-chat`."""
    group.add_argument(
        "--as-chat",
        action="store_true",
        help="write prompt and response rows in the model's chat template",
    )


def dataset_config(args: argparse.Namespace) -> DatasetConfig:
    """How the flags say that rows are read."""
    from pymlxc.api.data import DatasetConfig

    as_chat, columns = getattr(args, "as_chat", False), read_columns(*args.columns or ())
    return DatasetConfig(as_chat=as_chat, encoding=args.encoding, columns=columns)


def load_as_trained(args: argparse.Namespace, places: list[Any], **how: Any) -> Reading:
    """Open held-out rows before a model loads. The run's record stands in for flags left out."""
    from pymlxc.api.as_trained import open_as_trained

    if args.as_chat and args.no_as_chat:
        raise ValueError("--as-chat and --no-as-chat contradict each other")
    return open_as_trained(
        places,
        args.adapter or args.model,
        as_chat=False if args.no_as_chat else args.as_chat or None,
        columns=dataset_config(args).columns,
        encoding=args.encoding,
        tell=lambda text: note(f"pymlxc: note: {text}"),
        **how,
    )


def data_values(report: DataReport) -> dict[str, Any]:
    return {
        "data_samples": report.samples,
        "truncated": report.truncated,
        "left_out": report.left_out,
        "padding_share": report.padding_share,
    }


def _checked_columns(text: str) -> str:
    try:
        read_columns(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text
