"""From a sample to token ids and the weight of each in the loss."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pymlxc.models.batch import TokenRow
from pymlxc.packs.chat_template import native_chat
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.masking import MarkedText, ReplyFinder, Tools
from pymlxc.train.data.messages import ChatMessage, read_messages
from pymlxc.train.data.record import DataError
from pymlxc.train.data.sample import SFTSample


class SampleEncoder:
    """Tokenises samples as generation will, so that the model is trained on what it will see."""

    def __init__(self, tokenizer: Tokenizer | None, no_eos: bool = False) -> None:
        self._given_tokenizer = tokenizer
        self._no_eos = no_eos
        self._finders: dict[str, ReplyFinder] = {}

    def encode(self, sample: SFTSample) -> Iterator[TokenRow]:
        """The sample's rows: one, or ever longer ones if its template rewrites earlier turns."""
        if len(sample.ids):
            yield _row(sample.ids, sample.weights if len(sample.weights) else None)
        elif sample.messages:
            finder = self._finder(sample.template)
            # A sample that was built by hand has not been through the reader.
            messages = sample.messages if sample.origin else read_messages(sample.messages, "chat")
            for text in finder.find(messages, sample.tools or None):
                yield self._chat_row(text, finder.ends_turns)
        elif sample.text:
            yield self._pair_row("", sample.text)
        elif sample.response:
            yield self._pair_row(sample.prompt, sample.response)

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._given_tokenizer is None:
            raise DataError("without a tokenizer, rows must be token ids")
        return self._given_tokenizer

    def _with_eos(self, ids: list[int]) -> list[int]:
        if self._no_eos or not self._tokenizer.has_eos_token():
            return ids
        eos = self._tokenizer.eos_token()
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def _pair_row(self, prompt: str, response: str) -> TokenRow:
        head = self._tokenizer.encode(prompt, add_special_tokens=False)
        tail = self._with_eos(self._tokenizer.encode(response, add_special_tokens=False))
        ids = with_bos(self._tokenizer, head + tail)
        return _row(ids, [0.0] * (len(ids) - len(tail)) + [1.0] * len(tail))

    def _chat_row(self, marked: MarkedText, ends_turn: bool) -> TokenRow:
        ids, offsets = self._tokenizer.encode_with_offsets(marked.text)
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        if not ends_turn:
            ids = self._with_eos(ids)
        weights = np.zeros(len(ids), np.float32)
        weights[len(offsets) :] = 1
        for start, end in marked.spans:
            # Some tokenizers give a token of spaces no width, so either edge may place it.
            inside = ((ends > start) | (starts >= start)) & (starts < end)
            weights[np.flatnonzero(inside)] = 1
        return _row(ids, weights)

    def _finder(self, template: str) -> ReplyFinder:
        """The finder for one of go-mlx's fixed templates, or with "" for the model's own."""

        def fixed(messages: list[ChatMessage], cue: bool, tools: Tools) -> str:
            return native_chat(messages, template, cue)

        if template not in self._finders:
            render = fixed if template else self._tokenizer.render_chat
            self._finders[template] = ReplyFinder(render, self._tokenizer)
        return self._finders[template]


def with_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The ids after one BOS, for a model that expects it."""
    bos = tokenizer.bos_token()
    return [bos, *ids] if tokenizer.adds_bos and ids[:1] != [bos] else ids


def _row(ids: list[int], weights: list[float] | NDArray[np.float32] | None) -> TokenRow:
    values = np.ones(len(ids), np.float32) if weights is None else np.array(weights, np.float32)
    if len(values) != len(ids):
        raise DataError(f"the sample has {len(values)} weights for {len(ids)} token ids")
    values[:1] = 0  # nothing comes before the first token to predict it from
    return TokenRow(np.array(ids, np.int32), values)
