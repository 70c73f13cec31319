"""`pymlxc distill`: train a student's LoRA adapter on a teacher's probabilities."""

import argparse

from pymlxc.cli import datasets, flags, sizing, training
from pymlxc.cli.command import Report
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.methods.distill.settings import DistillSettings

SUMMARY = "Train a student's LoRA adapter to imitate a teacher"
EXAMPLE = (
    "pymlxc distill --teacher HuggingFaceTB/SmolLM2-360M-Instruct "
    "--model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out student"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, "go on training this adapter of the student's")
    group = parser.add_argument_group("the teacher")
    group.add_argument(
        "--teacher", required=True, metavar="M", help="a model with the student's tokenizer"
    )
    group.add_argument(
        "--teacher-adapter", type=flags.path, metavar="DIR", help="an adapter for the teacher"
    )
    flags.add_settings(group, DistillSettings, RunSettings, DatasetBatchConfig)
    datasets.add_data_flags(parser, training=True)
    training.add_run_flags(parser)


def run(args: argparse.Namespace) -> Report:
    result = training.run_recipe(args)
    counts = datasets.data_values(result.data) if result.data else {}
    if args.dry_run:
        return sizing.estimate_report(result.run, counts)
    values = {
        "kl": result.run.last_metrics["kl"],
        "valid_kl_before": result.valid_before.kl if result.valid_before else None,
        "teacher_cache_hits": result.metrics.teacher_cache_hits,
        "teacher_cache_misses": result.metrics.teacher_cache_misses,
    }
    return training.run_report(result.run, args, values | counts)
