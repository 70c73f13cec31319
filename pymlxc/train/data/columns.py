"""The user's own names for a row's keys."""

from collections.abc import Mapping

from pymlxc.train.data.keys import (
    ALL_KEYS,
    KNOWN_KEYS,
    PROMPT_KEYS,
    REASONING_KEYS,
    RESPONSE_KEYS,
    SYSTEM_KEYS,
    WHOLE_ROW_KEYS,
)
from pymlxc.train.data.record import DataError, normal_key
from pymlxc.train.data.row import Row

# A column that the user names wins over the keys that would otherwise be read in its place.
_RIVALS = (
    (RESPONSE_KEYS, {"text", "input_ids", *RESPONSE_KEYS}),
    (WHOLE_ROW_KEYS, WHOLE_ROW_KEYS | {"completion"}),
    (set(PROMPT_KEYS) - {"input"}, WHOLE_ROW_KEYS.union(PROMPT_KEYS) - {"input"}),
    (REASONING_KEYS, REASONING_KEYS),
    (SYSTEM_KEYS, SYSTEM_KEYS),
)


class Columns:
    """Renames fields by a mapping from our key to the data's column, or to "" to ignore it."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        if not isinstance(columns, Mapping) or not all(type(v) is str for v in columns.values()):
            raise TypeError(
                f"columns must be a dict such as {{'response': 'sql'}}, got {columns!r}"
            )
        names = {normal_key(key): normal_key(column) for key, column in columns.items()}
        self._sources = {key: column for key, column in names.items() if column}
        for key in self._sources.keys() - ALL_KEYS:
            raise ValueError(
                f"columns: {key!r} is not a key that is read; put our key first and the data's "
                "column second, as in prompt=question,response=sql"
            )
        #: The columns that are read under another name, or ignored.
        self.named = {*self._sources.values(), *(names.keys() - self._sources.keys())}
        self._hidden = set(self._sources).union(
            *(rivals for keys, rivals in _RIVALS if not self._sources.keys().isdisjoint(keys))
        )
        #: The names by which a header is recognised.
        self.known = KNOWN_KEYS.union(self._sources.values())

    def row(self, fields: Mapping[str, object]) -> Row:
        """A record's fields under our keys."""
        if not self.named:
            return Row(fields)
        missing = [column for column in self._sources.values() if column not in fields]
        kept = {key: value for key, value in fields.items() if key not in self.named}
        if missing and (needed := self.lacking(fields)):
            raise DataError(f"there is no column {needed[0]!r}; the row has {', '.join(fields)}")
        hidden = Row({key: kept.pop(key) for key in fields if key in self._hidden and key in kept})
        row = Row(kept | {key: fields.get(column) for key, column in self._sources.items()})
        row.passed_over += hidden.unused() + [f"the absent column {name!r}" for name in missing]
        return row

    def lacking(self, fields: Mapping[str, object]) -> list[str]:
        """The named columns that a record cannot do without, and does not have."""
        needed = (column for key, column in self._sources.items() if key in KNOWN_KEYS - {"input"})
        return [column for column in needed if column not in fields]
