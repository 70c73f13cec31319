"""`pymlxc_run.json`: the model, data, settings and versions of the run in a folder."""

import os
import platform
import sys
import warnings
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.api.config import RunConfig
from pymlxc.api.models.adapter import AdaptableDecoder
from pymlxc.api.models.lora_config import lora_settings
from pymlxc.common.atomic import write_json
from pymlxc.common.records import StrPath, errors_about, from_json, plain, read_json
from pymlxc.common.settings import declared, without_zeros
from pymlxc.packs.layout import RUN_FILE
from pymlxc.train.data.dataset import source_of
from pymlxc.train.data.hub import is_hub_name
from pymlxc.train.data.prompts import read_prompt
from pymlxc.train.data.reading import Reading
from pymlxc.train.data.shapes import DatasetConfig, is_turns
from pymlxc.train.data.sources import Places, named_places, validation_source
from pymlxc.train.loop.events import Handlers, TrainingEvent
from pymlxc.train.loop.shares import steps_of
from pymlxc.train.methods.grpo.rewards import AnswerReward
from pymlxc.tuning.settings import OF_ANY_METHOD

FORMAT, VERSION = "pymlxc run", 1
# These say how one call began, and the folder may be moved.
_OF_ONE_CALL = ("checkpoint_dir", "resume", "resume_path", "dry_run")
_PACKAGES = ("numpy", "tokenizers", "jinja2")


@dataclass
class RunRecord:
    """What a run was made from. `settings` has the keys of a config file, with absolute paths.

    `unrecorded` names the inputs that no file can hold, such as rows that were in memory.
    `folder` is where the run was when this was written. `plain_prompts` is true if the model has
    a chat template and the first row's prompt did not go through it.
    """

    format: str = FORMAT
    version: int = VERSION
    command: str = ""
    folder: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    unrecorded: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    plain_prompts: bool = False


class Named(list[Any]):
    """Prompts or rewards, with the names that they were loaded by and how rows were read."""

    def __init__(
        self,
        items: Iterable[Any] = (),
        places: Sequence[Any] = (),
        config: DatasetConfig | None = None,
    ) -> None:
        super().__init__(items)
        self.places, self.config = list(places), config or DatasetConfig()


def read_run_record(folder: StrPath) -> RunRecord:
    """The record of the run in a folder. A run of release 0.1.0 has none: FileNotFoundError."""
    return record_at(Path(folder).expanduser() / RUN_FILE)


def record_at(path: Path) -> RunRecord:
    values = read_json(path)
    with errors_about(path):
        if values.get("format") != FORMAT:
            raise ValueError("it is not the record of a run")
        if values.get("version") != VERSION:
            raise ValueError(f"it has version {values.get('version')!r}; a newer pymlxc wrote it")
        return from_json(RunRecord, values)


def recorder(
    model: AdaptableDecoder,
    config: RunConfig,
    dataset: object,
    valid: object,
    reading: DatasetConfig | None = None,
    **more: object,
) -> Handlers:
    """The handler that writes the record once the run has been accepted and holds its folder.

    Call it before the run changes the model. An input of None is one that cannot be named.
    """
    if not config.checkpoint_dir:
        return {}
    inputs = {"model": model.name or None, **_data_inputs(dataset, valid, reading), **more}
    if model.adapter and (start := model.adapter.info().path):
        inputs["adapter"] = os.path.abspath(os.path.expanduser(start))
    if model.device == mx.DEVICE_CPU and mx.gpu_available():  # Otherwise, the best one there is.
        inputs["device"] = model.device
    continues_in_memory = model.adapter is not None and "adapter" not in inputs

    def write(event: TrainingEvent) -> None:
        if not event.process.is_leader:
            return
        folder, known = Path(config.checkpoint_dir), dict(inputs)
        if event.process.resumed_from:
            with suppress(OSError, ValueError):
                # What this call was handed in memory, an earlier one may have loaded by name.
                old = read_run_record(folder).settings
                known |= {k: old[k] for k in old if k in known and known[k] is None}
                known |= {k: old[k] for k in old if k == "adapter" and continues_in_memory}
        values = known | _settings(config, event.process.total_steps)
        values |= {} if "adapter" in known else _shape(model, config)
        values |= {name: list(v) for name, v in values.items() if isinstance(v, Set)}
        record = RunRecord(
            command=config.command,
            folder=os.path.abspath(folder),
            settings=plain({name: v for name, v in values.items() if v is not None}),
            unrecorded=[name for name, value in known.items() if value is None],
            versions=versions(_PACKAGES) | {"platform": platform.platform()},
            plain_prompts=_has_plain_prompts(model, dataset, values),
        )
        try:
            write_json(folder / RUN_FILE, record)
        except OSError as error:
            notice = f"cannot write {RUN_FILE} ({error.strerror or error}); training goes on"
            warnings.warn(notice, RuntimeWarning, stacklevel=2)

    inputs |= {
        name: None for holder, name, _ in declared(config) if callable(getattr(holder, name))
    }
    return {"start": write}


