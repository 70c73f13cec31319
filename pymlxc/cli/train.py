"""`pymlxc train`: supervised fine-tuning of a LoRA adapter."""

from __future__ import annotations

import argparse

from pymlxc.cli import datasets, flags, training
from pymlxc.cli.command import Report, Subparsers, add_command
from pymlxc.train.loop.settings import RunSettings


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "train",
        run,
        summary="Fine-tune a LoRA adapter on chats, prompts and responses, text or token ids",
        example="pymlxc train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl "
        "--out adapter",
    )
    flags.add_model_flags(parser, "go on training this adapter, in place of a new one")
    datasets.add_data_flags(parser, training=True)
    training.add_run_flags(parser)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.api.sft import SFTConfig, train_sft

    config = SFTConfig(**training.run_config(args, RunSettings), **vars(datasets.batching(args)))
    train, valid = datasets.load_splits(args)
    model = flags.load_model_from(args)
    datasets.suggest_chat(model, train)
    with training.stop_message(args):
        result = train_sft(model, train, config, valid=valid, progress=args.progress)
    return training.run_report(result.run, args, datasets.data_values(result.data))
