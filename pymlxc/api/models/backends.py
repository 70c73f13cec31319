"""go-inference's registry of backends, and the built-in one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from pymlxc.api.models import loading
from pymlxc.api.models.interfaces import TextModel, TrainableModel
from pymlxc.api.models.text_model import Model
from pymlxc.common.checks import check_count
from pymlxc.common.options import apply_options, option
from pymlxc.common.records import StrPath

BUILT_IN = "metal"  # go-mlx's name for it, whichever device it runs on

_PREFERRED = (BUILT_IN, "rocm", "llama_cpp")


@dataclass
class LoadConfig:
    """How `inference.load_model` loads a model."""

    backend: str = ""  # empty for the default
    context_len: int = 0  # above 0, generation attends to only the last so many positions
    gpu_layers: int = -1  # 0 selects the CPU, and anything else the default device
    parallel_slots: int = 0  # prompts that a batch call runs together; 0 for the default
    adapter_path: StrPath = ""

    def __post_init__(self) -> None:
        check_count("gpu_layers", self.gpu_layers, minimum=-1)
        check_count("parallel_slots", self.parallel_slots)


LoadOption = Callable[[LoadConfig], None]


@runtime_checkable
class Backend(Protocol):
    """A way to load and run models."""

    def name(self) -> str:
        """The name that it is registered under."""

    def load_model(self, path: StrPath, *opts: LoadOption) -> TextModel:
        """Load a model."""

    def available(self) -> bool:
        """Whether it can run on this machine."""


class _MLXBackend:
    def name(self) -> str:
        return BUILT_IN

    def load_model(self, path: StrPath, *opts: LoadOption) -> Model:
        config = apply_load_opts(opts)
        device = "" if config.gpu_layers else "cpu"
        settings = loading.LoadConfig(config.context_len, config.adapter_path, device)
        return Model(loading.load_internal(path, settings), config.parallel_slots)

    def available(self) -> bool:
        return True  # MLX always has the CPU


_backends: dict[str, Backend] = {BUILT_IN: _MLXBackend()}


def register(b: Backend) -> None:
    """Add a backend, in place of any of the same name."""
    if not isinstance(b, Backend):
        raise TypeError(f"a backend needs name, load_model and available; got {b!r:.60}")
    _backends[b.name()] = b


def get(name: str) -> tuple[Backend | None, bool]:
    """The backend of that name, and whether there is one."""
    return _backends.get(name), name in _backends


def backend_names() -> list[str]:
    """The registered names, in order."""
    return sorted(_backends)


def all_backends() -> Iterator[tuple[str, Backend]]:
    """Each name with its backend, in order of name."""
    return iter([(name, _backends[name]) for name in backend_names()])


def default() -> Backend:
    """The first available of `metal`, `rocm` and `llama_cpp`, then of the rest by name."""
    for name in dict.fromkeys([*_PREFERRED, *backend_names()]):
        if name in _backends and _backends[name].available():
            return _backends[name]
    raise RuntimeError(f"none of the backends is available: {', '.join(backend_names())}")


def load_model(path: StrPath, *opts: LoadOption, **settings: Any) -> TextModel:
    """Load a model with the chosen backend. Keywords are fields of `LoadConfig`."""
    config = apply_load_opts(opts, settings)
    backend = _backends.get(config.backend) if config.backend else default()
    if backend is None:
        raise ValueError(
            f"there is no backend {config.backend!r}; choose from {', '.join(backend_names())}"
        )
    if not backend.available():
        raise RuntimeError(f"the backend {config.backend!r} is not available on this machine")
    return backend.load_model(path, option(**vars(config)))


def load_trainable(path: StrPath, *opts: LoadOption, **settings: Any) -> TrainableModel:
    """As `load_model`, for a model that can be fine-tuned."""
    model = load_model(path, *opts, **settings)
    if not isinstance(model, TrainableModel):
        model.close()
        raise TypeError(f"the backend's {type(model).__name__} cannot be trained")
    return model


def apply_load_opts(
    opts: Iterable[LoadOption | None], keywords: Mapping[str, Any] | None = None
) -> LoadConfig:
    """The defaults, changed by each option in turn and then by `keywords`."""
    return apply_options(LoadConfig(), opts, keywords)


def with_backend(name: str) -> LoadOption:
    """Use this backend, not the default."""
    return option(backend=name)


def with_context_len(n: int) -> LoadOption:
    """Let generation attend to only the last `n` positions, which bounds its memory."""
    return option(context_len=n)


def with_gpu_layers(n: int) -> LoadOption:
    """Run on the CPU for 0, and otherwise wholly on the default device."""
    return option(gpu_layers=n)


def with_parallel_slots(n: int) -> LoadOption:
    """Run at most `n` prompts together in `batch_generate` and `classify`."""
    return option(parallel_slots=n)


def with_adapter_path(path: StrPath) -> Callable[[Any], None]:
    """Apply a saved adapter, in go-mlx's, mlx-lm's or PEFT's format."""
    return option(adapter_path=path)
