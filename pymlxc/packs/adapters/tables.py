"""What an adapter does to a model's embedding table and output head, once the model is known."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymlxc import core as mx
from pymlxc.packs.adapters.experts import as_stacks
from pymlxc.packs.adapters.weights import AdapterWeights, Rows, wide
from pymlxc.packs.layout import HEAD, TABLE, TABLES
from pymlxc.packs.source import Floats, SourceModel


class BaseTables(NamedTuple):
    """A model's table and head. `read` gives either's values, by its layer's name."""

    shape: tuple[int, ...]
    is_tied: bool
    read: Callable[[str], Floats]

    @classmethod
    def of(cls, source: SourceModel) -> "BaseTables":
        """Those of a model on disk."""
        names = {key: source.stored_names.get(f"{key}.weight", "") for key in TABLES}
        is_tied = f"{HEAD}.weight" not in source.needed_shapes()
        shape = source.shapes().get(f"{TABLE}.weight", (0, 0))
        return cls(shape, is_tied, lambda key: source.load(names[key] or names[TABLE]).whole())


def fitted(
    weights: AdapterWeights, base: BaseTables, shapes: Mapping[str, tuple[int, ...]]
) -> AdapterWeights:
    """The adapter as it acts on a model, whose other layers have `shapes`, if it fits that.

    It then has no `saved_tables`, and lists a tied head only where that differs from the table.
    """
    weights = as_stacks(weights, shapes)
    if weights.changes_tables:
        weights = _with_rows_settled(weights, base)
        weights = _tied(weights) if base.is_tied else _untied(weights)
        for key in TABLES[: 1 if weights.head_follows else 2]:
            _check_rows(key, weights, base)
    shape = (weights.vocab_size or base.shape[0], *base.shape[1:])
    weights.check_fits({**shapes, **dict.fromkeys(TABLES, shape)})
    return weights


def whole_table(weights: AdapterWeights, key: str, base: BaseTables) -> mx.Array:
    """The table with the adapter's rows in it, as it lies under any LoRA pair."""
    table = with_row_count(base.read(key), weights.vocab_size or base.shape[0])
    return mx.from_numpy(weights.rows[key].put_in(table, 0))


def with_row_count(table: Floats, count: int) -> Floats:
    """A copy that is cut, or lengthened with zeros."""
    return np.pad(table[:count], ((0, max(count - len(table), 0)), (0, 0)))


def _with_rows_settled(weights: AdapterWeights, base: BaseTables) -> AdapterWeights:
    rows, saved = dict(weights.rows), dict(weights.saved_tables)
    if base.is_tied and saved:  # PEFT loads either of them into the one tensor
        keys = TABLES[: 1 if weights.head_follows else 2]
        saved = dict.fromkeys(keys, saved[TABLE if TABLE in saved else HEAD])
    for key, table in saved.items():
        if changed := _changed_rows(key, table, base, rows.get(key)):
            rows[key] = changed
    whole = [*saved.values(), *(each.values for each in rows.values() if each.ids is None)]
    needed = max([base.shape[0], *(max(each.ids) + 1 for each in rows.values() if each.ids)])
    size = weights.vocab_size or (len(whole[0]) if whole else needed)
    return replace(weights, rows=rows, saved_tables={}, vocab_size=size * (size != base.shape[0]))


def _changed_rows(key: str, table: mx.Array, base: BaseTables, own: Rows | None) -> Rows | None:
    """PEFT saves whole tables in case they were resized. Only what differs is of the adapter."""
    if table.shape[1:] != base.shape[1:]:
        raise ValueError(
            f"the adapter is for a model of another shape: {key} is {list(base.shape)} "
            f"but the adapter's is {list(table.shape)}"
        )
    values = own.put_in(wide(table), 0) if own else wide(table)
    differs = (values != with_row_count(base.read(key), len(values))).any(1)
    differs[base.shape[0] :] = True
    differs[own.ids or [] if own else []] = True
    if differs.mean() > 0.5:
        return Rows(None, mx.from_numpy(values))
    ids = np.flatnonzero(differs)
    return Rows(ids.tolist(), mx.from_numpy(values[ids])) if len(ids) else None


def _tied(weights: AdapterWeights) -> AdapterWeights:
    table, head = (_change(weights, key) for key in TABLES)
    if table and len(table) == len(head) and all(map(np.array_equal, table, head)):
        weights = replace(weights.without(HEAD), head_follows=True)
    elif head and weights.head_follows:
        raise ValueError(f"the adapter changes {HEAD} both alone and through the tied table")
    return replace(weights, base_is_tied=True)


def _untied(weights: AdapterWeights) -> AdapterWeights:
    if weights.head_follows and weights.base_is_tied:
        raise ValueError(f"the adapter is for a model whose {HEAD} is tied to its table")
    return replace(weights, head_follows=False, base_is_tied=False)


def _change(weights: AdapterWeights, key: str) -> list[Floats]:
    arrays = [*weights.pairs.get(key, ())]
    numbers = [weights.scales[key]] if arrays else []
    if key in weights.magnitudes:
        arrays.append(weights.magnitudes[key])
    if rows := weights.rows.get(key):
        arrays.append(rows.values)
        numbers += rows.ids or []
    return [np.array(numbers, np.float32), *map(wide, arrays)] if arrays else []


def _check_rows(key: str, weights: AdapterWeights, base: BaseTables) -> None:
    size, rows = weights.vocab_size or base.shape[0], weights.rows.get(key)
    if rows and key in weights.magnitudes:
        raise ValueError(f"the adapter has both DoRA and new rows for {key}")
    ids = [] if rows is None else range(size) if rows.ids is None else rows.ids
    if rows and (rows.values.shape != (len(ids), base.shape[1]) or max(ids) >= size):
        raise ValueError(
            f"the adapter is for a model of another shape: {key} is {[size, base.shape[1]]} "
            f"but its new rows are {list(rows.values.shape)}, up to token {max(ids)}"
        )
    if len({index for index in ids if index >= base.shape[0]}) < size - base.shape[0]:
        raise ValueError(
            f"the adapter is for a vocabulary of {size}, not the model's {base.shape[0]}, "
            f"and lacks rows of {key} for the new tokens"
        )
