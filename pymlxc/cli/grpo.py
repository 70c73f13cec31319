"""``pymlxc grpo``: reinforcement learning of a LoRA adapter from rewards."""

from __future__ import annotations

import argparse

from pymlxc.cli import datasets, flags, training
from pymlxc.cli.command import Report, Subparsers, add_command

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
    group.add_argument(
        "--reward-weight",
        action="append",
        type=flags.finite_float,
        default=[],
        metavar="X",
        help="a factor for each --reward, in the same order (default: 1)",
    )
    settings = (
        ("--group-size", flags.positive_int, 4, "completions sampled for each prompt"),
        ("--max-tokens", flags.positive_int, 64, "the longest completion"),
        ("--temperature", flags.positive_float, 1.0, "the temperature of sampling"),
        ("--kl", flags.non_negative_float, 0.0, "the penalty for KL from the base model"),
        ("--clip", flags.non_negative_float, 0.2, "how far a probability ratio may move from 1"),
        ("--updates-per-step", flags.positive_int, 1, "optimiser updates from each step's groups"),
    )
    for flag, kind, default, text in settings:
        metavar = "N" if isinstance(default, int) else "X"
        group.add_argument(flag, type=kind, default=default, metavar=metavar, help=text)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.train.data.feed import validation_source
    from pymlxc.train.grpo import GRPOConfig, train_grpo
    from pymlxc.train.grpo.rewards import load_reward
    from pymlxc.train.grpo.samples import read_prompts

    config = GRPOConfig(
        **training.run_settings(args),
        reward_funcs=[load_reward(name) for name in args.reward],
        reward_weights=args.reward_weight,
        batch_size=args.batch_size,
        group_size=args.group_size,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        kl_coefficient=args.kl,
        clip_epsilon=args.clip,
        updates_per_step=args.updates_per_step,
        chat=args.as_chat,
    )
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
