"""Gathers a run's settings. Weakest first: a resumed run's record, a preset, a file, the caller."""

import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from pymlxc.api.recipes import mlx_lm_config
from pymlxc.api.recipes.files import read_config
from pymlxc.api.recipes.keys import (
    COMMAND,
    Values,
    checked_values,
    flag_of,
    flattened,
    keys_of,
    normal,
    spellings,
    unknown_key,
)
from pymlxc.api.recipes.recipe import Recipe
from pymlxc.api.run_record import FORMAT, RunRecord, read_run_record, record_at
from pymlxc.common.records import StrPath, errors_about
from pymlxc.packs.base_model import adapter_base, moved_with
from pymlxc.packs.layout import RUN_FILE
from pymlxc.train.loop.folder import METRICS_FILE, STATE_FILE, list_checkpoints
from pymlxc.train.methods.mlx_lm_names import advice
from pymlxc.train.methods.presets import PRESETS, SHAPE, preset_values
from pymlxc.tuning.settings import OF_ANY_METHOD

_REQUIRED = ("model", "teacher", "data", "reward", "checkpoint_dir")
_PLACES = ("model", "adapter", "teacher", "teacher_adapter", "data", "valid", "reward")
Config = StrPath | Mapping[str, Any] | None


def load_recipe(config: Config = None, *, command: str = "", **settings: Any) -> Recipe:
    """Gather a whole run as a training command does, with that command's defaults.

    Args:
        config: A YAML, TOML or JSON file, or a dict, with our keys or with mlx-lm's.
        command: `train`, `dpo`, `kto`, `distill` or `grpo`. Without it, the config's key
            `command`, or else `train`.
        **settings: Keys of a config, such as `model`, `data`, `out`, `preset` and `lr`. They win.

    Example:
        >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> recipe = mlx.load_recipe(model=model, data="train.jsonl", out="run", steps=2)
        >>> recipe.config().batch_size
        4
        >>> recipe.run().steps
        2
    """
    source, written = _read(config)
    command = command or str(written.get("command") or "train")
    COMMAND.check("command", command)
    return gather(command, checked_values(command, settings), source, written)


def resume_run(folder: StrPath, *, progress: bool = False, **settings: Any) -> Any:
    """Go on with the run in `folder`, of any method, and return that method's result.

    `settings` are keys of a config, such as `steps`, and take the place of the recorded ones.
    For handlers or `cancel`, call `load_recipe(out=folder, resume=True).run(...)`.
    """
    command = _usable_record(folder)[0].command
    return load_recipe(command=command, out=folder, resume=True, **settings).run(progress=progress)


def from_flags(command: str, given: Values, config: Config, mlx_lm_flags: Values) -> Recipe:
    """The recipe of a command line: our flags by field, `--config`, and mlx-lm's flags by key."""
    return gather(command, given, *_read(config), mlx_lm_flags)


def gather(
    command: str, given: Values, source: str, written: Values, mlx_lm_flags: Values | None = None
) -> Recipe:
    recipe = Recipe(command, dict(given))
    _add_config(recipe, source, dict(written), mlx_lm_flags or {})
    values, (record, recorded) = recipe.settings, _record(recipe)
    if preset := values.pop("preset", None):
        kind = {name: recorded[name] for name in ("adapter", "method") if name in recorded}
        if "preset" in given:
            _report_overruled(preset, source, values, given)
        _lay_under(recipe, preset_values(preset, command, kind | values))
    if record:
        _lay_under(recipe, recorded)
        recipe.notes.append(f"resuming with what {values['checkpoint_dir']} records")
    if "model" not in values and "adapter" in values and not record:
        values["model"] = adapter_base(values["adapter"])
        recipe.notes.append(f"the model is {values['model']}, which the adapter names")
    _check_whole(recipe, record)
    return recipe


def _read(config: Config) -> tuple[str, Values]:
    if config is None or isinstance(config, Mapping):
        return "the config" if config else "", dict(config or {})
    written = read_config(config)
    if written.get("format") == FORMAT:
        record = record_at(Path(config).expanduser())
        written = {"format": "pymlxc", "command": record.command, **record.settings}
    return os.fspath(config), written


