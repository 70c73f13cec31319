"""A chat with a model that remembers its turns."""

import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

from pymlxc.api.models.base_model import training_model
from pymlxc.common.cancel import Cancelled
from pymlxc.common.checks import check_type
from pymlxc.generation.generate import stop_ids
from pymlxc.generation.generate_config import GenerateOption, apply_generate_opts
from pymlxc.generation.prompt_cache import PromptCache
from pymlxc.generation.thoughts import split_thought
from pymlxc.models.decoder import Decoder


@dataclass
class ChatReply:
    """An answer as the model wrote it, with any thought and special tokens.

    `finish_reason` is "stop", or what cut it: "length" (`max_tokens`), "context" or "cancelled".
    Of the `prompt_tokens`, the model did not have to read the `cached_tokens` again.
    """

    text: str = ""
    finish_reason: str = "cancelled"
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    tokens_per_second: float = 0.0


class Conversation:
    """A chat that keeps its history in `messages`, which you may edit.

    Each reply is what `Model.chat` gives for the whole history, but the model reads only the part
    that is new. Its adapter may be changed or switched off between turns.

    Args:
        model: A model from `load_model`.
        *opts: A `GenerateConfig`, or options such as `with_max_tokens(8)`.
        system: A system message, which goes before the history.
        template: Variables for the chat template, such as `tools` or `enable_thinking`.
        **settings: The fields of `GenerateConfig`, such as `max_tokens` and `temperature`.

    Example:
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> chat = mlx.Conversation(model, system="Be brief.", max_tokens=8)
        >>> first, second = chat.send("Name a river."), chat.send("And another.")
        >>> [message["role"] for message in chat.messages]
        ['user', 'assistant', 'user', 'assistant']
    """

    def __init__(
        self,
        model: Any,
        *opts: GenerateOption,
        system: str = "",
        template: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        check_type("system", system, str)
        self.system, self.template = system, dict(template or {})
        self.config = apply_generate_opts(opts, settings)
        self.messages: list[dict[str, Any]] = []
        self._model, self._told_of_window = model, False
        decoder = training_model(model)
        # One with the adapter and one without, so that comparing them reads nothing twice.
        self._caches = {False: PromptCache(decoder), True: PromptCache(decoder)}
        for name in decoder.tokenizer().template_named().unread(self.template):
            warnings.warn(f"the chat template does not read {name!r}", stacklevel=2)

    def history(self) -> list[dict[str, Any]]:
        """The system message, if there is one, and then `messages`."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.messages]

    def send(
        self,
        text: str,
        on_text: Callable[[str], object] | None = None,
        *,
        keep: bool = True,
        cancel: Event | None = None,
    ) -> ChatReply:
        """Get the reply to a user's message, and add both to the history. An error adds nothing.

        Args:
            text: The user's message.
            on_text: Called with each piece of the reply as it comes.
            keep: False leaves the history as it was.
            cancel: Setting this event ends the reply, which is kept if it has begun.
        """
        check_type("the message", text, str)
        if not text.strip():
            raise ValueError("the message is empty")
        decoder, asked = training_model(self._model), {"role": "user", "content": text}
        prompt = decoder.tokenizer().render_prompt([*self.history(), asked], **self.template)
        ids = decoder.tokenizer().encode(prompt, add_special_tokens=False)
        config = replace(self.config, max_tokens=self._room(decoder, len(ids)))
        cache, reply = self._caches[decoder.adapter is None], ChatReply(prompt_tokens=len(ids))
        stream = decoder.tokenizer().stream_decoder()

        def show(piece: str) -> None:
            reply.text += piece
            if piece and on_text:
                on_text(piece)

        with suppress(Cancelled):
            reply.cached_tokens = cache.read(ids, cancel)
            began = time.perf_counter()
            for token in cache.session.generate_stream(config, cancel=cancel):
                reply.generated_tokens += 1
                reply.tokens_per_second = reply.generated_tokens / (time.perf_counter() - began)
                # Special tokens stay, as some families mark thoughts and tool calls with them.
                if token.id in decoder.tokenizer().special_ids:
                    show(stream.flush() + decoder.tokenizer().id_token(token.id))
                else:
                    show(stream.push(token.id))
            made = cache.session.tokens()[len(ids) :]
            cut = "context" if config.max_tokens < self.config.max_tokens else "length"
            reply.finish_reason = "stop" if stop_ids(decoder, config).intersection(made) else cut
        show(stream.flush().rstrip("\N{REPLACEMENT CHARACTER}"))
        if keep and (reply.text or reply.finish_reason != "cancelled"):
            self.messages += [asked, _as_message(reply, prompt)]
        return reply

    def undo(self) -> str:
        """Forget the user's last message and all that follows it. Returns that message's text."""
        for at in reversed(range(len(self.messages))):
            if (message := self.messages[at])["role"] == "user":
                del self.messages[at:]
                return str(message["content"])
        raise ValueError("the conversation has no messages yet")

    def _room(self, decoder: Decoder, length: int) -> int:
        """How long the reply to a prompt of this length may be."""
        limit, wanted = decoder.context_length, self.config.max_tokens
        if length < limit:
            self._told_of_window = False
        elif not decoder.context_limit:
            raise ValueError(
                f"the conversation has {length:,} tokens, which leaves no room in the model's "
                f"context of {limit:,}; undo or clear turns, or load the model with a context "
                "length (--context-length) to attend to its end only"
            )
        elif not self._told_of_window:
            self._told_of_window = True
            warnings.warn(
                f"the conversation has {length:,} tokens, and the model attends to the last "
                f"{limit:,} only",
                stacklevel=3,
            )
        return wanted if decoder.context_limit else min(wanted, limit - length)


def _as_message(reply: ChatReply, prompt: str) -> dict[str, Any]:
    """Templates know a thought between `<think>` tags in the content. Any other goes apart."""
    thought, content = split_thought(reply.text, prompt, cut=reply.finish_reason != "stop")
    if reply.text.lstrip().startswith("<think>"):
        thought, content = "", reply.text.strip()
    message = {"role": "assistant", "content": content}
    return message | {"reasoning_content": thought} if thought else message