def teacher_inputs(teacher: AdaptableDecoder) -> dict[str, Any]:
    """The teacher and any adapter on it, for `recorder`."""
    inputs: dict[str, Any] = {"teacher": teacher.name or None}
    if teacher.adapter:
        inputs["teacher_adapter"] = _place(teacher.adapter.info().path) or None
    return inputs


def reward_names(functions: Sequence[Any]) -> list[str] | None:
    """The rewards as `--reward` takes them, if all of them can be named so."""
    if isinstance(functions, Named) and len(functions) == len(functions.places):
        parts = (name.rpartition(":") for name in functions.places)
        return [(file and _place(file)) + colon + member for file, colon, member in parts]
    if all(isinstance(each, AnswerReward) and each.weight == 1 for each in functions):
        return [each.name for each in functions] or ["contains_answer"]
    return None


def _has_plain_prompts(model: AdaptableDecoder, dataset: Any, values: dict[str, Any]) -> bool:
    if values.get("as_chat") or values.get("chat") or not model.has_tokenizer:
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The run has read these rows, and has told of them.
            if not isinstance(data := source_of(dataset), Reading):
                how = DatasetConfig(
                    encoding=values.get("encoding"), columns=values.get("columns", {})
                )
                data = Reading(Places(values["data"] or ()), how, limit=1)
            row = data.columns.row(data.first_fields())
        prompt = None if "text" in row else read_prompt(row)
    except (OSError, ValueError):
        return False
    if not prompt or prompt.turns or any(map(is_turns, row.left.values())):
        return False
    is_grpo_chat = bool(prompt.system) and "reward" in values
    return not is_grpo_chat and model.tokenizer().is_bypassed_by(prompt.text)


def _shape(model: AdaptableDecoder, config: RunConfig) -> dict[str, Any]:
    shape = vars(model.adapter.settings() if model.adapter else lora_settings(config.lora))
    return shape if model.adapter else {name: shape[name] for name in OF_ANY_METHOD}


def _settings(config: RunConfig, total_steps: int) -> dict[str, Any]:
    found = {name: getattr(holder, name) for holder, name, _ in declared(without_zeros(config))}
    if batch := getattr(config, "batch", None):
        found |= vars(without_zeros(batch))
    found["learning_rate"] = config.peak_learning_rate()
    del found["epochs" if config.max_steps else "max_steps"]
    if not config.follows_length():  # Such a run may be extended, and its warm-up must stay.
        found["warmup_steps"] = steps_of(config.warmup_steps, total_steps)
    if found.get("save_path"):
        found["save_path"] = os.path.abspath(found["save_path"])
    left_out = (*_OF_ONE_CALL, "reward_funcs")
    return {name: v for name, v in found.items() if name not in left_out and not callable(v)}


def _data_inputs(dataset: object, valid: object, given: DatasetConfig | None) -> dict[str, object]:
    places, reading = _source(dataset, given, "train")
    inputs: dict[str, object] = {"data": places}
    if isinstance(valid, float):
        inputs["valid"] = valid
    elif valid is not None:
        held_out, other = _source(valid, given, "valid")
        # The splits that lie beside the data are found again, wherever that is moved.
        beside = _source(validation_source(places or [], None), given, "valid")[0]
        if not (held_out and held_out == beside and other == reading):
            inputs["valid"] = held_out if other == reading or not places else None
    how = vars(reading)
    return inputs | {name: how[name] for name in ("as_chat", "encoding", "columns") if how[name]}


def _source(
    data: Any, config: DatasetConfig | None, split: str
) -> tuple[list[str] | None, DatasetConfig]:
    """The files or Hub names of some data, if they can be read again, and how they are read."""
    data = source_of(data)
    is_loaded = isinstance(data, Reading | Named)
    config = data.config if is_loaded else config or DatasetConfig()
    places = [_place(each) for each in (data.places if is_loaded else named_places(data))]
    is_whole = getattr(data, "split", split) == split or all(map(os.path.isfile, places))
    can_be_named = places and all(places) and config.chat_template == DatasetConfig().chat_template
    return places if can_be_named and (is_whole or not is_loaded) else None, config


def _place(place: StrPath) -> str:
    """Empty for a pipe, which is gone by the next run."""
    if isinstance(place, str) and is_hub_name(place):
        return place
    path = os.path.abspath(os.path.expanduser(place))
    is_stream = not os.fspath(place) or path.startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
    return path if not is_stream and (os.path.isfile(path) or os.path.isdir(path)) else ""


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Those of pymlxc, MLX, Python and `packages`."""
    found = {
        "pymlxc": sys.modules["pymlxc"].__version__,
        "mlx": mx.version(),
        "python": platform.python_version(),
    }
    for name in packages:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found
