"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    """A feature needs a package from an extra that is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of pymlxc installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise MissingExtraError(
            f'this needs the package {missing}; install it with: pip install "pymlxc[{extra}]"',
            name=missing,
        ) from error
