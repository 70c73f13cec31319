"""``pymlxc grpo``: reinforcement learning of a LoRA adapter from rewards."""

import argparse

from pymlxc.cli import datasets, flags, sizing, training
from pymlxc.cli.command import Report
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.methods.grpo.settings import GRPOSettings

_LAST_STEP_FIGURES = ("reward", "kl", "completion_length", "tied_share")
SUMMARY = "Train a LoRA adapter by GRPO, from rewards for the model's own completions"
EXAMPLE = (
    "pymlxc grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data sums.jsonl "
    "--as-chat --reward exact_answer --out adapter"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(
        parser, "go on training this adapter, in place of a new one", generates=True
    )
    datasets.add_source_flags(parser.add_argument_group("data"), training=True)
    group = parser.add_argument_group("sampling and rewards")
    group.add_argument(
        "--reward",
        action="append",
        required=True,
        metavar="NAME",
        help="exact_match, contains, exact_answer, contains_answer or file.py:function; "
        "repeat it to add rewards up",
    )
    flags.add_settings(group, GRPOSettings, RunSettings)
    training.add_run_flags(parser)


def run(args: argparse.Namespace) -> Report:
    report = training.run_recipe(args).run
    if args.dry_run:
        return sizing.estimate_report(report, {})
    last = {name: report.last_metrics[name] for name in _LAST_STEP_FIGURES}
    return training.run_report(report, args, last)
