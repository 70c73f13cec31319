"""From samples to token ids and the weight of each in the loss."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from pymlxc.models.batch import TokenRow
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.chat_rows import ChatWriter, TextRow
from pymlxc.train.data.messages import is_reply
from pymlxc.train.data.record import DataError
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.shapes import as_context

_PLAIN_PAIRS = (
    "join a prompt to its response as plain text, although the model has a chat template; "
    "pass --as-chat, or DatasetConfig(as_chat=True), to use it"
)


class Encoded(NamedTuple):
    """A sample's rows, and phrases that complete "3 of 10 samples ..." for what it lost."""

    rows: list[TokenRow]
    notices: tuple[str, ...] = ()


class SampleEncoder:
    """Tokenises samples as generation will, so that the model is trained on what it will see."""

    def __init__(
        self, tokenizer: Tokenizer | None, no_eos: bool = False, train_on: str = "replies"
    ) -> None:
        self._given_tokenizer = tokenizer
        self._no_eos, self._train_on = no_eos, train_on
        self._writers: dict[str, ChatWriter] = {}

    def encode(self, sample: SFTSample) -> list[TokenRow]:
        """The sample's rows: one, or several if its template rewrites earlier turns."""
        return self.encode_many([sample])[0].rows

    def encode_many(self, samples: Sequence[SFTSample], limit: int = 0) -> list[Encoded]:
        """Each sample's rows, from one call of the tokenizer.

        Text far beyond `limit` tokens is not tokenised. Its row then ends in one more target,
        beyond the limit, which stands for those that were dropped.
        """
        if self._train_on != "replies":
            samples = [_last_reply_only(sample, self._train_on == "all") for sample in samples]
        written = [self._write(sample, limit) for sample in samples]
        texts = [
            (self._shortened(row, limit) if limit else row, not sample.messages)
            for sample, (rows, _) in zip(samples, written, strict=True)
            for row in rows
        ]
        tokenised = self._tokenise(texts)
        return [
            Encoded([_given(sample)])
            if len(sample.ids)
            else Encoded([next(tokenised) for _ in rows], notices)
            for sample, (rows, notices) in zip(samples, written, strict=True)
        ]

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._given_tokenizer is None:
            raise DataError("without a tokenizer, rows must be token ids")
        return self._given_tokenizer

    def _write(self, sample: SFTSample, limit: int) -> tuple[list[TextRow], tuple[str, ...]]:
        if len(sample.ids) or not (sample.messages or sample.text or sample.response):
            return [], ()
        if sample.messages:
            fixed = sample.template
            if fixed not in self._writers:
                self._writers[fixed] = ChatWriter(self._tokenizer, fixed, self._no_eos)
            return self._writers[fixed].write(sample, limit)
        if sample.text:
            return [TextRow(["", sample.text], not self._no_eos)], ()
        row = TextRow([sample.prompt, sample.response], not self._no_eos)
        return [row], (_PLAIN_PAIRS,) if self._tokenizer.is_bypassed_by(sample.prompt) else ()

    def _shortened(self, row: TextRow, limit: int) -> TextRow:
        text = "".join(row.pieces)
        room = len(self._tokenizer.start_of(text, limit))
        if room == len(text):
            return row
        starts = accumulate(map(len, row.pieces), initial=0)
        pieces = [piece[: max(room - start, 0)] for piece, start in zip(row.pieces, starts)]  # noqa: B905
        pieces[-1] += "."
        return TextRow(pieces, row.eos)

    def _tokenise(self, texts: list[tuple[TextRow, bool]]) -> Iterator[TokenRow]:
        """Rows of ids from rows of text, each with whether it is plain text, which may need BOS.

        Pieces are tokenised apart, so that a prompt has the ids that it will have when it is sent.
        """
        tokenizer = self._tokenizer
        encoded = tokenizer.encode_pieces([row.pieces for row, _ in texts])
        bos = [tokenizer.bos_token()] if tokenizer.adds_bos else []
        eos = [tokenizer.eos_token()] if tokenizer.has_eos_token() else []
        ids: list[int] = []
        runs: list[int] = []  # lengths, by turns out of the loss and in it
        bounds = [0]
        for (row, is_plain), pieces in zip(texts, encoded, strict=True):
            if is_plain and (pieces[0] or pieces[1])[:1] != bos:
                pieces[0] = bos + pieces[0]
            if row.eos and pieces[-1][-1:] != eos:
                pieces[-1] = pieces[-1] + eos
            for piece in pieces:
                ids += piece
            runs += map(len, pieces)
            bounds.append(len(ids))
        tokens = np.array(ids, np.int32)
        weights = np.repeat(np.resize(np.array([0, 1], np.float32), len(runs)), runs)
        if self._train_on == "all":
            weights[:] = 1
        # Nothing comes before a row's first token to predict it from.
        weights[[start for start in bounds if start < len(ids)]] = 0
        for start, end in pairwise(bounds):
            yield TokenRow(tokens[start:end], weights[start:end])


def _last_reply_only(sample: SFTSample, for_all: bool) -> SFTSample:
    """The sample with its earlier replies as context, so that a chat is one row."""
    last = max((at for at, turn in enumerate(sample.messages) if is_reply(turn)), default=0)
    messages = [*map(as_context, sample.messages[:last]), *sample.messages[last:]]
    return replace(sample, messages=messages, weights=[] if for_all else sample.weights)


def _given(sample: SFTSample) -> TokenRow:
    count = len(sample.ids)
    weights = np.array(sample.weights if len(sample.weights) else np.ones(count), np.float32)
    if len(weights) != count:
        raise DataError(f"the sample has {len(weights)} weights for {count} token ids")
    weights[:1] = 0
    return TokenRow(np.array(sample.ids, np.int32), weights)
