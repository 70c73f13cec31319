"""The one atomic writer: after a failure or a kill, a file holds its old content or its new."""

import fcntl
import filecmp
import glob
import json
import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from errno import EISDIR, ENOTDIR
from pathlib import Path
from typing import Any, BinaryIO

from pymlxc.common.records import StrPath, plain

_SUFFIX = ".partial"
_ABANDONED_AFTER_SECONDS = 60
_USUAL_MODE = 0o666


@contextmanager
def atomic_file(path: StrPath, mode: int = _USUAL_MODE) -> Iterator[BinaryIO]:
    """Give a binary stream whose content replaces `path` if the block ends without an error.

    Missing parent folders are created. `mode` is narrowed by the umask.
    """
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(EISDIR, os.strerror(EISDIR), str(target))
    staging = _staging_path(target.parent, target)
    with _reported_as(target, staging):
        _make_folder(target.parent)
        descriptor = os.open(staging, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        try:
            with open(descriptor, "w+b") as stream:
                yield stream
            _sync(staging)
            staging.replace(target)
        finally:
            staging.unlink(missing_ok=True)
        _sync(target.parent)


@contextmanager
def atomic_folder(path: StrPath, obsolete: Collection[str] = ()) -> Iterator[Path]:
    """Give an empty folder whose entries all appear in `path` if the block ends without an error.

    A new folder appears by one rename. In one that exists, other entries are never touched, unless
    they are named in `obsolete`, and a kill never leaves a mixture of old entries and new.
    """
    target = Path(os.path.realpath(path))
    home = target if target.exists() else target.parent
    staging = _staging_path(home, target)
    with _reported_as(Path(path), staging):
        _make_folder(home)
        remove_abandoned(target)
        staging.mkdir()
        try:
            with _locked(staging):
                yield staging
                for entry in [*staging.rglob("*"), staging]:
                    _sync(entry)
                _publish(staging, target, obsolete)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _sync(home)


def write_json(path: StrPath, value: Any) -> None:
    """Write plain values or dataclasses (see `records`) as indented UTF-8 JSON, atomically."""
    text = json.dumps(plain(value), indent=2, ensure_ascii=False) + "\n"
    with atomic_file(path) as stream:
        # Lone surrogates, as in undecodable file names, become JSON escapes.
        stream.write(text.encode("utf-8", "backslashreplace"))


def _staging_path(home: Path, target: Path) -> Path:
    return home / f"{_staging_prefix(target)}{secrets.token_hex(4)}{_SUFFIX}"


def _staging_prefix(target: Path) -> str:
    return f".{target.name[:48]}."


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(ENOTDIR, os.strerror(ENOTDIR), str(folder)) from None


@contextmanager
def _reported_as(target: Path, staging: Path) -> Iterator[None]:
    """Make a full disk or a refused write name the path that the user asked for."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or staging.name in str(error.filename)):
            error.filename = str(target)
        raise


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Try to take the lock that tells a live writer's staging folder from a killed one's."""
    descriptor = os.open(folder, os.O_RDONLY)
    acquired = False
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        acquired = True
    try:
        yield acquired
    finally:
        os.close(descriptor)


def remove_abandoned(target: Path, after_seconds: float = _ABANDONED_AFTER_SECONDS) -> None:
    """Free the space that killed writers of the folder `target`, or of any in it, left behind."""
    ending = "[0-9a-f]" * 8 + _SUFFIX
    beside = target.parent.glob(glob.escape(_staging_prefix(target)) + ending)
    for folder in (*target.glob(f".*.{ending}"), *beside):
        with suppress(OSError), _locked(folder) as unowned:
            if unowned and time.time() - folder.stat().st_mtime >= after_seconds:
                shutil.rmtree(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some file systems cannot sync a folder; a file that cannot be synced is a real failure.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def _publish(staging: Path, target: Path, obsolete: Collection[str]) -> None:
    if not target.exists():
        staging.rename(target)
        return
    entries = sorted(staging.iterdir(), key=_size)
    changed = [entry for entry in entries if not _is_same(entry, target / entry.name)]
    stale = set(obsolete).difference(entry.name for entry in entries)
    outgoing = [target / name for name in (*stale, *(entry.name for entry in changed))]
    outgoing = sorted(filter(os.path.lexists, outgoing), key=_size, reverse=True)
    if len(changed) == 1 and changed[0].is_file() and outgoing == [target / changed[0].name]:
        changed[0].replace(outgoing[0])
    else:
        # The weights are largest, so they leave first and arrive last: never without their config.
        aside = _staging_path(staging, target)
        aside.mkdir()
        _move_all(
            *((entry, aside / entry.name) for entry in outgoing),
            *((entry, target / entry.name) for entry in changed),
        )
    _sync(target)


def _move_all(*moves: tuple[Path, Path]) -> None:
    with ExitStack() as undo:
        for source, destination in moves:
            undo.callback(_move_back, destination, source)
            source.rename(destination)
        undo.pop_all()


def _move_back(moved: Path, source: Path) -> None:
    if not os.path.lexists(source):
        moved.rename(source)


def _size(entry: Path) -> int:
    return entry.lstat().st_size


def _is_same(new: Path, old: Path) -> bool:
    return old.is_file() and not old.is_symlink() and filecmp.cmp(new, old, shallow=False)
