"""``pymlxc grpo``: reinforcement learning of a LoRA adapter from rewards."""

from __future__ import annotations

import argparse

from pymlxc.cli import datasets, flags, training
from pymlxc.cli.command import Report, Subparsers, add_command
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.methods.grpo.settings import GRPOSettings

_LAST_STEP_FIGURES = ("reward", "kl", "completion_length", "tied_share")


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "grpo",
        run,
        summary="Train a LoRA adapter by GRPO, from rewards for the model's own completions",
        example="pymlxc grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data sums.jsonl "
        "--as-chat --reward exact_answer --out adapter",
    )
    flags.add_model_flags(parser, "go on training this adapter, in place of a new one")
    datasets.add_source_flags(parser.add_argument_group("data"), training=True)
    _add_grpo_flags(parser.add_argument_group("sampling and rewards"))
    training.add_run_flags(parser)


def _add_grpo_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--reward",
        action="append",
        required=True,
        metavar="NAME",
        help="contains_answer, exact_answer or file.py:function; repeat it to add rewards up",
    )
    flags.add_settings(group, GRPOSettings, RunSettings)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.api.grpo import GRPOConfig, train_grpo
    from pymlxc.train.data.feed import validation_source
    from pymlxc.train.methods.grpo.rewards import load_reward
    from pymlxc.train.methods.grpo.samples import read_prompts

    rewards = [load_reward(name) for name in args.reward]
    config = GRPOConfig(**training.run_config(args, GRPOSettings), reward_funcs=rewards)
    config.check()
    prompts = read_prompts(args.data, encoding=args.encoding)
    source = validation_source(args.data, args.valid)
    training.check_validation(args, source is not None)
    valid = None if source is None else read_prompts(source, split="valid", encoding=args.encoding)
    model = flags.load_model_from(args)
    with training.stop_message(args):
        report = train_grpo(model, prompts, config, valid=valid, progress=args.progress).run
    last = {name: report.last_metrics[name] for name in _LAST_STEP_FIGURES}
    return training.run_report(report, args, last)