def _add_config(recipe: Recipe, source: str, written: Values, flags: Values) -> None:
    command, keys = recipe.command, keys_of(recipe.command)
    with errors_about(source) if source else nullcontext():
        if (meant := written.get("command") or command) != command:
            raise ValueError(f"it is for pymlxc {meant}, not for pymlxc {command}")
        is_theirs = _is_mlx_lm(command, source, written, flags)
        written = {key: value for key, value in written.items() if key not in ("format", "command")}
        values = (
            _from_mlx_lm(recipe, written, flags) if is_theirs else checked_values(command, written)
        )
    overruled = {keys[name].one_of or name for name in recipe.settings}
    left = _lay_under(recipe, values)
    if unused := [name for name in left if (keys[name].one_of or name) not in overruled]:
        why = (
            "the adapter keeps its shape" if "adapter" in recipe.settings else "no adapter is made"
        )
        warnings.warn(f"{source}: {', '.join(unused)} cannot apply, as {why}", stacklevel=4)


def _is_mlx_lm(command: str, source: str, written: Values, flags: Values) -> bool:
    """Whose meanings hold. Where the keys leave that open, the user is told."""
    stated = written.get("format")
    if stated not in (None, "pymlxc"):
        raise ValueError("format can only be pymlxc; a config is mlx-lm's by a key such as train")
    theirs = mlx_lm_config.own_keys(written)
    names = [normal(key) for key, _ in flattened(written)]
    ours = [key for key in names if key in ("format", "command", *spellings(command))]
    ours = [key for key in ours if key not in mlx_lm_config.KEYS]
    if theirs and command != "train":
        raise ValueError(f"{theirs[0]} is a key of mlx-lm's, whose configs only pymlxc train reads")
    if ours and (theirs or flags):
        other = theirs[0] if theirs else f"--{next(iter(flags)).replace('_', '-')}"
        hint = advice(other)
        raise ValueError(
            f"{other} is mlx-lm's and {ours[0]} is pymlxc's, and the two have other defaults; "
            f"{hint}, or keep to mlx-lm's keys and give ours as flags"
        )
    if flags and not (theirs or flags.get("train")):
        flag = f"--{next(iter(flags)).replace('_', '-')}"
        raise ValueError(
            f"{flag} is mlx-lm's; {advice(flag)}, or add --train to run with mlx-lm's "
            "flags and defaults"
        )
    if written and command == "train" and not (ours or theirs or flags):
        for key in names:
            if key not in mlx_lm_config.KEYS:
                raise ValueError(unknown_key(command, key, mlx_lm_config.KEYS))
        warnings.warn(
            f"{source} has only keys that mlx-lm has too, and is read with pymlxc's defaults; add "
            "`format: pymlxc` to confirm that, or `train: true` for mlx-lm's defaults",
            stacklevel=5,
        )
    return bool(theirs or flags)


def _from_mlx_lm(recipe: Recipe, written: Values, flags: Values) -> Values:
    given = recipe.settings
    if "preset" in given:
        raise ValueError("mlx-lm's defaults fix all that a preset would set; leave one of them out")
    its = mlx_lm_config.checked(written) | mlx_lm_config.checked(flags)
    if given.get("checkpoint_every"):  # mlx-lm has this flag too
        its["save_every"] = given.pop("checkpoint_every")
    if "learning_rate" in flags:
        given.setdefault("learning_rate", its.pop("learning_rate"))
    values, lost = mlx_lm_config.translated(its, given)
    sign = next(iter(mlx_lm_config.own_keys(written)), "--train")
    warnings.warn(mlx_lm_config.summary(sign, values | given), stacklevel=5)
    if lost:
        warnings.warn(f"these settings of mlx-lm's have no effect: {'; '.join(lost)}", stacklevel=5)
    return values


