"""Writes the pages' tables of settings from their declarations. Run it with `make docs`.

A table follows a line such as `<!-- settings: pymlxc.tuning.settings:LoRASettings -->`. Further
classes on that line are those whose settings another table has.
"""

import pkgutil
import re
from pathlib import Path

from pymlxc.common.settings import declared

TABLE = re.compile(r"(<!-- settings: (.*) -->\n)(\n?\|.*\n)*")


def table(config: type, *without: type) -> str:
    """A row for each setting. The command line's default follows the flag where it differs."""
    elsewhere = {name for other in without for _, name, _ in declared(other)}
    rows = ["| Field | Flag | Default | Meaning |", "|---|---|---|---|"]
    for holder, name, setting in declared(config):
        if name not in elsewhere:
            field = name if holder is config else f"{holder.__name__}.{name}"
            flag = setting.flag and f"`{setting.flag}`"
            flag += "" if setting.cli_default is None else f" ({_shown(setting.cli_default)})"
            text = setting.help[0].upper() + setting.help[1:]
            choices = (
                f" One of {_shown(list(setting.kind.choices))}." if setting.kind.choices else ""
            )
            rows.append(f"| `{field}` | {flag} | {_shown(setting.default)} | {text}.{choices} |")
    return "\n".join(rows) + "\n"


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:g}"
    if not value:
        return "none"
    return ", ".join(map(_shown, value)) if isinstance(value, list) else f"`{value!s}`"


def with_tables(page: str) -> str:
    """The page with each of its tables written anew."""
    return TABLE.sub(lambda m: f"{m[1]}\n{table(*map(pkgutil.resolve_name, m[2].split()))}", page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
