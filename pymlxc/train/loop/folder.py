"""The layout of a run's output folder."""

import json
import re
import shutil
from pathlib import Path

from pymlxc.common.atomic import remove_abandoned
from pymlxc.common.records import StrPath

STATE_FILE = "resume.state"
METRICS_FILE = "metrics.jsonl"
CURVE_FILE = "loss.svg"

_CHECKPOINT_NAME = re.compile(r"step-(\d{6,})")


def checkpoint_path(folder: StrPath, step: int) -> Path:
    """Where the checkpoint taken after `step` steps goes."""
    return Path(folder) / f"step-{step:06d}"


def list_checkpoints(folder: StrPath) -> list[Path]:
    """The checkpoints in `folder`, oldest first. Each is whole, as it appears by a rename."""
    found = {}
    for path in Path(folder).glob("step-*"):
        match = _CHECKPOINT_NAME.fullmatch(path.name)
        if match and path.is_dir():
            found[int(match[1])] = path
    return [found[step] for step in sorted(found)]


def newest_checkpoint(path: StrPath) -> Path:
    """The last checkpoint of a run's folder, or the one that a file is in, or else `path`."""
    folder = Path(path)
    if not folder.exists():
        raise FileNotFoundError(f"cannot resume from {folder}: it does not exist")
    if folder.is_file() and (folder.suffix == ".json" or folder.with_name(STATE_FILE).exists()):
        return folder.parent
    return [folder, *list_checkpoints(folder)][-1]


def refuse_used_folder(folder: StrPath) -> None:
    """Raise if a new run in `folder` would overwrite, or mix with, an earlier one's results."""
    checkpoints = list_checkpoints(folder)
    if checkpoints:
        raise FileExistsError(
            f"{folder} already holds a run (up to {checkpoints[-1].name}); "
            "resume it, or choose another folder"
        )
    weights = sorted(Path(folder).glob("*.safetensors"))
    if weights:
        raise FileExistsError(f"{folder} already holds {weights[0].name}; choose another folder")
    if _is_foreign_log(Path(folder) / METRICS_FILE):
        raise FileExistsError(
            f"{folder} holds a {METRICS_FILE} that pymlxc did not write; choose another folder"
        )


def _is_foreign_log(path: Path) -> bool:
    """Our log of a run that never reached a checkpoint may be replaced, but no other file."""
    opening = json.dumps({"kind": "train"}).encode()[:-1]
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return not opening.startswith(stream.read(len(opening)))


def continues_in(folder: StrPath, checkpoint: Path) -> bool:
    """Whether `checkpoint` belongs to the run in `folder`."""
    return checkpoint.resolve().parent == Path(folder).resolve()


def prune_checkpoints(folder: StrPath, keep: int, current: Path) -> None:
    """Delete those before `current` but for the last `keep`, counting it. 0 keeps them all."""
    if not keep:
        return
    checkpoints = list_checkpoints(folder)
    for path in checkpoints[: checkpoints.index(current) + 1][:-keep]:
        # Out of sight first, so that a kill cannot leave half a checkpoint under its name.
        hidden = path.with_name(f".{path.name}.deleted")
        shutil.rmtree(path.rename(hidden))


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed run was writing or deleting. The caller must hold the folder's lock."""
    remove_abandoned(folder.resolve(), after_seconds=0)
    for path in folder.glob(".step-*.deleted"):
        shutil.rmtree(path, ignore_errors=True)
    for path in folder.glob(f".{CURVE_FILE}.*.partial"):
        path.unlink(missing_ok=True)
