"""What differs between a saved run and the one that wants to continue it."""

from collections.abc import Mapping
from typing import Any

from pymlxc.common.records import plain


def check_same_run(saved: Mapping[str, Any], current: Mapping[str, Any], source: object) -> None:
    """Refuse to resume from `source` if anything that shapes the run has changed."""
    changes = describe_changes(saved, current)
    if changes:
        raise ValueError(f"cannot resume from {source}: {changes}")


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """One clause for each key whose value differs, or an empty string."""
    old, new = plain(old), plain(new)
    clauses = []
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if before == after:
            continue
        # Hashes and long lists would only bury the name.
        if max(len(str(before)), len(str(after))) > 40:
            clauses.append(f"the {name.removeprefix('the ')} changed")
        else:
            clauses.append(f"{name} was {before!r} and is now {after!r}")
    return "; ".join(clauses)
