"""What the models of `pymlxc`, `pymlxc.metal` and `pymlxc.inference` have in common."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from threading import Event
from typing import Any, TypeVar

from pymlxc import core as mx
from pymlxc.api.models.adapter import AdaptableDecoder
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.common.options import option
from pymlxc.generation.batching import completions, prefilled
from pymlxc.generation.generate import decode, prefill, stop_ids
from pymlxc.generation.generate_config import GenerateConfig, GenerateOption, apply_generate_opts
from pymlxc.generation.inspection import inspect_attention
from pymlxc.generation.results import (
    AttentionSnapshot,
    BatchResult,
    ClassifyResult,
    Message,
    Messages,
    Metrics,
    Prompt,
    Token,
)
from pymlxc.generation.sampling import TokenChooser
from pymlxc.generation.session import ModelSession
from pymlxc.generation.snapshot import KVSnapshot
from pymlxc.generation.text import Meter, as_tokens, encode_chat, encode_prompt, stream_after
from pymlxc.tuning.lora import off_its_model

DEFAULT_SLOTS = 16

_Self = TypeVar("_Self", bound="BaseModel")


class BaseModel:
    """A loaded model that generates.

    A prompt is text or token ids. Settings are `with_...` options, a `GenerateConfig`, or its
    fields as keywords. An error is raised, and also kept for `err`.
    """

    def __init__(self, decoder: AdaptableDecoder, slots: int = 0) -> None:
        self._decoder: AdaptableDecoder | None = decoder
        self._slots = slots or DEFAULT_SLOTS  # the prompts that are run together
        self._metrics = Metrics()
        self._error: Exception | None = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def internal(self) -> AdaptableDecoder:
        """The decoder, for direct forward passes."""
        if self._decoder is None:
            raise ValueError("the model is closed")
        return self._decoder

    def model_type(self) -> str:
        """The architecture, such as `llama` or `gemma3`."""
        return self.internal().model_type()

    def info(self) -> ModelInfo:
        """The model's sizes and its current adapter."""
        return self.internal().info()

    def metrics(self) -> Metrics:
        """The counts and times of the last generation."""
        return self._metrics

    def err(self) -> Exception | None:
        """The error that ended the last generation, if one did."""
        return self._error

    def close(self) -> None:
        """Let go of the weights. They are freed once no session or adapter object is using them."""
        decoder, self._decoder = self._decoder, None
        adapted = decoder is not None and decoder.adapter is not None
        del decoder
        if adapted:
            # The two refer to each other. Unloading the adapter would change open sessions.
            gc.collect()
        mx.clear_cache()

    def generate_stream(
        self, prompt: Prompt, *opts: GenerateOption, cancel: Event | None = None, **settings: Any
    ) -> Iterator[Token]:
        """Continue a prompt, token by token. The stop token is not yielded.

        Args:
            prompt: Text, or a list of token ids. With ids, the model needs no tokenizer.
            cancel: Setting it makes the iterator raise `Cancelled`.
            *opts, **settings: As for `generate`.

        Example:
            >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> text = "".join(token.text for token in model.generate_stream("Once", max_tokens=8))
        """
        with self._keeping_error():
            decoder, config = self.internal(), apply_generate_opts(opts, settings)
            ids = encode_prompt(decoder, prompt)
        return as_tokens(decoder, ids, self._new_ids(ids, config, cancel))

    def chat_stream(
        self,
        messages: Messages,
        *opts: GenerateOption,
        cancel: Event | None = None,
        template: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Iterator[Token]:
        """Reply to a conversation, token by token.

        `template` holds variables for the chat template, such as `tools` or `enable_thinking`.
        """
        with self._keeping_error():
            decoder, config = self.internal(), apply_generate_opts(opts, settings)
            ids = encode_chat(decoder, messages, template)
        return as_tokens(decoder, (), self._new_ids(ids, config, cancel))

    def classify(
        self,
        prompts: Sequence[Prompt],
        *opts: GenerateOption | bool,
        cancel: Event | None = None,
        **settings: Any,
    ) -> list[ClassifyResult]:
        """The token that follows each prompt. A bare boolean is metal's `returnLogits`."""
        with self._metered() as meter:
            options = [option(return_logits=o) if isinstance(o, bool) else o for o in opts]
            decoder, config = self.internal(), apply_generate_opts(options, settings)
            encoded = {i: encode_prompt(decoder, prompt) for i, prompt in _numbered(prompts)}
            results = [ClassifyResult() for _ in encoded]
            for group, context in prefilled(decoder, encoded, self._slots, meter, cancel):
                with mx.using_device(decoder.device):
                    chooser = TokenChooser(config, len(group), decoder.config.vocab_size)
                    chosen = chooser.choose(context.logits, context.length).ints()
                for index, token, logits in zip(group, chosen, context.logits.numpy(), strict=True):
                    stream = stream_after(decoder, encoded[index])
                    results[index].token = Token(token, stream.push(token) if stream else "")
                    results[index].logits = logits.tolist() if config.return_logits else []
                meter.decoded(len(group))
            return results

    def batch_generate(
        self,
        prompts: Sequence[Prompt | Messages],
        *opts: GenerateOption,
        cancel: Event | None = None,
        template: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> list[BatchResult]:
        """Continue several prompts, or reply to several chats, together.

        A bad prompt fails alone, in its result's `err`. The results are in the prompts' order.

        Args:
            prompts: Each is text, a list of token ids, or a chat: a list of messages.
            template: Variables for the chat template, such as `tools` or `enable_thinking`.
            *opts, cancel, **settings: As for `generate`.

        Example:
            >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> chats = [[{"role": "user", "content": f"{n} + 1?"}] for n in range(3)]
            >>> replies = [result.text for result in model.batch_generate(chats, max_tokens=4)]
        """
        with self._metered() as meter:
            decoder, config = self.internal(), apply_generate_opts(opts, settings)
            results, encoded = [BatchResult() for _ in _numbered(prompts)], {}
            if template and results and not any(map(_is_chat, prompts)):
                raise ValueError("template is for chats, and none of the prompts is one")
            for index, prompt in _numbered(prompts):
                try:
                    encoded[index] = (
                        encode_chat(decoder, prompt, template)
                        if _is_chat(prompt)
                        else encode_prompt(decoder, prompt)
                    )
                except (ValueError, TypeError, IndexError) as error:
                    results[index].err = error
            stops = stop_ids(decoder, config)
            for index, ids in completions(decoder, encoded, config, self._slots, meter, cancel):
                reply = [token for token in ids if token not in stops]
                before = () if _is_chat(prompts[index]) else encoded[index]
                results[index].tokens = list(as_tokens(decoder, before, reply))
            return results

    def without_adapter(self) -> AbstractContextManager[None]:
        """Within the block, the model is its base, with the base's own tokens and chat template.

        Nothing is loaded or copied. A model that has no adapter stays as it is.
        """
        return off_its_model(self.internal().adapter)

    def inspect_attention(self, prompt: Prompt, *opts: GenerateOption) -> AttentionSnapshot:
        """Every layer's keys and queries for a prompt. No option changes them."""
        decoder = self.internal()
        return inspect_attention(decoder, encode_prompt(decoder, prompt))

    def capture_kv(self, prompt: Prompt, cancel: Event | None = None) -> KVSnapshot:
        """The state of a session that has just read the prompt."""
        with ModelSession(self.internal()) as session:
            session.prefill(prompt, cancel)
            return session.capture_kv()

    def _new_ids(
        self, prompt: list[int], config: GenerateConfig, cancel: Event | None
    ) -> Iterator[int]:
        with self._metered() as meter:
            context = prefill(self.internal(), [prompt], cancel)
            meter.prefilled(len(prompt))
            stops = stop_ids(context.decoder, config)
            for step in decode(context, config, cancel):
                meter.decoded(0 if step[0] in stops else 1)
                if step[0] not in stops:
                    yield step[0]
                    meter.resume()

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        self._error = None
        try:
            yield
        except Exception as error:
            self._error = error
            raise

    @contextmanager
    def _metered(self) -> Iterator[Meter]:
        meter = Meter()
        try:
            with self._keeping_error():
                yield meter
        finally:
            self._metrics = meter.metrics()


def training_model(model: object) -> AdaptableDecoder:
    """The `InternalModel` behind a model of any of the three packages."""
    if isinstance(model, AdaptableDecoder):
        return model
    if not isinstance(model, BaseModel):
        raise TypeError(f"expected a model loaded by pymlxc, got {type(model).__name__}")
    return model.internal()


def _is_chat(prompt: object) -> bool:
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt
    return isinstance(first, Message | Mapping)


def _numbered(prompts: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    if isinstance(prompts, str) or not hasattr(prompts, "__len__"):
        raise TypeError(f"prompts must be a list of prompts, got {prompts!r:.60}")
    return enumerate(prompts)
