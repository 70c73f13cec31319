"""`pymlxc data`: show a dataset as training will see it."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pymlxc.cli import datasets, flags
from pymlxc.cli.command import Report
from pymlxc.cli.terminal import inert
from pymlxc.common.checks import COUNT
from pymlxc.train.data.settings import DatasetBatchConfig

SUMMARY = "Print a dataset's rows with the trained tokens in «», and a summary of them all"
EXAMPLE = "pymlxc data --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, "an adapter whose chat format to use")
    datasets.add_data_flags(parser, training=False, split="train")
    group = parser.add_argument_group("inspection")
    group.add_argument(
        "--show", type=flags.of_kind(COUNT), default=3, metavar="N", help="rows to print"
    )
    group.add_argument(
        "--preferences", action="store_true", help="read the rows as dpo and kto do, not as train"
    )


def run(args: argparse.Namespace) -> Report:
    from pymlxc.api.inspection import inspect_dataset
    from pymlxc.train.data.reading import Reading

    config = DatasetBatchConfig(**flags.values(args, DatasetBatchConfig))
    dataset = Reading(args.data, datasets.dataset_config(args))
    options = {name: getattr(args, name) for name in ("show", "preferences", "progress")}
    found = inspect_dataset(_model(args), dataset, config, **options)
    summary = asdict(found.report) | {"lengths": found.lengths, "loss_share": found.loss_share}
    del summary["padding_share"]  # it depends on the run's order
    # A row's text must not be able to steer the terminal.
    parts = [inert(f"# {r.origin}\n{r}") for r in found.rows]
    shown = [{"origin": r.origin, "text": str(r), "pieces": r.pieces} for r in found.rows]
    return Report(
        summary | {"notices": found.notices, "shown": shown},
        "\n\n".join([*parts, Report(summary).render(False), *found.notices]),
    )


def _model(args: argparse.Namespace) -> Any:
    """A folder with a tokenizer and no weights will do."""
    from pymlxc.packs.tokenizer import load_tokenizer

    folder = Path(args.model).expanduser()
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*.gguf"))
    if folder.is_dir() and not args.adapter and not has_weights:
        return load_tokenizer(folder)
    return flags.load_model_from(args)
