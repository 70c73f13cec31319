"""Fills in what a command line left out: from a preset, or the model of an adapter."""

import argparse

from pymlxc.cli.command import note
from pymlxc.train.methods.presets import PRESETS, preset_values


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that give a training command many settings at once."""
    group = parser.add_argument_group("many settings at once")
    group.add_argument(
        "--preset", choices=list(PRESETS), help="settings that were measured to train well"
    )


def complete(args: argparse.Namespace) -> None:
    """Give `args` the values that no flag gave."""
    if getattr(args, "model_is_implied", False) and args.model is None:
        if not getattr(args, "adapter", None):
            raise ValueError(
                f"the following arguments are required: --model (see pymlxc {args.command} --help)"
            )
        from pymlxc.packs.base_model import adapter_base

        args.model = adapter_base(args.adapter)
        if args.progress:
            note(f"pymlxc: note: the model is {args.model}, which the adapter names")
    if getattr(args, "preset", None):
        given = {name: getattr(args, name) for name in getattr(args, "given", ())}
        given |= {"adapter": args.adapter} if args.adapter else {}
        added = preset_values(args.preset, args.command, given)
        vars(args).update(added, given={*given, *added})
