"""Updates for a matrix [vocabulary, features], as an embedding or as an output head."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array, DType, indexing
from pymlxc.nn.linear import Embedding, Linear
from pymlxc.nn.lora import LoRALinear, dropped, kept_share, working_dtype

Table = TypeVar("Table", Embedding, Linear)
_ROWS_FOR_A_MEAN = 8192


class TokenRows:
    """`rows` take the place of the table's rows `ids`, or without ids, of all of them."""

    is_random = False

    def __init__(self, base: Embedding | Linear, ids: list[int] | None, rows: Array) -> None:
        self.base, self.ids, self.rows = base, ids, rows
        if ids is not None:
            places = np.full(base.out_features, -1, np.int32)
            places[ids] = np.arange(len(ids))
            self._places, self._ids = mx.array(places), mx.array(np.array(ids, np.int32))

    def apply(self, site: Embedding | Linear, /, *inputs: Any) -> Array:
        if isinstance(site, Embedding):
            return self._look_up(site, *inputs)
        if self.ids is None:
            return Linear(self.rows).base_forward(*inputs)
        logits, own = site.base_forward(*inputs), Linear(self.rows).base_forward(*inputs)
        return mx.put_along_axis(logits, mx.broadcast_to(self._ids, own.shape), own, -1)

    def parameters(self) -> dict[str, Array]:
        return {"rows": self.rows}

    def set_params(self, rows: Array) -> None:
        self.rows = rows

    def merged(self, weight: Array) -> Array:
        rows = self.rows.astype(DType.FLOAT32)
        if self.ids is None:
            return rows
        return mx.put_along_axis(weight, mx.broadcast_to(self._ids[:, None], rows.shape), rows, 0)

    def _look_up(self, site: Embedding, ids: Array, dtype: DType | None = None) -> Array:
        if self.ids is None:
            return Embedding(self.rows).base_forward(ids, dtype)
        others, places = site.base_forward(ids, dtype), mx.take(self._places, ids, 0)
        own = indexing.take_rows(self.rows, mx.maximum(places, 0)).astype(others.dtype)
        return mx.where(places[..., None] >= 0, own, others)


@dataclasses.dataclass(eq=False, repr=False)
class LoRATable(LoRALinear):
    """`scale * b @ a` added to a table, after any of its `rows` were replaced."""

    rows: TokenRows | None = None

    def forward(self, input: Array) -> Array:
        return self.apply(self.base, input)

    def apply(self, site: Embedding | Linear, /, *inputs: Any) -> Array:
        output = self.rows.apply(site, *inputs) if self.rows else site.base_forward(*inputs)
        dtype = working_dtype(output.dtype)
        a, b = self.a.astype(dtype), self.b.astype(dtype)
        if isinstance(site, Embedding):
            change = (indexing.take_rows(b, inputs[0]) * self.scale) @ a
        else:
            change = (dropped(inputs[0].astype(dtype), kept_share(self)) @ a.T * self.scale) @ b.T
        return (output + change).astype(output.dtype)

    def merged(self, weight: Array) -> Array:
        return super().merged(self.rows.merged(weight) if self.rows else weight)


def rows_of(table: Embedding | Linear, ids: Sequence[int] | None) -> Array:
    """A table's own rows in float32, or without ids all of them."""
    if ids is None:
        return table.dense_weight()
    chosen = mx.array(np.array(ids, np.int32))
    parts = {name: mx.take(part, chosen, 0) for name, part in table.parameters().items()}
    return dataclasses.replace(table, **parts).dense_weight()  # type: ignore[arg-type]


def resized(table: Table, count: int) -> Table:
    """The table with `count` rows. New ones are the mean of an even sample of the old."""
    old = table.out_features
    parts = {name: part[: min(count, old)] for name, part in table.parameters().items()}
    if count > old:
        mean = mx.mean(rows_of(table, range(0, old, -(-old // _ROWS_FOR_A_MEAN))), 0)[None]
        layout = table.group_size, table.bits, table.mode
        new = [mean] if table.scales is None else mx.quantize(mean, *layout)
        for (name, part), row in zip(parts.items(), new, strict=True):
            parts[name] = mx.concatenate([part, mx.repeat(row.astype(part.dtype), count - old, 0)])
    return dataclasses.replace(table, **parts)  # type: ignore[arg-type]
