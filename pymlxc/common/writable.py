"""Finding out before long work, not after it, that its result could not be saved."""

import os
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
