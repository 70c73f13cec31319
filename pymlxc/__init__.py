"""cffi bindings to mlx-c, and a LoRA training stack on them that mirrors the Go package go-mlx.

This is go-mlx's root package, plus every name of `pymlxc.metal` that does not clash with it. The
layers above the binding are imported when one of their names is first used.
"""

import importlib
from typing import TYPE_CHECKING

from pymlxc import core as core  # A missing or wrong native library is reported here, at once.

__version__ = "0.1.0"

# Searched in order for a name, so that a program imports no more layers than it uses.
_LAYERS = (
    "core",
    "nn",
    "common",
    "train.job",
    "model",
    "packs",
    "models",
    "train.data",
    "train.sft",
    "train.eval",
    "train.distill",
    "train.grpo",
)
_SUBPACKAGES = ("metal", "inference")

if TYPE_CHECKING:
    # Of two star imports, a type checker keeps the first.
    # isort: off
    from pymlxc.model import *  # noqa: F403
    from pymlxc.core import *  # type: ignore[assignment]  # noqa: F403
    from pymlxc.nn import *  # noqa: F403
    from pymlxc.common import *  # noqa: F403
    from pymlxc.packs import *  # noqa: F403
    from pymlxc.models import *  # noqa: F403
    from pymlxc.train.data import *  # noqa: F403
    from pymlxc.train.job import *  # noqa: F403
    from pymlxc.train.sft import *  # noqa: F403
    from pymlxc.train.eval import *  # noqa: F403
    from pymlxc.train.distill import *  # noqa: F403
    from pymlxc.train.grpo import *  # noqa: F403
    from pymlxc import inference as inference, metal as metal
    # isort: on
else:

    def __getattr__(name: str) -> object:
        if name in (*_SUBPACKAGES, *_LAYERS, "train", "cli"):
            return _layer(name)
        if name == "__all__":
            return sorted({n for layer in _LAYERS for n in _layer(layer).__all__})
        # `slice` is the one name of the binding that the root package defines differently.
        layers = ("model",) if name == "slice" else () if name.startswith("_") else _LAYERS
        for layer in map(_layer, layers):
            if name in layer.__all__:
                globals()[name] = getattr(layer, name)
                return globals()[name]
        raise AttributeError(f"module 'pymlxc' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *_SUBPACKAGES, "__version__"]

    def _layer(name: str) -> object:
        return importlib.import_module(f"pymlxc.{name}")
