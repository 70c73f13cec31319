"""What the trainer needs of the thing that it trains."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from pymlxc.common.records import StrPath
from pymlxc.core import Array, DType
from pymlxc.core.arrays import shapes_of
from pymlxc.models.decoder import Decoder
from pymlxc.packs.tokenizer_files import TokenizerFiles

#: The model that a loss compares with: none, that without any adapter, or that at the run's start.
Reference = Literal["", "base", "start"]


class Trainable(ABC):
    """Named parameters that take part in `model`. Lists of them follow `parameters()`' order."""

    model: Decoder
    carried: TokenizerFiles = MappingProxyType({})  # the tokenizer files that are saved with it
    origin: Sequence[Array] = ()  # the reference's values, which the trainer sets and checkpoints

    @abstractmethod
    def parameters(self) -> dict[str, Array]:
        """The current values. Their order is that of a checkpoint, so it must never change."""

    @abstractmethod
    def _install(self, params: Mapping[str, Array]) -> None:
        """Make the model compute with these values: all of them, in order, and maybe traced."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON values that a resume must find unchanged, the model's fingerprint among them."""

    def facts(self) -> dict[str, object]:
        """What is trained, as an experiment tracker lists it."""
        count = sum(param.size for param in self.values())
        return {"model": self.model.name, "trainable_parameters": count}

    @abstractmethod
    def save(self, path: StrPath) -> None:
        """Write the result, in the form that users load, into a folder."""

    def origin_for(self, reference: Reference) -> list[Array]:
        """The values that a run which starts now has to keep for that reference."""
        return self.values() if reference else []

    def reference(self) -> AbstractContextManager[object]:
        """Within the block, the model is the one that the objective's `reference` names."""
        if not self.origin:
            raise ValueError(
                'to keep the weights as they were, set the objective\'s reference="start"'
            )
        return self.using(self.origin)

    def read(self, path: Path) -> list[Array]:
        """The values in a folder that `save` wrote, for a new run to start from."""
        raise ValueError(f"cannot resume from {path}: it is not a checkpoint")

    def carry(self, files: TokenizerFiles) -> None:
        """Take a chat template or a tokenizer, which the model then uses and `save` writes."""
        self.carried = files
        self.model.use_carried(files)

    def penalty(self) -> float:
        """The loss gains this times each parameter's mean square."""
        return 0.0

    def working_dtype(self) -> DType:
        """The dtype in which the model is given the parameters while it trains."""
        return self.model.dtype

    def values(self) -> list[Array]:
        """The parameters without their names."""
        return list(self.parameters().values())

    def assign(self, params: Sequence[Array]) -> None:
        """Replace the parameters."""
        self._install(_named(params, self.parameters()))

    @contextmanager
    def using(self, params: Sequence[Array]) -> Iterator[None]:
        """Use `params` within the block and restore the earlier values after it, come what may."""
        own = self.parameters()
        given = _named(params, own)
        try:
            self._install(given)
            yield
        finally:
            self._install(own)


def _named(params: Sequence[Array], own: Mapping[str, Array]) -> dict[str, Array]:
    if len(params) != len(own):
        raise ValueError(f"expected {len(own)} matrices, got {len(params)}")
    named = dict(zip(own, params, strict=True))
    for name, new in named.items():
        if not isinstance(new, Array):
            raise TypeError(f"{name} must be an Array, got {type(new).__name__}")
    for name, old, shape in zip(own, shapes_of(own.values()), shapes_of(params), strict=True):
        if shape != old:
            raise ValueError(f"{name} has shape {list(old)}, got {list(shape)}")
    return named


def digest(text: str) -> str:
    """A hash, for an `identity` that would be long."""
    return hashlib.sha256(text.encode()).hexdigest()