def _report_overruled(preset: str, source: str, values: Values, given: Values) -> None:
    """The caller who names a preset may not know that the file sets the same things."""
    from_file = {name: value for name, value in values.items() if name not in given}
    if kept := [name for name, v in PRESETS[preset].items() if from_file.get(name, v) != v]:
        warnings.warn(
            f"{source} sets {', '.join(kept)}, so the preset {preset} does not; take them out of "
            "it to get the preset's values",
            stacklevel=4,
        )


def _lay_under(recipe: Recipe, lower: Values) -> list[str]:
    """Add the values that nothing above has set or ruled out. Return the names of the others."""
    keys, above = keys_of(recipe.command), recipe.settings
    taken = {keys[name].one_of or name for name in above}
    if "adapter" in above:
        taken.update(SHAPE)
    if above.get("method") == "full":
        taken.update(set(SHAPE) - {*OF_ANY_METHOD})
    left = [name for name in lower if (keys[name].one_of or name) in taken]
    above.update({name: value for name, value in lower.items() if name not in left})
    return left


def _record(recipe: Recipe) -> tuple[RunRecord | None, Values]:
    """That of the run to resume, if there is one, and its settings."""
    folder = recipe.settings.get("checkpoint_dir")
    if not (recipe.settings.get("resume") and folder and Path(folder, RUN_FILE).exists()):
        return None, {}
    record, values = _usable_record(folder)
    if record.command != recipe.command:
        raise ValueError(
            f"cannot resume from {folder}: it is a run of {record.command}, not of {recipe.command}"
        )
    return record, values


def _usable_record(folder: StrPath) -> tuple[RunRecord, Values]:
    try:
        record = read_run_record(folder)
        with errors_about(Path(folder, RUN_FILE)):
            COMMAND.check("command", record.command)
        return record, _recorded(record, folder)
    except ValueError as error:
        raise ValueError(
            f"{error}. The checkpoints do not need this file: to resume without it, move it away "
            "and give the flags that the run was started with"
        ) from None


def _recorded(record: RunRecord, folder: StrPath) -> Values:
    """The record's settings, with the new place of each file that moved together with the run."""

    def found(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(found, value))
        if not isinstance(value, str):
            return value
        path, colon, member = value.rpartition(":") if ".py:" in value else (value, "", "")
        return moved_with(path, record.folder or os.fspath(folder), folder) + colon + member

    with errors_about(Path(folder, RUN_FILE)):
        values = checked_values(record.command, record.settings)
    return {name: found(value) if name in _PLACES else value for name, value in values.items()}


def _check_whole(recipe: Recipe, record: RunRecord | None) -> None:
    keys, values, command = keys_of(recipe.command), recipe.settings, recipe.command
    folder, unrecorded = values.get("checkpoint_dir"), record.unrecorded if record else []
    if functions := [name for name in unrecorded if name not in keys]:
        raise ValueError(
            f"the run in {folder} has a {functions[0]} function of its own, so only the program "
            "that started it can resume it"
        )
    needed = [name for name in dict.fromkeys([*_REQUIRED, *unrecorded]) if name in keys]
    if values.get("dry_run") and not values.get("resume"):
        needed.remove("checkpoint_dir")
    if not (listed := ", ".join(flag_of(command, name) for name in needed if not values.get(name))):
        return
    if not (values.get("resume") and folder):
        wanted = "--out" if values.get("resume") else listed
        raise ValueError(
            f"the following arguments are required: {wanted} (see pymlxc {command} --help)"
        )
    if record:
        raise ValueError(
            f"the run in {folder} was given some inputs in memory or through a pipe, so its record "
            f"cannot name them; add {listed}"
        )
    if Path(folder, STATE_FILE).exists():
        raise ValueError(f"{folder} is one checkpoint; give --out the run's folder, above it")
    if not (list_checkpoints(folder) or Path(folder, METRICS_FILE).exists()):
        raise FileNotFoundError(f"cannot resume: {folder} holds no run")
    raise ValueError(
        f"the run in {folder} has no {RUN_FILE}, as those of release 0.1.0 have none; add "
        f"{listed}, and the other flags that it was started with"
    )
