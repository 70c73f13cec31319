"""Asking a model in the form that it was trained on, which its run's record knows."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pymlxc.api.run_record import read_run_record
from pymlxc.common.records import StrPath
from pymlxc.packs.layout import RUN_FILE
from pymlxc.train.data.columns import Columns
from pymlxc.train.data.dataset import Data, reading_of, source_of
from pymlxc.train.data.reading import BLOCK_ROWS, Reading
from pymlxc.train.data.record import DataError, DataWarning
from pymlxc.train.data.shapes import DatasetConfig
from pymlxc.train.loop.folder import list_checkpoints


@dataclass
class TrainedForm:
    """How a run read its rows. `plain_prompts` says that they bypassed a chat template."""

    as_chat: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    plain_prompts: bool = False
    no_eos: bool = False
    train_on: str = "replies"
    by_grpo: bool = False


def trained_form(path: StrPath) -> TrainedForm:
    """The form of the adapter or fully tuned model at `path`. Without a record, it is empty."""
    folder = Path(path).expanduser().absolute()
    folder = folder.parent if folder.is_file() and folder.suffix == ".safetensors" else folder
    try:
        if folder in list_checkpoints(folder.parent):
            folder = folder.parent
        if not (path and (folder / RUN_FILE).is_file()):
            return TrainedForm()
        record = read_run_record(folder)
        Columns(columns := record.settings.get("columns", {}))
    except (OSError, ValueError, TypeError) as error:
        warnings.warn(f"cannot tell how {path} was trained: {error}", stacklevel=2)
        return TrainedForm()
    as_chat = bool(record.settings.get("as_chat") or record.settings.get("chat"))  # GRPO's name
    scope = {key: record.settings[key] for key in ("no_eos", "train_on") if key in record.settings}
    by_grpo = record.command == "grpo"
    return TrainedForm(as_chat, columns, record.plain_prompts, **scope, by_grpo=by_grpo)


def other_targets(path: StrPath, no_eos: bool) -> str:
    """How a loss on the replies differs from the one that the run at `path` lowered, or ""."""
    form, found = trained_form(path), []
    if form.no_eos and not no_eos:
        found.append("with --no-eos, so pass that to keep an added EOS out of this loss")
    if form.train_on != "replies":
        found.append(f"with --train-on {form.train_on}, and this loss is on every reply alone")
    return f"{path} was trained {'; and '.join(found)}" if found else ""


def warn_if_plain(path: StrPath, remedy: str) -> None:
    """Call it before the chat template is put around a prompt for the model at `path`."""
    if trained_form(path).plain_prompts:
        notice = f"{path} was trained on plain prompts, without the chat template; {remedy}"
        warnings.warn(notice, stacklevel=3)


def open_as_trained(
    data: Data,
    trained: StrPath,
    *,
    as_chat: bool | None = None,
    columns: dict[str, str] | None = None,
    encoding: str | None = None,
    limit: int = 0,
    needs_replies: bool = True,
    only_warn: bool = False,
    tell: Callable[[str], object] = lambda _: None,
) -> Reading:
    """Open rows for the model at `trained`. What is not given is as its run had it.

    `tell` gets the flags that were taken over. With `only_warn`, rows that can be read without
    them are, and a warning names them. Data that is loaded already stays as it was read.
    """
    if isinstance(source_of(data), Reading):
        return reading_of(data, limit=limit).check_start()
    form, given = trained_form(trained), DatasetConfig(as_chat=bool(as_chat), encoding=encoding)
    given.columns = columns or {}
    reading = Reading(data, replace(given, columns=columns or form.columns), "valid", limit)
    reading.needs_replies, reading.withholds_inputs = needs_replies, form.by_grpo
    reading.system_makes_chat = form.by_grpo and as_chat is None
    wanted = replace(given, as_chat=form.as_chat if as_chat is None else as_chat)
    wanted.columns = columns or _present(form.columns, reading.first_fields())
    if as_chat and form.plain_prompts:
        warn_if_plain(trained, "leave out --as-chat to ask it in the same way")
    try:
        flags = _difference(reading, given, wanted)
        reading.read_as(wanted).check_start()
    except DataError as error:
        if columns or wanted.columns == form.columns:
            raise
        lacking = f"{trained} was trained with {_flag(form.columns)}, which these rows do not fit"
        raise type(error)(f"{error}. Note that {lacking}") from error
    if form.by_grpo and only_warn:
        _drop_grpo_rules(reading, trained)
    if flags:
        if only_warn and _can_be_read(reading.read_as(given)):
            notice = f"{trained} was trained with {flags}; pass that to read these rows in that way"
            warnings.warn(notice, DataWarning, stacklevel=3)
            return reading
        tell(f"the rows are read with {flags}, as {trained} was trained")
    return reading.read_as(wanted)


def _drop_grpo_rules(reading: Reading, trained: StrPath) -> None:
    """Read the rows as any others, if they can be. Warn if that changes the first of them."""
    plain = reading.first(BLOCK_ROWS)
    plain.withholds_inputs = plain.system_makes_chat = False
    if not _can_be_read(plain):
        return
    if list(plain) != list(islice(reading, BLOCK_ROWS)):
        warnings.warn(
            f"{trained} was trained by GRPO, which reads these rows' input, context or system in "
            "another way; ask for a metric, or leave out --model, to read them in that way",
            DataWarning,
            stacklevel=4,
        )
    reading.withholds_inputs = reading.system_makes_chat = False


def _present(columns: dict[str, str], fields: dict[str, Any]) -> dict[str, str]:
    """Those of a run's columns that a row with these fields can be read by."""
    if fields.keys().isdisjoint(Columns(columns).named):
        return {}
    return {k: v for k, v in columns.items() if not Columns({k: v}).lacking(fields)}


def _flag(columns: dict[str, str]) -> str:
    return "--columns " + ",".join(f"{key}={column}" for key, column in columns.items())


def _difference(reading: Reading, given: DatasetConfig, wanted: DatasetConfig) -> str:
    """The flags that turn `given` into `wanted`, but for one that these rows would not notice."""
    flags = []
    if wanted.as_chat != given.as_chat:
        plain = reading.read_as(replace(wanted, as_chat=False)).check_start()
        flags += ["--as-chat"] * any(sample.prompt for sample in islice(plain, BLOCK_ROWS))
    if wanted.columns != given.columns:
        flags.append(_flag(wanted.columns))
    return " ".join(flags)


def _can_be_read(reading: Reading) -> bool:
    try:
        reading.check_start()
    except DataError:
        return False
    return True
