"""A model's tensors in the one form that the rest of the package reads, whatever its files hold."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pymlxc import core as mx
from pymlxc.packs import experts, fp8
from pymlxc.packs.families.family import Family
from pymlxc.packs.layout import canonical_name
from pymlxc.packs.view import View
from pymlxc.packs.weights import PackWeights


class ModelWeights:
    """As `PackWeights`, with FP8 widened and, if it `stacks`, experts as mlx-lm stacks them."""

    def __init__(
        self, pack: PackWeights, family: Family, config: Mapping[str, Any], stacks: bool = True
    ) -> None:
        views = {
            name: View(spec, pack.file_of[name], partial(pack.read, name))
            for name, spec in pack.specs.items()
        }
        views = fp8.widened(views, pack.fp8, config)
        self._views = experts.stacked(views, family.experts) if stacks else views
        # The stored tensors that the stacks are made from.
        self.restacked = frozenset(map(canonical_name, views.keys() - self._views.keys()))
        self.files = pack.files
        self.specs = {name: view.spec for name, view in self._views.items()}
        self.file_of = {name: view.file for name, view in self._views.items()}

    def read(self, name: str) -> mx.Array:
        """Read and evaluate one tensor. Nothing keeps it but the caller."""
        array = self._views[name].read()
        mx.eval(array)
        return array
