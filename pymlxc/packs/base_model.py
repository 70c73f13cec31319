"""How an adapter or a run names its model, so that it can be found again from anywhere."""

import os
from contextlib import suppress
from pathlib import Path

from pymlxc.common.records import StrPath, read_json
from pymlxc.packs.adapters.files import locate
from pymlxc.packs.hub import is_hub_name
from pymlxc.packs.layout import RUN_FILE
from pymlxc.packs.references import hub_reference


def adapter_base(adapter_path: StrPath) -> str:
    """The model that an adapter in any format was made for, as `load_model` takes it.

    It raises ValueError if the adapter names none, and FileNotFoundError if that model is gone.
    """
    config_path, config, _ = locate(adapter_path)
    if not (name := config.base_model):
        raise ValueError(
            f"the adapter {adapter_path} does not name its base model; give it with --model"
        )
    folder, path = Path(os.path.abspath(config_path)).parent, os.path.expanduser(name)
    # Other programs write the path as it was typed, usually in a folder above the adapter.
    places = [above / path for above in (Path(), *list(folder.parents)[:2])]
    if found := {os.path.realpath(place): place for place in places if place.exists()}:
        if len(found) > 1:
            raise ValueError(
                f"the adapter {adapter_path} names its model {name}, which could be "
                f"{' or '.join(found)}; give it with --model"
            )
        return os.path.abspath(*found.values())
    for run in (folder, folder.parent):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if os.path.exists(moved := moved_with(path, read_json(run / RUN_FILE)["folder"], run)):
                return moved
    if is_hub_name(reference := hub_reference(name)):
        return reference
    raise FileNotFoundError(
        f"the adapter {adapter_path} was made for the model {name}, which is not there; "
        "give its place with --model"
    )


def moved_with(path: str, was: str, now: StrPath) -> str:
    """`path`, or if it is gone, where it lies after moving together with the folder at `was`."""
    if not os.path.isabs(path) or os.path.exists(path):
        return path
    there = os.path.abspath(os.path.join(now, os.path.relpath(path, was)))
    return there if os.path.exists(there) else path
