"""What `pymlxc dpo` and `pymlxc kto` share."""

import argparse

from pymlxc.cli import datasets, flags, sizing, training
from pymlxc.cli.command import Report
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.methods.preference.settings import COMMAND_RATE


def add_flags(parser: argparse.ArgumentParser, settings: type) -> None:
    flags.add_model_flags(parser, "go on training this adapter, which is also the reference")
    datasets.add_data_flags(parser, training=True)
    flags.add_settings(
        parser.add_argument_group("the loss"), settings, RunSettings, DatasetBatchConfig
    )
    training.add_run_flags(parser)
    parser.set_defaults(learning_rate=COMMAND_RATE)


def run(args: argparse.Namespace) -> Report:
    result = training.run_recipe(args)
    last = {name: value for name, value in result.metrics.items() if not name.startswith("eval_")}
    counts = datasets.data_values(result.data) | {
        "equal": result.data.equal,
        "empty": result.data.empty,
    }
    if args.dry_run:
        return sizing.estimate_report(result.run, counts)
    return training.run_report(result.run, args, last | counts)
