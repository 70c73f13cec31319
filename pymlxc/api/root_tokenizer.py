"""The tokenizer of go-mlx's root package, which adds no BOS."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pymlxc.common.records import StrPath
from pymlxc.packs import tokenizer

_NEEDED = ("encode", "decode", "token_id", "id_token", "bos", "eos", "has_bos_token")


class Tokenizer(tokenizer.Tokenizer):
    """`pymlxc.metal.Tokenizer`, except that `encode` adds no special tokens unless asked to."""

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The token ids of `text` alone."""
        return super().encode(text, add_special_tokens)

    @classmethod
    def sharing(cls, loaded: tokenizer.Tokenizer) -> "Tokenizer":
        """The twin of a tokenizer that is already loaded, without reading its files again."""
        twin = cls.__new__(cls)
        vars(twin).update(vars(loaded))
        return twin


class _Wrapped(Tokenizer):
    """A caller's own tokenizer. As in go-mlx, its batches get no BOS."""

    adds_bos = False

    def __init__(self, own: Any) -> None:
        self._own, self.path, self.chat_template, self._settings = own, Path(), None, {}
        self.added_ids = self.special_ids = frozenset()
        self._bos, self._eos = own.bos() if own.has_bos_token() else None, own.eos()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids = list(self._own.encode(text))
        if add_special_tokens or ids[:1] != [self._bos]:
            return ids
        bos = self.id_token(self.bos())
        return ids if bos and text.startswith(bos) else ids[1:]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        ids = self.encode(text)
        return ids, [(0, len(text))] * len(ids)

    def encode_pieces(self, texts: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        return [[self.encode(piece) if piece else [] for piece in pieces] for pieces in texts]

    def start_of(self, text: str, count: int) -> str:
        return text

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = True) -> str:
        return str(self._own.decode(list(tokens)))

    def token_id(self, text: str) -> tuple[int, bool]:
        index, found = self._own.token_id(text)
        return index, found

    def id_token(self, id: int) -> str:
        return str(self._own.id_token(id))

    def stop_ids(self) -> list[int]:
        return [self.eos()]


def new_tokenizer(own: Any) -> Tokenizer:
    """Wrap a tokenizer of your own for the batch builders and runners.

    It needs `encode`, `decode`, `token_id`, `id_token`, `bos`, `eos` and `has_bos_token`.
    """
    if isinstance(own, tokenizer.Tokenizer):
        return own if isinstance(own, Tokenizer) else Tokenizer.sharing(own)
    if missing := [name for name in _NEEDED if not callable(getattr(own, name, None))]:
        raise TypeError(f"a tokenizer needs {', '.join(missing)}, which {own!r:.60} lacks")
    return _Wrapped(own)


def load_tokenizer(path: StrPath) -> Tokenizer:
    """Load a `tokenizer.json`, given as the file or as its folder."""
    return Tokenizer(path)
