"""Decides where a run starts: afresh, from a checkpoint, or from bare weights."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.common.changes import check_same_run, describe_changes
from pymlxc.common.settings import as_declared_now
from pymlxc.common.writable import check_writable
from pymlxc.train.loop.folder import (
    METRICS_FILE,
    STATE_FILE,
    continues_in,
    list_checkpoints,
    newest_checkpoint,
    refuse_used_folder,
)
from pymlxc.train.loop.objective import Migration
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.statefile import DamagedStateError, SavedState, read_state
from pymlxc.tuning.trainable import Trainable

STATE_KIND = "pymlxc LoRA run"
# Checkpoints of version 1 have none of the keys of `model_identity`.
_MODEL_KEYS = ("the model's ", "the teacher's ")


def find_start(
    settings: RunSettings,
    identity: Mapping[str, Any],
    trainable: Trainable,
    ranks: Ranks,
    migrations: Sequence[Migration] = (),
) -> tuple[Path | None, SavedState]:
    """Where a run starts, and its state, whose `values` are empty unless that is a checkpoint.

    Rank 0 reads the disk and decides. The others need no shared file system.
    """
    params = trainable.values()
    state = SavedState({}, {"params": params})

    def decide() -> dict[str, Any]:
        nonlocal state
        if (source := _source(settings)) is not None:
            state = _load(source, settings, identity, trainable, migrations)
        counts = {group: len(arrays) for group, arrays in state.arrays.items()}
        return {"source": source, "values": state.values, "counts": counts}

    _check_ranks_agree(identity, ranks)
    found = ranks.leader_value(decide)
    arrays = {}
    for group, count in found["counts"].items():
        like = (
            params if group in ("best", "origin") else [p.astype(mx.DTYPE_FLOAT32) for p in params]
        )
        arrays[group] = ranks.leader_arrays(state.arrays.get(group, like[:count]))
    source = Path(found["source"]) if found["source"] else None
    return source, SavedState(found["values"], arrays)


def _source(settings: RunSettings) -> Path | None:
    folder = settings.checkpoint_dir
    source = None
    if settings.resume_path:
        source = newest_checkpoint(settings.resume_path)
    elif settings.resume:
        checkpoints = list_checkpoints(folder)
        source = checkpoints[-1] if checkpoints else None
        # A run that was killed before its first checkpoint starts again.
        if source is None and not (Path(folder) / METRICS_FILE).exists():
            raise FileNotFoundError(f"cannot resume: {folder} holds no run")
    continues_here = bool(folder) and source is not None and continues_in(folder, source)
    if source is not None and not (source / STATE_FILE).exists():
        # Bare weights may start a new run, but must not pass for a run's newest checkpoint.
        is_newest = source in list_checkpoints(settings.resume_path or folder)
        if is_newest and (continues_here or _intact_before(source)):
            raise _damaged(source, f"{source} has no {STATE_FILE}")
        continues_here = False
    if folder and not continues_here:
        refuse_used_folder(folder)
    if folder:
        check_writable(folder)
    return source


def _load(
    source: Path,
    settings: RunSettings,
    identity: Mapping[str, Any],
    trainable: Trainable,
    migrations: Sequence[Migration],
) -> SavedState:
    if not (source / STATE_FILE).exists():
        return SavedState({}, {"params": trainable.read(source)})
    try:
        state = read_state(source / STATE_FILE, STATE_KIND)
    except DamagedStateError as error:
        raise _damaged(source, str(error)) from None
    saved = state.values.get("identity", {})
    if saved.get("method", identity["method"]) != identity["method"]:
        raise ValueError(
            f"cannot resume from {source}: it is a run of {saved['method']}, "
            f"not of {identity['method']}"
        )
    # Named alone, since most of the other keys change with it.
    before, now = ({"--method": each.get("tuning") or "lora"} for each in (saved, identity))
    check_same_run(before, now, source)
    if not any(key.startswith(_MODEL_KEYS) for key in saved):
        identity = {key: v for key, v in identity.items() if not key.startswith(_MODEL_KEYS)}
    for migrate in migrations:
        saved = saved | migrate(saved, identity)
    if saved.get("LoRA targets") != identity.get("LoRA targets") and "model" in identity:
        saved = saved | {"model": identity["model"]}  # which samples the targets' weights
    check_same_run(as_declared_now(saved, settings), identity, source)
    return state


def _damaged(checkpoint: Path, cause: str) -> ValueError:
    if earlier := _intact_before(checkpoint):
        later = [path.name for path in list_checkpoints(checkpoint.parent) if path > earlier]
        advice = f"{earlier} is whole: move {', '.join(later)} out of the folder to resume from it"
    else:
        advice = "there is no whole checkpoint before it"
    return ValueError(f"cannot resume: {cause}; {advice}")


def _intact_before(checkpoint: Path) -> Path | None:
    checkpoints = list_checkpoints(checkpoint.parent)
    for path in reversed(list(takewhile(checkpoint.__ne__, checkpoints))):
        with suppress(ValueError, OSError):
            read_state(path / STATE_FILE, STATE_KIND)
            return path
    return None


def _check_ranks_agree(identity: Mapping[str, Any], ranks: Ranks) -> None:
    changes = describe_changes(ranks.leader_value(lambda: identity), identity)
    if ranks.any(bool(changes)):
        detail = f" (from rank 0 to this one, {changes})" if changes else ""
        raise ValueError(f"the ranks were started with different data or settings{detail}")
