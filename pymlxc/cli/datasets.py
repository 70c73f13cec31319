"""The flags that say which data to read and how to batch it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from pymlxc.cli import flags
from pymlxc.cli.command import note
from pymlxc.train.data.settings import DatasetBatchConfig

if TYPE_CHECKING:
    from pymlxc.api.data import DataReport, JSONLDataset
    from pymlxc.model import Model

_PAIR_FORMATS = ("prompt_response", "alpaca", "reasoning")


def add_source_flags(group: argparse._ArgumentGroup, training: bool) -> None:
    """Add `--data` and how to read it; for `training`, also `--valid`."""
    files = "train and valid files" if training else "a valid file"
    group.add_argument(
        "--data",
        required=True,
        metavar="FILE",
        help=f"a JSONL, JSON, CSV or TSV file, or a folder with {files}",
    )
    if training:
        group.add_argument("--valid", metavar="FILE", help="held-out rows to validate on")
    group.add_argument("--encoding", metavar="NAME", help="for files that are not Unicode")


def add_data_flags(parser: argparse.ArgumentParser, training: bool) -> None:
    """Add the flags of `add_source_flags`, and those of `DatasetBatchConfig`."""
    group = parser.add_argument_group("data")
    add_source_flags(group, training)
    group.add_argument(
        "--as-chat",
        action="store_true",
        help="write prompt and response rows in the model's chat template",
    )
    flags.add_settings(group, DatasetBatchConfig)


def load_split(args: argparse.Namespace, source: Any, split: str) -> JSONLDataset:
    """Read one file as the flags say."""
    from pymlxc.api.data import DatasetConfig, load_dataset

    config = DatasetConfig(as_chat=args.as_chat, encoding=args.encoding)
    return load_dataset(source, config, split=split)


def load_splits(args: argparse.Namespace) -> tuple[JSONLDataset, JSONLDataset | None]:
    """The training rows, and the validation rows if there are any."""
    train, valid = load_split(args, args.data, "train"), valid_source(args)
    return train, None if valid is None else load_split(args, valid, "valid")


def valid_source(args: argparse.Namespace) -> Any:
    """`--valid` or the folder's valid file. With neither, the flags that need one are refused."""
    from pymlxc.train.data.feed import validation_source

    source = validation_source(args.data, args.valid)
    for name in ("eval_every", "keep_best", "patience"):
        if getattr(args, name) and source is None:
            raise ValueError(f"--{name.replace('_', '-')} needs validation data; add --valid FILE")
    return source


def suggest_chat(model: Model, dataset: JSONLDataset) -> None:
    """Point out that a chat model is about to be trained outside its template."""
    has_pairs = any(s.meta.get("format") in _PAIR_FORMATS and not s.messages for s in dataset)
    if has_pairs and model.tokenizer().has_chat_template:
        note(
            "pymlxc: note: each prompt is joined to its response as plain text; "
            "add --as-chat to use this model's chat template"
        )


def data_values(report: DataReport) -> dict[str, Any]:
    return {
        "data_samples": report.samples,
        "truncated": report.truncated,
        "left_out": report.left_out,
        "padding_share": report.padding_share,
    }
