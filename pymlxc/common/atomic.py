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
from contextlib import contextmanager, suppress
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
    they are named in `obsolete`, and after a kill its files read all as they were or all as new.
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
                new = staging / "new"
                new.mkdir()
                yield new
                for entry in [*new.rglob("*"), new]:
                    _sync(entry)
                _publish(new, target, obsolete)
        finally:
            _settle(staging)
            shutil.rmtree(staging, ignore_errors=True)
        _sync(home)


def write_json(path: StrPath, value: Any) -> None:
    """Write plain values or dataclasses (see `records`) as indented UTF-8 JSON, atomically."""
    text = json.dumps(plain(value), indent=2, ensure_ascii=False) + "\n"
    with atomic_file(path) as stream:
        # Lone surrogates, as in undecodable file names, become JSON escapes.
        stream.write(text.encode("utf-8", "backslashreplace"))


def is_vacant(path: Path) -> bool:
    """Whether `path` is a killed writer's link for a file that the folder does not now hold."""
    return path.is_symlink() and not path.exists() and f"{_SUFFIX}/" in str(path.readlink())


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
            if unowned:
                _settle(folder)
                if time.time() - folder.stat().st_mtime >= after_seconds:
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


def _publish(new: Path, target: Path, obsolete: Collection[str]) -> None:
    if not target.exists():
        new.rename(target)
        return
    # The weights are largest, so where entries arrive one by one, they never lack their config.
    entries = sorted(new.iterdir(), key=_size)
    changed = [entry.name for entry in entries if not _is_same(entry, target / entry.name)]
    stale = set(obsolete).difference(entry.name for entry in entries)
    names = [*(name for name in stale if os.path.lexists(target / name)), *changed]
    replaces = any(os.path.lexists(target / name) for name in names)
    if replaces and len(names) > 1 and _switch(new.parent, names):
        _settle(new.parent)
    else:
        for name in names:
            _put(new / name, target / name)
    _sync(target)


def _switch(staging: Path, names: list[str]) -> bool:
    """Change several entries by one rename, unless the file system has no symbolic links.

    Each becomes a link through `staging/shown`, which then turns from the old files to the new.
    """
    old, shown, link = staging / "old", staging / "shown", staging / "link"
    try:
        shown.symlink_to(old.name)
    except OSError:
        return False
    old.mkdir()
    for entry in (staging.parent / name for name in names):
        try:
            os.link(entry, old / entry.name, follow_symlinks=False)
        except OSError:  # it is absent, or a folder, or there are no hard links
            if os.path.lexists(entry):
                entry.rename(old / entry.name)
        _sync(old)
        link.symlink_to(shown.relative_to(staging.parent) / entry.name)
        link.replace(entry)
    link.symlink_to("new")
    _sync(staging.parent)
    link.replace(shown)
    _sync(staging)
    return True


def _settle(staging: Path) -> None:
    """Put in place of each link that `_switch` made what it shows, which may be nothing."""
    shown = staging / "shown"
    if not shown.is_symlink():
        return
    for name in {entry.name for entry in staging.glob("*/*")}:
        entry, source = staging.parent / name, shown / name
        is_ours = entry.is_symlink() and staging.parent / entry.readlink() == source
        if is_ours or not os.path.lexists(entry):
            _put(source, entry)


def _put(source: Path, entry: Path) -> None:
    """Make `entry` what `source` is, or is not. A file replaces a file in one step."""
    if entry.is_dir() and not entry.is_symlink():
        shutil.rmtree(entry)
    elif source.is_dir() or not os.path.lexists(source):
        entry.unlink(missing_ok=True)
    if os.path.lexists(source):
        source.replace(entry)


def _size(entry: Path) -> int:
    return entry.lstat().st_size


def _is_same(new: Path, old: Path) -> bool:
    return old.is_file() and not old.is_symlink() and filecmp.cmp(new, old, shallow=False)
