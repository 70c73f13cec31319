"""Which adapters a model's weights already hold, so that none is added twice unnoticed."""

import hashlib
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pymlxc.common.records import read_json
from pymlxc.packs.adapters.weights import AdapterWeights, wide
from pymlxc.packs.layout import FUSE_PROVENANCE_FILE, FUSED_ADAPTERS_KEY
from pymlxc.packs.source import Floats

VERSION = 1
_PROBES = 16
# Casting an adapter to bfloat16 moves its sketch by a fifth of this.
_SAME_WITHIN = 0.02


class AlreadyFusedWarning(UserWarning):
    """An adapter was applied to a model whose weights already hold it."""


class FusedAdapter(NamedTuple):
    """`hash` identifies an adapter's files, and `sketch` its update. Either may be empty."""

    name: str
    hash: str
    sketch: tuple[float, ...] = ()

    def is_same(self, other: "FusedAdapter") -> bool:
        """Whether the two add the same to a model. One that adds nothing equals none."""
        if not len(self.sketch) == len(other.sketch) == _PROBES:
            return bool(self.hash) and self.hash == other.hash
        distance = np.linalg.norm(np.subtract(self.sketch, other.sketch))
        return bool(distance < _SAME_WITHIN * np.linalg.norm(self.sketch))


def sketch(weights: AdapterWeights) -> tuple[float, ...]:
    """A few sums of the update's entries under fixed random signs, for an adapter that is fitted.

    They depend on `scale * B @ A` alone, and so not on the format, the padding or the dtype.
    """
    sums = np.zeros(_PROBES)
    for key, (a, b) in weights.pairs.items():
        right = wide(a) @ _signs(f"{key} in", a.dim(-1))
        left = wide(b).swapaxes(-1, -2) @ _signs(f"{key} out", *b.shape[:-1])
        sums += weights.scales[key] * (left * right).reshape(-1, _PROBES).sum(0)
    return tuple(float(f"{value:.6g}") for value in sums)


def fused_adapters(root: Path, config: Mapping[str, Any]) -> list[FusedAdapter]:
    """The adapters in the model at `root`, by its config or else by an older provenance file."""
    try:
        if (record := config.get(FUSED_ADAPTERS_KEY)) is None:
            return _from_provenance(root)
        if record["version"] != VERSION:
            raise ValueError
        return [
            FusedAdapter(str(each["name"]), str(each["hash"]), tuple(map(float, each["sketch"])))
            for each in record["adapters"]
        ]
    except (KeyError, TypeError, ValueError):
        warnings.warn(
            f"{FUSED_ADAPTERS_KEY} in {root} is damaged or from a newer pymlxc, so an adapter that "
            "is already fused into this model will not be noticed",
            stacklevel=2,
        )
        return []


def as_config(adapters: Iterable[FusedAdapter]) -> dict[str, Any]:
    """What config.json gains for these adapters, which is nothing for none."""
    listed = [each._asdict() | {"sketch": list(each.sketch)} for each in dict.fromkeys(adapters)]
    return {FUSED_ADAPTERS_KEY: {"version": VERSION, "adapters": listed}} if listed else {}


def warn_if_held(adapter: FusedAdapter, held: Iterable[FusedAdapter], model: object) -> None:
    """Say so if `adapter` is among those that the `model` holds."""
    if same := next(filter(adapter.is_same, held), None):
        alias = f" (as {same.name!r})" if same.name not in ("", adapter.name) else ""
        warnings.warn(
            f"the adapter {adapter.name!r} is already fused into {model}{alias}, so its update now "
            "counts twice; use this model without the adapter, or the adapter with its base model",
            AlreadyFusedWarning,
            stacklevel=4,
        )


def _from_provenance(root: Path) -> list[FusedAdapter]:
    """go-mlx and pymlxc 0.1 record only the hash of the adapter's files."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        adapter = read_json(root / FUSE_PROVENANCE_FILE)["adapter"]
        return [FusedAdapter(hash=str(adapter["hash"]), name=str(adapter.get("name", "")))]
    return []


def _signs(seed: str, *shape: int) -> Floats:
    """[*shape, probes] of 1 and -1, from a hash, since NumPy's generators may change."""
    data = hashlib.shake_128(seed.encode()).digest(int(np.prod(shape)) * _PROBES // 8)
    bits = np.unpackbits(np.frombuffer(data, np.uint8)).reshape(*shape, _PROBES)
    return bits.astype(np.float32) * 2 - 1
