"""Finding out before long work, not after it, that its result could not be saved."""

import os
from collections.abc import Callable
from pathlib import Path

from pymlxc.common.records import StrPath


def check_writable(folder: StrPath) -> None:
    """Raise unless files could be made in `folder`, which need not exist yet."""
    target = Path(folder).absolute()
    nearest = next(path for path in (target, *target.parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write into {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write into {folder}: {nearest} is not writable")


def check_replaceable(
    flag: str, path: Path, earlier: str, is_earlier: Callable[[Path], bool]
) -> None:
    """Allow an earlier output or an empty file, but not the data, a model's file or /dev/stdout."""
    if path.is_dir():
        raise IsADirectoryError(f"{flag} needs the name of a file, and {path} is a folder")
    is_plain = path.is_file() and not path.is_symlink()
    if path.exists() and not (is_plain and (not path.stat().st_size or is_earlier(path))):
        raise FileExistsError(f"{flag} would overwrite {path}, which is not {earlier}")
    check_writable(path.parent)
