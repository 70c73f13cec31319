"""Text from tokens that arrive one at a time."""

from collections.abc import Iterable
from typing import Protocol

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class _Vocabulary(Protocol):
    special_ids: frozenset[int]

    def id_token(self, id: int) -> str: ...

    def decode(self, tokens: Iterable[int]) -> str: ...


class StreamDecoder:
    """Decodes token by token, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: _Vocabulary) -> None:
        self._tokenizer = tokenizer
        # A token's text depends on the one before it, so the last ones given out stay as context.
        self._context: list[int] = []
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """Take the next token and return the text that it completes, which may be ""."""
        if token in self._tokenizer.special_ids or not self._tokenizer.id_token(token):
            return ""
        self._held.append(token)
        text = self._held_text()
        return "" if text.endswith(_INCOMPLETE) else self._release(text)

    def flush(self) -> str:
        """Return what is still held at the end; an unfinished character reads as U+FFFD."""
        return self._release(self._held_text()) if self._held else ""

    def _held_text(self) -> str:
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._held)
        if text.startswith(before):
            return text[len(before) :]
        # With byte fallback, one stray byte spoils the characters before it as well.
        return self._tokenizer.decode(self._held)

    def _release(self, text: str) -> str:
        self._context, self._held = self._held, []
        return text
