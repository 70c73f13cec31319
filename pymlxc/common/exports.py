"""`__all__` for a module that only gathers names, so that it lists each of them once.

Such a module imports `name as name`, which is how a type checker knows an export. A checker that
saw a computed `__all__` would take it for empty, so the module calls `publish` and assigns none.
"""

import re
from types import ModuleType
from typing import Any


def publish(namespace: dict[str, Any], *starred: ModuleType) -> None:
    """Export a module's public names, and after them those of the modules that it star-imports."""
    theirs = [name for module in starred for name in module.__all__]
    public = {n for n, value in namespace.items() if n[0] != "_" and type(value) is not ModuleType}
    namespace["__all__"] = sorted(public.difference(theirs), key=_place) + theirs


def _place(name: str) -> tuple[object, ...]:
    """Constants, classes, then functions, with `log2` before `log10`."""
    return not name.isupper(), [int(p) if p.isdigit() else p for p in re.split(r"(\d+)", name)]
