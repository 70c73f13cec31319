"""The one atomic writer: after a failure or a kill, a path holds its old content or its new."""

import ctypes
import fcntl
import glob
import itertools
import json
import os
import secrets
import shutil
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from errno import EISDIR, ENOTDIR, ENOTSUP
from pathlib import Path
from typing import Any, BinaryIO

from pymlxc.common.records import StrPath, plain

_SUFFIX = ".partial"
_ABANDONED_AFTER_SECONDS = 60
# Swapping a folder in one step costs a hard link for each entry that it already holds.
_MAX_MIRRORED_ENTRIES = 5000
_AT_FDCWD = -100
_SWAP_FLAG = 2  # RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS


@contextmanager
def atomic_file(path: StrPath, mode: int = 0o644) -> Iterator[BinaryIO]:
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

    Entries already in `path` stay, unless they are replaced or named in `obsolete`. Where the
    system cannot swap an existing folder (a mount point, NFS), the finished entries are renamed
    into it one after another, the largest last.
    """
    target = Path(os.path.realpath(path))
    can_rename = os.access(target.parent, os.W_OK) and not os.path.ismount(target)
    home = target if target.is_dir() and not can_rename else target.parent
    staging = _staging_path(home, target)
    with _reported_as(Path(path), staging):
        if target.exists():
            _make_folder(target)
        _make_folder(home)
        _remove_abandoned(home, target)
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


def write_json(path: StrPath, value: Any, mode: int = 0o644) -> None:
    """Write plain values or dataclasses (see `records`) as indented UTF-8 JSON, atomically."""
    text = json.dumps(plain(value), indent=2, ensure_ascii=False) + "\n"
    with atomic_file(path, mode) as stream:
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


def _remove_abandoned(home: Path, target: Path) -> None:
    """Free the space that killed writers of the same target left behind."""
    pattern = glob.escape(_staging_prefix(target)) + "[0-9a-f]" * 8 + _SUFFIX
    for folder in home.glob(pattern):
        with suppress(OSError), _locked(folder) as unowned:
            if unowned and time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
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
    entries = sorted(staging.iterdir(), key=lambda entry: entry.lstat().st_size)
    names = [entry.name for entry in entries]
    stale = set(obsolete).difference(names)
    if not _swap_in(staging, target, names, stale):
        for name in stale:
            _remove(target / name)
        for name in names:
            if (staging / name).is_dir():
                _remove(target / name)
            (staging / name).replace(target / name)
    _sync(target)


def _swap_in(staging: Path, target: Path, names: list[str], stale: set[str]) -> bool:
    """Change all of `names` in `target` in one step; False where that cannot be done.

    The staging folder, completed with links to what stays, stands in for the original while that
    is updated. The original then returns, so it keeps its permissions and its place as some
    shell's working directory.
    """
    beyond_limit = itertools.islice(target.rglob("*"), _MAX_MIRRORED_ENTRIES, None)
    if staging.parent == target or next(beyond_limit, None):
        return False
    with _locked(target):
        try:
            for name in set(os.listdir(target)).difference(names, stale):
                _link(target / name, staging / name)
            _swap(staging, target)
        except OSError:
            return False
        # The new content is published. If the original cannot follow, the stand-in stays.
        with suppress(OSError):
            for name in (*stale, *names):
                _remove(staging / name)
            for name in names:
                _link(target / name, staging / name)
            _swap(staging, target)
    return True


def _link(source: Path, link: Path) -> None:
    if source.is_symlink():
        link.symlink_to(source.readlink())
    elif source.is_dir():
        shutil.copytree(source, link, symlinks=True, copy_function=os.link)
    else:
        os.link(source, link)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _swap(first: Path, second: Path) -> None:
    """Exchange two paths in one system call, which the os module does not offer."""
    libc = ctypes.CDLL(None, use_errno=True)
    swap = getattr(libc, "renamex_np" if sys.platform == "darwin" else "renameat2", None)
    if swap is None:
        raise OSError(ENOTSUP, os.strerror(ENOTSUP))
    base = () if sys.platform == "darwin" else (_AT_FDCWD,)
    if swap(*base, bytes(first), *base, bytes(second), _SWAP_FLAG):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
