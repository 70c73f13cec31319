"""A LoRA adapter: its layers, its parameters, and its life from attaching to merging."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from pymlxc import core as mx
from pymlxc.common.changes import check_same_run
from pymlxc.common.records import StrPath
from pymlxc.core import Array, DType
from pymlxc.core.dtype import float_dtype
from pymlxc.models.decoder import Decoder
from pymlxc.nn.dora import DoRALinear
from pymlxc.nn.lora import LoRALinear, working_dtype
from pymlxc.nn.site import Site
from pymlxc.nn.tables import TokenRows
from pymlxc.packs.adapters.files import USUAL_FORMAT, read_adapter, write_adapter
from pymlxc.packs.adapters.weights import AdapterWeights, Rows
from pymlxc.packs.layout import HEAD, TABLE
from pymlxc.tuning.settings import LoRASettings
from pymlxc.tuning.tokens import base_tables, resize
from pymlxc.tuning.trainable import Reference, Trainable, digest
from pymlxc.tuning.updates import TableChanges, saved_updates

_SAMPLED_WEIGHTS = 16


class LoRA(Trainable):
    """`LoRALinear` layers for one model, by names such as `model.layers.0.self_attn.q_proj`."""

    def __init__(
        self,
        layers: dict[str, LoRALinear],
        model: Decoder,
        settings: LoRASettings,
        tables: TableChanges | None = None,
    ) -> None:
        self.layers, self.model, self._settings = layers, model, settings
        self._tables = tables or TableChanges(carried=getattr(model, "merged_carried", {}))
        self.carried = self._tables.carried
        self._base_tables = model.tables() if isinstance(model, Decoder) else None
        self._is_new = self._was_unloaded = self._is_disabled = False

    def settings(self) -> LoRASettings:
        """The adapter's shape."""
        return self._settings

    def sorted_names(self) -> list[str]:
        """The layers' names in byte order, which is the order of the parameters."""
        return sorted(self.layers)

    def parameters(self) -> dict[str, Array]:
        """A [rank, in], B [out, rank] and any magnitudes of each layer, and then tokens' rows."""
        return {
            f"{name}.{part}": array
            for name, update in self._updates()
            for part, array in update.parameters().items()
        }

    def values(self) -> list[Array]:
        return [array for _, update in self._updates() for array in update.parameters().values()]

    def _install(self, params: Mapping[str, Array]) -> None:
        values = iter(params.values())
        for _, update in self._updates():
            if type(update) is LoRALinear:  # Checking its shapes again would slow every step.
                update.a, update.b = next(values), next(values)
            else:
                update.set_params(*(next(values) for _ in update.parameters()))

    def assign(self, params: Sequence[Array]) -> None:
        super().assign(params)
        self._is_new = False

    def penalty(self) -> float:
        return self.settings().lambda_

    def working_dtype(self) -> DType:
        # In 16 bits, DoRA's magnitudes would be off by more than a step moves them.
        return mx.DTYPE_FLOAT32 if self._magnitudes() else working_dtype(self.model.dtype)

    def attach(self) -> None:
        """Put the layers on the model."""
        self._was_unloaded = False
        if isinstance(self.model, Decoder):
            self._base_tables = self.model.tables()
            resize(self.model, self._tables.vocab_size or self.model.config.vocab_size)
            self.model.use_carried(self.carried)
        self._switch(True)

    def unload(self) -> None:
        """Take the adapter off its model, which is then as it was before."""
        self._switch(False)
        if self._base_tables and not self._was_unloaded:
            self.model.use_carried(self.model.merged_carried)
            if self._tables.vocab_size:
                self.model.set_tables(*self._base_tables)
        self._was_unloaded = True

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Within the block, the model computes as if it had no adapter."""
        active = [(site, update) for site, update in self._slots() if site.lora is update]
        was_disabled, self._is_disabled = self._is_disabled, True
        try:
            self._switch(False)
            yield
        finally:
            self._is_disabled = was_disabled
            if not self._was_unloaded:  # it may have been unloaded or merged meanwhile
                for site, update in active:
                    site.lora = update

    def origin_for(self, reference: Reference) -> list[Array]:
        return self.values() if reference == "start" and not self._is_new else []

    def reference(self) -> AbstractContextManager[object]:
        return super().reference() if self.origin else self.disabled()

    def merge(self, dtype: DType | str = mx.DTYPE_FLOAT32) -> None:
        """Add `scale * B @ A` to each base weight in float32, and leave the adapter empty.

        The changed layers become dense in `dtype`. 16 bits would round a small update away.
        """
        dtype = float_dtype("dtype", dtype)
        if not self.layers:
            return
        if self._was_unloaded:
            raise ValueError("cannot merge an adapter that is no longer on its model")
        self._switch(True)
        updates, follows = self._outermost(), self._tables.head_follows
        with mx.using_device(self.model.device if self._base_tables else mx.default_device()):
            for update in updates.values():
                update.base.merge(dtype)
        self._switch(False)
        if self._base_tables:
            self.model.merged_carried = self.carried
            self.model.name = ""  # No file holds these weights.
            if TABLE in updates or HEAD in updates:
                self.model.set_tables(self.model.embedding, None if follows else self.model.head)
        self.layers.clear()
        self._tables = TableChanges()
        self.unload()

    def weights(self) -> AdapterWeights:
        """The matrices and scales, apart from any model."""
        if not self.layers:
            raise ValueError("the adapter is empty: it was merged into its model")
        settings, tables, model = self.settings(), self._tables, self._base_tables and self.model
        return AdapterWeights(
            pairs={name: (layer.a, layer.b) for name, layer in self.layers.items()},
            scales={name: layer.scale for name, layer in self.layers.items()},
            rank=settings.rank,
            alpha=settings.effective_alpha(),
            dropout=settings.dropout,
            multimodal=bool(model and model.config.family.is_nested(model.config.raw)),
            base_model=model.name if model else "",
            carried=self.carried,
            rank_stabilised=settings.rslora,
            magnitudes=self._magnitudes(),
            rows={name: Rows(each.ids, each.rows) for name, each in tables.rows.items()},
            vocab_size=tables.vocab_size,
            head_follows=tables.head_follows,
            base_is_tied=self._base_tables is not None and self._base_tables[1] is None,
        )

    def save(self, path: StrPath, format: str = USUAL_FORMAT) -> None:
        """Write the adapter as `go-mlx`, `mlx-lm`, `peft` or `pymlxc` does, to a folder or a file.

        Without `format`, an adapter that go-mlx's cannot hold is written in pymlxc's.
        """
        depth = self.model.num_layers() if self._base_tables else None
        tables = self._base_tables and base_tables(*self._base_tables)
        write_adapter(path, self.weights(), format, depth, tables=tables)

    def read(self, path: Path) -> list[Array]:
        with off_its_model(self):
            layers, tables = saved_updates(self.model, read_adapter(path))
            saved = LoRA(layers, self.model, self._settings, tables)
        if list(saved.parameters()) != list(self.parameters()):
            raise ValueError(
                f"cannot resume from {path}: it adapts other layers than this run does"
            )
        for (name, theirs), (_, ours) in zip(saved._updates(), self._updates(), strict=True):
            check_same_run(_outline(theirs), _outline(ours), f"{path} ({name})")
        return [
            new.astype(old.dtype) for new, old in zip(saved.values(), self.values(), strict=True)
        ]

    def identity(self) -> dict[str, Any]:
        names, config = self.sorted_names(), self.model.config
        layers = [self.layers[name] for name in names]
        shape = (config.architecture, config.vocab_size, config.num_layers, config.hidden_size)
        corners = [
            layer.base.weight[(0,) * (layer.a.ndim - 1)][:_SAMPLED_WEIGHTS] for layer in layers
        ]
        sample = mx.concatenate([corner.astype(mx.DTYPE_FLOAT32) for corner in corners], 0)
        rows = {name: each.ids for name, each in self._tables.rows.items()}
        return {
            "model": hashlib.sha256(repr(shape).encode() + sample.numpy().tobytes()).hexdigest(),
            "LoRA targets": digest(" ".join(names)),
            "rank": max(layer.rank for layer in layers),
            "alpha": max(layer.alpha for layer in layers),
            "dropout": max(layer.dropout for layer in layers),
            "lambda": self.penalty(),
            "LoRA dtype": str(layers[0].a.dtype),
            # None is what a checkpoint from before these keys counts as having.
            "tuning": "dora" if self._magnitudes() else None,
            "trained tokens": digest(repr(rows)) if rows else None,
        }

    def facts(self) -> dict[str, object]:
        shape = {k: v for k, v in self.identity().items() if k in ("rank", "alpha", "dropout")}
        targets = sorted({name.rpartition(".")[2] for name in self.layers})
        tuning = "dora" if self._magnitudes() else "lora"
        return super().facts() | shape | {"tuning": tuning, "targets": targets}

    def _updates(self) -> list[tuple[str, LoRALinear | TokenRows]]:
        return [*sorted(self.layers.items()), *sorted(self._tables.rows.items())]

    def _outermost(self) -> dict[str, LoRALinear | TokenRows]:
        """What goes in each site's slot. LoRA on a table takes in any rows of that table."""
        return {**self._tables.rows, **self.layers}

    def _slots(self) -> list[tuple[Site, LoRALinear | TokenRows]]:
        updates = self._outermost()
        head = [(self.model.head, updates[TABLE])] if self._tables.head_follows else []
        return [*((update.base, update) for update in updates.values()), *head]

    def _magnitudes(self) -> dict[str, Array]:
        layers = self.layers.items()
        return {name: layer.magnitude for name, layer in layers if isinstance(layer, DoRALinear)}

    def _switch(self, on: bool) -> None:
        for site, update in self._slots():
            if on or site.lora is update:
                site.lora = update if on else None


@contextmanager
def off_its_model(adapter: LoRA | None) -> Iterator[None]:
    """Within the block, the model has its own vocabulary too."""
    if adapter is not None:
        adapter.unload()
    try:
        yield
    finally:
        if adapter is not None:
            adapter.attach()


def _outline(update: LoRALinear | TokenRows) -> dict[str, object]:
    shapes = {"shapes": [array.shape for array in update.parameters().values()]}
    if isinstance(update, TokenRows):
        return shapes | {"tokens": update.ids}
    return shapes | {"scale": round(update.scale, 6)}
