"""A sequence that a model keeps in its KV cache between calls."""

from __future__ import annotations

from collections.abc import Iterator
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymlxc.common.checks import check_count
from pymlxc.common.records import StrPath
from pymlxc.generation.capture import capture, restore
from pymlxc.generation.generate import Context, decode, prefill, stop_ids
from pymlxc.generation.generate_config import GenerateConfig, GenerateOption, apply_generate_opts
from pymlxc.generation.results import Prompt, Token
from pymlxc.generation.snapshot import KVSnapshot, KVSnapshotEncoding, load_kv_snapshot
from pymlxc.generation.text import encode_continuation, encode_prompt, stream_after
from pymlxc.models.decoder import Decoder
from pymlxc.models.mixer import offering


class ModelSession:
    """Reads a prompt once, then generates, forks, or is saved and restored.

    Two calls of `generate` give the tokens that one longer call would. A call that fails leaves
    the session as it was, but for the tokens that it had already produced.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder: Decoder | None = decoder
        self._context: Context | None = None
        self._tokens: list[int] = []
        self._generated: list[int] = []  # since the last prompt
        self._error: Exception | None = None

    def __enter__(self) -> ModelSession:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def prefill(self, prompt: Prompt, cancel: Event | None = None) -> None:
        """Start again from this text or these token ids."""
        decoder = self._open()
        ids = encode_prompt(decoder, prompt)
        self._become(prefill(decoder, [ids], cancel), ids, [])

    def append(self, prompt: Prompt, cancel: Event | None = None) -> None:
        """Read more text or ids after what the session holds, such as the user's next turn."""
        decoder, context = self._open(), self._live().copy()
        ids = encode_continuation(decoder, prompt, context.length)
        self._become(prefill(decoder, [ids], cancel, context.caches), self._tokens + ids, [])

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens. Raises if a sliding layer has dropped what it needs."""
        check_count("count", count)
        decoder, caches = self._open(), offering(self._live().copy().caches, "trim", "rewind")
        if count >= len(self._tokens):
            raise ValueError(f"cannot rewind {count} of {len(self._tokens)} tokens; one must stay")
        tokens = self._tokens[: len(self._tokens) - count]
        if len(tokens) <= decoder.positions.switch < len(self._tokens):
            raise ValueError(
                f"cannot rewind {count} tokens: this model has other rotary positions in rows of "
                f"up to {decoder.positions.switch:,} tokens; prefill the shorter text"
            )
        try:
            for cache in caches:
                cache.trim(count + 1)  # the last token is read again for its logits
        except ValueError:
            raise ValueError(
                f"cannot rewind {count} tokens: earlier positions have left the sliding window; "
                "prefill the shorter text, or fork before generating"
            ) from None
        generated = self._generated[: max(len(self._generated) - count, 0)]
        self._become(prefill(decoder, [tokens[-1:]], caches=caches), tokens, generated)

    def generate(self, *opts: GenerateOption, cancel: Event | None = None, **settings: Any) -> str:
        """Go on, and return the new text. A stop token joins the session but not the text."""
        self._open().tokenizer()  # without one, only `generate_stream` has anything to give
        tokens = self.generate_stream(*opts, cancel=cancel, **settings)
        return "".join(token.text for token in tokens)

    def generate_stream(
        self, *opts: GenerateOption, cancel: Event | None = None, **settings: Any
    ) -> Iterator[Token]:
        """As `generate`, token by token. The session holds exactly what has been yielded."""
        self._live()
        return self._stream(apply_generate_opts(opts, settings), cancel)

    def tokens(self) -> list[int]:
        """Every id that the session has read or generated."""
        return list(self._tokens)

    def logits(self) -> NDArray[np.float32]:
        """The next token's logits: [vocab]."""
        return np.array(self._live().logits.numpy()[0], np.float32)

    def capture_kv(self) -> KVSnapshot:
        """A copy of the session's state on the host."""
        return capture(self._live(), self._tokens, self._generated)

    def save_kv(self, path: StrPath, kv_encoding: KVSnapshotEncoding | str = "float32") -> None:
        """Write the session's state to a file."""
        self.capture_kv().save(path, kv_encoding)

    def restore_kv(self, snapshot: KVSnapshot) -> None:
        """Take the state in a snapshot. One from a model of another shape is refused."""
        context = restore(self._open(), snapshot)
        self._become(context, list(snapshot.tokens), list(snapshot.generated))

    def load_kv(self, path: StrPath) -> None:
        """Take the state in a snapshot file."""
        self.restore_kv(load_kv_snapshot(path))

    def fork(self) -> ModelSession:
        """An independent session in the same state."""
        twin = ModelSession(self._open())
        twin._become(self._context and self._context.copy(), self.tokens(), list(self._generated))
        return twin

    def reset(self) -> None:
        """Forget everything."""
        self._become(None, [], [])

    def close(self) -> None:
        """Free the caches. The session cannot be used again."""
        self.reset()
        self._decoder = None

    def err(self) -> Exception | None:
        """The error that ended the last generation, if one did."""
        return self._error

    def _stream(self, config: GenerateConfig, cancel: Event | None) -> Iterator[Token]:
        context, self._error = self._live(), None
        stops, text = stop_ids(context.decoder, config), stream_after(context.decoder, self._tokens)
        if text and not self._generated:
            text.flush()  # only a generated character can be unfinished
        try:
            for step in decode(context, config, cancel, self._generated):
                token, length = step[0], context.length
                self._tokens.append(token)
                self._generated.append(token)
                if token in stops:
                    return
                yield Token(token, text.push(token) if text else "")
                if self._context is not context or context.length != length:
                    raise RuntimeError("the session was changed while this stream was open")
        except Exception as error:
            self._error = error
            raise

    def _become(self, context: Context | None, tokens: list[int], generated: list[int]) -> None:
        self._context, self._tokens, self._generated = context, tokens, generated
        self._error = None

    def _open(self) -> Decoder:
        if self._decoder is None:
            raise ValueError("the session is closed")
        return self._decoder

    def _live(self) -> Context:
        self._open()
        if self._context is None:
            raise ValueError("the session is empty; prefill it or restore a snapshot first")
        return self._context
