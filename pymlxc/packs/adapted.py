"""A model on disk as it is with an adapter, in float32 and a few rows at a time."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymlxc.common.records import StrPath
from pymlxc.core.tensorfile import TensorSpec
from pymlxc.packs import lineage
from pymlxc.packs.adapters.files import inspect_lora_adapter, read_adapter
from pymlxc.packs.adapters.tables import BaseTables, fitted
from pymlxc.packs.layout import HEAD, TABLE, TABLES, canonical_name
from pymlxc.packs.source import DenseTensor, Floats, SourceModel

# Where the loss begins to show it; docs/export.md has the measurements.
LOW_SHARE = 0.6


class Adaptation:
    """Which tensors of a model an adapter changes, and to what."""

    def __init__(self, model_path: StrPath, adapter_path: StrPath) -> None:
        weights, self.info = read_adapter(adapter_path), inspect_lora_adapter(adapter_path)
        self.source = source = SourceModel(model_path)
        self.adapter = adapter = fitted(weights, BaseTables.of(source), source.layer_shapes())
        keys = {*adapter.arrays(), *(TABLES if adapter.vocab_size else ())}
        self.unties = bool(adapter.base_is_tied and adapter.changes_tables)
        self.unties &= not adapter.head_follows
        stored = {key: source.stored_names.get(f"{key}.weight") for key in (*keys, *TABLES)}
        # Each changed tensor with its layer. A stored head that is tied counts as the table.
        self.layers = {name: key for key in keys if (name := stored[key])}
        if adapter.head_follows and (name := stored[HEAD]):
            self.layers[name] = TABLE
        self.origins = {}  # of tensors that the source lacks
        if self.unties and not stored[HEAD] and (table := stored[TABLE]):
            self.layers[source.head_name], self.origins[source.head_name] = HEAD, table

        own = lineage.FusedAdapter(self.info.name, self.info.hash, lineage.sketch(adapter))
        held = lineage.fused_adapters(source.root, source.raw_config)
        lineage.warn_if_held(own, held, model_path)
        self.fused = [*held, own]

    def spec(self, name: str) -> TensorSpec:
        """A changed tensor's shape, and the dtype that it is stored in."""
        base = self.source.specs[self.origins.get(name, name)]
        count, *others = base.shape
        if self.layers[name] in TABLES:
            count = self.adapter.vocab_size or count
        return TensorSpec(base.dtype, (count, *others))

    def blocks(self, name: str) -> Iterator[tuple[Floats, Floats]]:
        """Consecutive rows of a changed tensor: the base's, and what the adapter adds to them."""
        tensor = self.source.load(self.origins.get(name, name))
        row = 0
        for base in _with_row_count(tensor, math.prod(self.spec(name).shape[:-1])):
            yield base, self.adapter.change(self.layers[name], base, row)
            row += len(base)

    def config_changes(self) -> dict[str, Any]:
        """What differs in config.json."""
        size = self.adapter.vocab_size
        return ({"vocab_size": size} if size else {}) | (
            {"tie_word_embeddings": False} if self.unties else {}
        )


class AdaptedModel(SourceModel):
    """Reads as the fused model would, had it been written in float32."""

    def __init__(self, adaptation: Adaptation) -> None:
        base, changed = adaptation.source, adaptation.layers
        vars(self).update(vars(base))
        self._adaptation = adaptation
        self.has_own_head = base.has_own_head or adaptation.unties
        self.config = replace(base.config, **adaptation.config_changes())
        self.specs = base.specs | {name: adaptation.spec(name) for name in changed}
        self.stored_names = {canonical_name(name): name for name in self.specs}
        self.quantized = {name: own for name, own in base.quantized.items() if name not in changed}

    def load(self, name: str) -> DenseTensor:
        if name not in self._adaptation.layers:
            return super().load(name)
        return _AdaptedTensor(tuple(self.specs[name].shape), [], None, self._adaptation, name)


@dataclass(frozen=True)
class _AdaptedTensor(DenseTensor):
    adaptation: Any = None
    name: str = ""

    def chunks(self) -> Iterator[Floats]:
        return (base + update for base, update in self.adaptation.blocks(self.name))


@dataclass
class Rounding:
    """Sums that tell what writing did to an update."""

    update: float = 0.0  # |update|^2
    error: float = 0.0  # |written - base - update|^2
    along: float = 0.0  # (written - base) . update

    def add(self, base: Floats, update: Floats, written: Floats) -> None:
        """Count some rows."""
        change = written - base
        self.update += _dot(update, update)
        self.error += _dot(change - update, change - update)
        self.along += _dot(change, update)

    def __add__(self, other: "Rounding") -> "Rounding":
        return Rounding(*(a + vars(other)[name] for name, a in vars(self).items()))

    @property
    def survival(self) -> float:
        """1 for no error at all, and 0 for one as large as the update."""
        return max(1 - self.error / self.update, 0.0) if self.update else 1.0

    @property
    def kept(self) -> float:
        """How far the weights moved in the update's direction, as a share of it.

        Unlike `survival`, it passes over noise in other directions, which hardly moves the loss.
        """
        return min(max(self.along / self.update, 0.0), 1.0) if self.update else 1.0

    def warn_if_lost(self, remedy: str) -> None:
        """Say so if rounding took back much of the update."""
        if self.kept < LOW_SHARE:
            warnings.warn(
                f"only {self.kept:.0%} of the adapter's update survived rounding, which may undo "
                f"part of what was learnt; {remedy}, or keep the adapter separate. --check FILE "
                "measures the effect on your rows",
                stacklevel=3,
            )


def _dot(a: Floats, b: Floats) -> float:
    return float(np.multiply(a, b, dtype=np.float64).sum())


def _with_row_count(tensor: DenseTensor, count: int) -> Iterator[Floats]:
    """The tensor's rows, cut at `count` or followed by zeros."""
    for block in tensor.chunks():
        if count > 0:
            yield block[:count]
        count -= len(block)
    if count > 0:
        yield np.zeros((count, tensor.shape[-1]), np.float32)
