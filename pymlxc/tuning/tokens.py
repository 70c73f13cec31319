"""Tokens that a run adds to the vocabulary, and the rows that it trains."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.models.decoder import Decoder
from pymlxc.nn import Embedding, Linear
from pymlxc.nn.tables import resized
from pymlxc.packs.adapters.tables import BaseTables
from pymlxc.packs.layout import HEAD, TABLE
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.packs.tokenizer_files import TokenizerFiles
from pymlxc.tuning.settings import ALL_TOKENS


class Vocabulary(NamedTuple):
    """A model's tokenizer files and its number of rows, once the tokens `added` are in."""

    carried: TokenizerFiles
    size: int
    added: list[int]


def with_tokens(model: Decoder, tokens: Sequence[str]) -> Vocabulary:
    """The vocabulary with more tokens. They use up a table's spare rows before it has to grow."""
    if not tokens:
        return Vocabulary(model.carried, model.config.vocab_size, [])
    if known := [token for token in tokens if model.tokenizer().token_id(token)[1]]:
        warnings.warn(f"the model already has the tokens {known}; they are trained", stacklevel=2)
    new = [token for token in tokens if token not in known]
    carried = {**model.carried, **(model.tokenizer().files_with(new) if new else {})}
    grown = Tokenizer(model.root, carried)
    size = max(model.config.vocab_size, grown.vocab_size if new else 0)
    return Vocabulary(carried, size, [grown.token_id(token)[0] for token in tokens])


def trained_ids(
    model: Decoder, vocabulary: Vocabulary, tokens: Sequence[str | int]
) -> list[int] | None:
    """The rows of these tokens and of the added ones, or None for all rows."""
    if ALL_TOKENS in tokens:
        return None
    texts = [token for token in tokens if isinstance(token, str)]
    ids = [int(token) for token in tokens if not isinstance(token, str)]
    if texts:
        tokenizer = Tokenizer(model.root, vocabulary.carried)
        ids += [_id_of(tokenizer, text) for text in texts]
    if outside := [index for index in ids if not 0 <= index < vocabulary.size]:
        raise ValueError(f"token id {outside[0]} is outside the vocabulary of {vocabulary.size}")
    return sorted({*ids, *vocabulary.added})


def resize(model: Decoder, size: int) -> None:
    """Give the model's table and head `size` rows."""
    if size != model.config.vocab_size:
        table, head = model.tables()
        with mx.using_device(model.device):
            model.set_tables(resized(table, size), head and resized(head, size))


@contextmanager
def sized(model: Decoder, size: int) -> Iterator[None]:
    """`resize`, within the block only."""
    tables = model.tables()
    try:
        resize(model, size)
        yield
    finally:
        model.set_tables(*tables)


def base_tables(table: Embedding, head: Linear | None) -> BaseTables:
    """A decoder's `tables` as the adapter formats see them."""
    sites = {TABLE: table, HEAD: head or table}
    shape = table.out_features, table.in_features
    return BaseTables(shape, head is None, lambda key: sites[key].dense_weight().numpy())


def _id_of(tokenizer: Tokenizer, text: str) -> int:
    index, is_known = tokenizer.token_id(text)
    ids = [index] if is_known else tokenizer.encode(text, add_special_tokens=False)
    if len(ids) != 1:
        raise ValueError(f"{text!r} is not one token but {len(ids)}; to add it, use --add-tokens")
    return ids[0]
