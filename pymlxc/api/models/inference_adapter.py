"""Any `TextModel` behind calls that return text or feed a callback."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from threading import Event
from typing import Any

from pymlxc.api.models import backends
from pymlxc.api.models.interfaces import AttentionInspector, TextModel
from pymlxc.api.models.options import with_max_tokens, with_temperature
from pymlxc.common.cancel import check_cancel
from pymlxc.common.records import StrPath
from pymlxc.generation.generate_config import GenerateOption
from pymlxc.generation.results import AttentionSnapshot, Messages, Metrics, Token

TokenCallback = Callable[[str], object]


@dataclass
class GenOpts:
    """The two settings that an `InferenceAdapter` passes on."""

    max_tokens: int = 256
    temp: float = 0.0


@dataclass
class Result:
    """A whole reply, and how long it took."""

    text: str = ""
    metrics: Metrics | None = None


class InferenceAdapter:
    """Wraps a `TextModel`. A callback stops a stream by raising."""

    def __init__(self, model: TextModel, name: str) -> None:
        self._model: TextModel | None = model
        self._name = name

    def name(self) -> str:
        """The name that it was given."""
        return self._name

    def available(self) -> bool:
        """Whether it is still open."""
        return self._model is not None

    def model(self) -> TextModel:
        """The wrapped model."""
        if self._model is None:
            raise ValueError(f"the inference adapter {self._name!r} is closed")
        return self._model

    def close(self) -> None:
        """Close the model."""
        model, self._model = self._model, None
        if model is not None:
            model.close()

    def generate(
        self, prompt: str, opts: GenOpts | None = None, cancel: Event | None = None
    ) -> Result:
        """Continue a prompt."""
        pieces: list[str] = []
        self.generate_stream(prompt, opts, pieces.append, cancel)
        return Result("".join(pieces), self.model().metrics())

    def generate_stream(
        self, prompt: str, opts: GenOpts | None, cb: TokenCallback, cancel: Event | None = None
    ) -> None:
        """Continue a prompt, calling `cb` with each token's text."""
        self._feed(self.model().generate(prompt, *_options(opts)), cb, cancel)

    def chat(
        self, messages: Messages, opts: GenOpts | None = None, cancel: Event | None = None
    ) -> Result:
        """Reply to a conversation."""
        pieces: list[str] = []
        self.chat_stream(messages, opts, pieces.append, cancel)
        return Result("".join(pieces), self.model().metrics())

    def chat_stream(
        self,
        messages: Messages,
        opts: GenOpts | None,
        cb: TokenCallback,
        cancel: Event | None = None,
    ) -> None:
        """Reply to a conversation, calling `cb` with each token's text."""
        self._feed(self.model().chat(messages, *_options(opts)), cb, cancel)

    def inspect_attention(self, prompt: str, *opts: GenerateOption) -> AttentionSnapshot:
        """Every layer's keys for a prompt, if the model can show them."""
        model = self.model()
        if not isinstance(model, AttentionInspector):
            raise TypeError(f"{type(model).__name__} cannot inspect its attention")
        return model.inspect_attention(prompt, *opts)

    def _feed(self, tokens: Iterator[Token], callback: TokenCallback, cancel: Event | None) -> None:
        check_cancel(cancel)
        for token in tokens:
            callback(token.text)
            check_cancel(cancel)
        # Another backend may report its failure in Go's way alone.
        if (error := self.model().err()) is not None:
            raise error


def new_inference_adapter(model: TextModel, name: str) -> InferenceAdapter:
    """Wrap a loaded model."""
    return InferenceAdapter(model, name)


def new_mlx_backend(
    model_path: StrPath, *load_opts: backends.LoadOption, **settings: Any
) -> InferenceAdapter:
    """Load a model with the built-in backend, and wrap it under the name `mlx`."""
    built_in = backends.with_backend(backends.BUILT_IN)
    return InferenceAdapter(
        backends.load_model(model_path, *load_opts, built_in, **settings), "mlx"
    )


def _options(opts: GenOpts | None) -> list[GenerateOption]:
    opts = opts or GenOpts()
    # As in Go, a limit of 0 means the default.
    limit = opts.max_tokens or GenOpts.max_tokens
    return [with_max_tokens(limit), with_temperature(opts.temp)]
