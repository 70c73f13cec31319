"""What `pymlxc dpo` and `pymlxc kto` share."""

import argparse
from collections.abc import Callable
from typing import Any

from pymlxc.cli import datasets, flags, sizing, training
from pymlxc.cli.command import Report
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.settings import RunSettings

# Fine-tuning's rate would take the model far from its reference within a few steps.
_LEARNING_RATE = 2e-5


def add_flags(parser: argparse.ArgumentParser, settings: type) -> None:
    flags.add_model_flags(parser, "go on training this adapter, which is also the reference")
    datasets.add_data_flags(parser, training=True)
    flags.add_settings(
        parser.add_argument_group("the loss"), settings, RunSettings, DatasetBatchConfig
    )
    training.add_run_flags(parser)
    parser.set_defaults(learning_rate=_LEARNING_RATE)


def run(args: argparse.Namespace, train: Callable[..., Any], config: RunSettings) -> Report:
    config.check()
    reading, valid = datasets.dataset_config(args), datasets.valid_source(args)
    model = sizing.load_model_for(args, config)
    with training.stop_message(args):
        result = train(
            model, args.data, config, valid=valid, dataset_config=reading, progress=args.progress
        )
    last = {name: value for name, value in result.metrics.items() if not name.startswith("eval_")}
    counts = datasets.data_values(result.data) | {
        "equal": result.data.equal,
        "empty": result.data.empty,
    }
    if config.dry_run:
        return sizing.estimate_report(result.run, counts)
    return training.run_report(result.run, args, last | counts)
