"""`pymlxc train`: supervised fine-tuning of an adapter or a whole model."""

import argparse
import warnings
from dataclasses import replace

from pymlxc.cli import datasets, flags, sizing, training
from pymlxc.cli.command import Report
from pymlxc.train.data.settings import LossScope

SUMMARY = "Fine-tune an adapter or a whole model on chats, prompts and responses, text or token ids"
EXAMPLE = (
    "pymlxc train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out adapter"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, "go on training this adapter, in place of a new one")
    datasets.add_data_flags(parser, training=True)
    flags.add_settings(parser.add_argument_group("the loss"), LossScope)
    training.add_run_flags(parser)


def run(args: argparse.Namespace) -> Report:
    if args.recipe.settings.get("merge") and args.method != "full":
        warnings.warn(
            "merge changes only the model in memory, which this command does not keep; for a "
            f"merged model, run pymlxc fuse --adapter {args.checkpoint_dir or 'DIR'} afterwards",
            stacklevel=1,
        )
    result = training.run_recipe(args)
    if args.dry_run:
        return sizing.estimate_report(result.run, datasets.data_values(result.data))
    report = training.run_report(result.run, args, datasets.data_values(result.data))
    if not (said := result.evaluations):
        return report
    step = said[-1].step
    last = [f"step {step}: {each.prompt!r} -> {each.text!r}" for each in said if each.step == step]
    text = "\n".join([*last, "", report.text or ""])
    return replace(report, values={**report.values, "evaluations": said}, text=text)
