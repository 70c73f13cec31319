"""`pymlxc distill`: train a student's LoRA adapter on a teacher's probabilities."""

from __future__ import annotations

import argparse

from pymlxc.cli import datasets, flags, training
from pymlxc.cli.command import Report, Subparsers, add_command

_MEBIBYTE = 1 << 20


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "distill",
        run,
        summary="Train a student's LoRA adapter to imitate a teacher",
        example="pymlxc distill --teacher HuggingFaceTB/SmolLM2-360M-Instruct "
        "--model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out student",
    )
    flags.add_model_flags(parser, "go on training this adapter of the student's")
    _add_teacher_flags(parser.add_argument_group("the teacher"))
    datasets.add_data_flags(parser, training=True)
    training.add_run_flags(parser)


def _add_teacher_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--teacher", required=True, metavar="M", help="a model with the student's tokenizer"
    )
    group.add_argument(
        "--teacher-adapter", type=flags.path, metavar="DIR", help="an adapter for the teacher"
    )
    group.add_argument(
        "--loss", choices=["kl", "soft_cross_entropy"], default="kl", help="the soft loss"
    )
    group.add_argument(
        "--temperature",
        type=flags.positive_float,
        default=1.0,
        metavar="T",
        help="softens both models' probabilities",
    )
    group.add_argument(
        "--hard-label-weight",
        type=flags.fraction,
        default=0.0,
        metavar="W",
        help="the share of the loss that comes from the data's own tokens",
    )
    group.add_argument(
        "--top-k",
        type=flags.non_negative_int,
        default=0,
        metavar="K",
        help="keep the teacher's K likeliest tokens and lump the rest; 0 keeps all",
    )
    group.add_argument(
        "--teacher-cache-mb",
        type=flags.non_negative_int,
        default=1024,
        metavar="N",
        help="MiB of the teacher's outputs to keep for later epochs",
    )


def run(args: argparse.Namespace) -> Report:
    from pymlxc.train.distill import DistillConfig, new_model_distill_runner, run_distillation

    config = DistillConfig(
        **training.run_settings(args),
        batch=datasets.batching(args),
        loss=args.loss,
        temperature=args.temperature,
        hard_label_weight=args.hard_label_weight,
        teacher_top_k=args.top_k,
        teacher_cache_bytes=args.teacher_cache_mb * _MEBIBYTE,
    )
    train, valid = datasets.load_splits(args)
    student = flags.load_model_from(args)
    teacher = flags.open_model(args.teacher, args.teacher_adapter, args.device)
    datasets.suggest_chat(student, train)
    runner = new_model_distill_runner(teacher, student)
    with training.stop_message(args):
        result = run_distillation(runner, train, config, valid=valid, progress=args.progress)
    values = {
        "kl": result.run.last_metrics["kl"],
        "valid_kl_before": result.valid_before.kl if result.valid_before else None,
        "teacher_cache_hits": result.metrics.teacher_cache_hits,
        "teacher_cache_misses": result.metrics.teacher_cache_misses,
    }
    counts = datasets.data_values(result.data) if result.data else {}
    return training.run_report(result.run, args, values | counts)
