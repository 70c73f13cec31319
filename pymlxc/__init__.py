"""cffi bindings to mlx-c, and a LoRA training stack on them that mirrors the Go package go-mlx.

This is go-mlx's root package, plus every name of `pymlxc.metal` that does not clash with it. The
layers above the binding are imported when one of their names is first used.
"""

import importlib as _importlib
import os as _os
import sys as _sys
import typing as _typing

__version__ = "0.2.0"

# Searched in order for a name, so that a program imports no more layers than it uses.
_LAYERS = (
    "core",
    "nn",
    "common",
    "core.extra",
    "model",
    "packs",
    "api.models",
    "train.job",
    "api.data",
    "api.sft",
    "api.eval",
    "api.export",
    "api.distill",
    "api.grpo",
    "api.preference",
    "api.recipes",
)
# Names that are not taken from the first layer that has them.
_ROOT_TWINS = {"slice": "model"}
_SUBMODULES = (
    "api",
    "cli",
    "common",
    "core",
    "distributed",
    "fft",
    "inference",
    "linalg",
    "metal",
    "model",
    "models",
    "nn",
    "packs",
    "train",
)

# A missing or wrong native library is reported at once. The command line finds out a moment later,
# where it can say so in one line.
if not (_sys.argv and _os.path.basename(_sys.argv[0]) in ("pymlxc", "-m")):
    _importlib.import_module("pymlxc.core")

if _typing.TYPE_CHECKING:
    # Of two star imports, a type checker keeps the first.
    # isort: off
    from pymlxc.model import *  # noqa: F403
    from pymlxc.core import *  # type: ignore[assignment]  # noqa: F403
    from pymlxc.nn import *  # noqa: F403
    from pymlxc.common import *  # noqa: F403
    from pymlxc.core.extra import *  # noqa: F403
    from pymlxc.packs import *  # noqa: F403
    from pymlxc.api.models import *  # noqa: F403
    from pymlxc.api.data import *  # noqa: F403
    from pymlxc.train.job import *  # noqa: F403
    from pymlxc.api.sft import *  # noqa: F403
    from pymlxc.api.eval import *  # noqa: F403
    from pymlxc.api.export import *  # noqa: F403
    from pymlxc.api.distill import *  # noqa: F403
    from pymlxc.api.grpo import *  # noqa: F403
    from pymlxc.api.preference import *  # noqa: F403
    from pymlxc.api.recipes import *  # noqa: F403
    from pymlxc import inference as inference, metal as metal
    # isort: on
else:

    def __getattr__(name):
        if name in _SUBMODULES:
            return _layer(name)
        if name == "__all__":
            return sorted({public for layer in _LAYERS for public in _layer(layer).__all__})
        if not name.startswith("_"):
            for layer in map(_layer, [_ROOT_TWINS[name]] if name in _ROOT_TWINS else _LAYERS):
                if name in layer.__all__:
                    return globals().setdefault(name, getattr(layer, name))
        raise AttributeError(f"module 'pymlxc' has no attribute {name!r}")

    def __dir__():
        return [*__getattr__("__all__"), *_SUBMODULES, "__version__"]

    def _layer(name):
        return _importlib.import_module(f"pymlxc.{name}")
