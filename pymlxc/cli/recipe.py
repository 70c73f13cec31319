"""Fills in what a command line left out: from a file, a preset, a run's record or an adapter."""

import argparse

from pymlxc.cli import flags
from pymlxc.cli.command import note
from pymlxc.train.data.settings import read_columns, read_valid
from pymlxc.train.methods import mlx_lm_names
from pymlxc.train.methods.presets import PRESETS


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the flags that give a training command many settings at once."""
    for action in list(parser._actions):
        if isinstance(action.const, bool) and action.dest not in ("json", "progress"):
            flags.add_opposite(parser, action)
    group = parser.add_argument_group(
        "many settings at once",
        "Other flags win. Each switch has an opposite, such as --no-pack or --shuffle.",
    )
    kinds = "our settings, or mlx-lm's" if command == "train" else "settings"
    group.add_argument(
        "-c",
        "--config",
        type=flags.path,
        metavar="FILE",
        help=f"a YAML, TOML or JSON file of {kinds}",
    )
    group.add_argument(
        "--preset", choices=list(PRESETS), help="settings that were measured to train well"
    )
    for key in mlx_lm_names.TRAINING if command == "train" else ():
        shown = "read the command line as mlx_lm.lora does, with its flags and defaults"
        group.add_argument(
            f"--{key.replace('_', '-')}",
            dest=f"mlx_lm_{key}",
            action="store_true" if key in mlx_lm_names.SWITCHES else "store",
            default=None,
            help=shown if key == "train" else argparse.SUPPRESS,
        )
    for action in parser._actions:
        action.required = False  # A file or a record may give it, and the recipe checks.


def complete(args: argparse.Namespace) -> None:
    """Give `args` the values that no flag gave, and for a training command its `recipe`."""
    notes = []
    if hasattr(args, "preset"):
        _add_recipe(args)
        notes = args.recipe.notes
    elif getattr(args, "model_is_implied", False) and args.model is None:
        if not getattr(args, "adapter", None):
            raise ValueError(
                f"the following arguments are required: --model (see pymlxc {args.command} --help)"
            )
        from pymlxc.packs.base_model import adapter_base

        args.model = adapter_base(args.adapter)
        notes = [f"the model is {args.model}, which the adapter names"]
    for text in notes if args.progress else ():
        note(f"pymlxc: note: {text}")


def _add_recipe(args: argparse.Namespace) -> None:
    from pymlxc.api.recipes.keys import keys_of
    from pymlxc.api.recipes.loading import from_flags

    keys, stored = keys_of(args.command), getattr(args, "given", ())
    typed = {
        name: value * keys[name].unit if keys[name].unit > 1 else value
        for name, value in vars(args).items()
        if name in keys and (name in stored or value != args.default_of(name))
    }
    for name, read in (("columns", read_columns), ("valid", read_valid)):
        if name in typed:
            typed[name] = read(*typed[name])
    theirs = {key: getattr(args, f"mlx_lm_{key}", None) for key in mlx_lm_names.TRAINING}
    theirs = {key: value for key, value in theirs.items() if value is not None}
    args.recipe = from_flags(args.command, typed, args.config, theirs)
    vars(args).update(args.recipe.settings)
