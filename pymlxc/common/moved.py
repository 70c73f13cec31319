"""Released import paths whose names now live in `pymlxc.api`, which imports their old homes."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

NEW_HOMES = {
    "pymlxc.models": "pymlxc.api.models",
    "pymlxc.train.data": "pymlxc.api.data",
    "pymlxc.train.distill": "pymlxc.api.distill",
    "pymlxc.train.eval": "pymlxc.api.eval",
    "pymlxc.train.grpo": "pymlxc.api.grpo",
    "pymlxc.train.loop.trainer": "pymlxc.api.training",
    "pymlxc.train.sft": "pymlxc.api.sft",
}


def forwarder(old: str) -> Callable[[str], Any]:
    """The `__getattr__` of the module `old`. It imports the new home when a name is first used."""

    def find(name: str) -> Any:
        # `from package import submodule` asks here first, perhaps while the new home is loading.
        submodules = pkgutil.iter_modules(vars(sys.modules[old]).get("__path__", ()))
        if name == "__all__" or not (name[0] == "_" or name in (m.name for m in submodules)):
            home = importlib.import_module(NEW_HOMES[old])
            if name in ("__all__", *home.__all__):
                return getattr(home, name)
        raise AttributeError(f"module {old!r} has no attribute {name!r}")

    return find
