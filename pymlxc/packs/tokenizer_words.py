"""Tokenises each word of a data set once, where a tokenizer's ids do not depend on the others.

The tokenizers library spends most of its time splitting text, several times what a look-up costs.
"""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from pymlxc.common.extras import require

EncodeAll = Callable[[Sequence[str]], list[list[int]]]

_KEPT_CHARACTERS = 1 << 19
_SIGNS = '.,:;?!)"-'
_PROBE = "It's  2024:\n\n  x1, 12345.6-7a; THEY'LL go) \"on\"? 3's No!\nend \n 9é 8  \tcamelCase\n"


def by_words(backend: Any, encode_all: EncodeAll) -> EncodeAll:
    """A faster `encode_all` that gives the same ids, or else that function itself."""
    if not (ends := _word_ends(backend)):
        return encode_all
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    words = _Words(encode_all, ends, added)
    return words if words([_PROBE]) == encode_all([_PROBE]) else encode_all


def _word_ends(backend: Any) -> list[str]:
    """Patterns for a character after which byte-level BPE must start a new token."""
    tokenizers = require("tokenizers", "llm")
    if not (
        isinstance(backend.model, tokenizers.models.BPE)
        and not backend.model.dropout
        and isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        and isinstance(backend.normalizer, tokenizers.normalizers.NFC | None)
    ):
        return []
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    entries = "\n".join(backend.get_vocab(with_added_tokens=False).keys() - added)
    # Each end, by the pattern of a token that would span it. Ġ is a space there, and Ċ a newline.
    ends = {f"[A-Za-z0-9][ĠĊ{_SIGNS}]": f"[A-Za-z0-9](?=[ \n{_SIGNS}])", "[0-9].": "[0-9]"}
    return [end for spanning, end in ends.items() if not re.search(spanning, entries)]


class _Words:
    def __init__(self, encode_all: EncodeAll, ends: list[str], added: list[str]) -> None:
        self._encode_all = encode_all
        self._split = re.compile(f".*?(?:{'|'.join(ends)})|.+", re.DOTALL).findall
        self._has_added = re.compile("|".join(map(re.escape, added)) or "(?!)").search
        self._known: dict[str, list[int]] = {}
        self._size = 0

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        if self._size > _KEPT_CHARACTERS:
            self._known, self._size = {}, 0
        known = self._known  # another thread may start a new one
        rows = [[text] if self._has_added(text) else self._split(text) for text in texts]
        new = list(set().union(*rows).difference(known))
        known.update(zip(new, self._encode_all(new), strict=True))
        self._size += sum(map(len, new))
        return [list(chain.from_iterable(map(known.__getitem__, row))) for row in rows]
