"""Between the engine's token ids and a caller's text: prompts, whole characters and timing."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pymlxc import core as mx
from pymlxc.generation.generate import checked_prompt
from pymlxc.generation.results import Message, Messages, Metrics, Prompt, Token
from pymlxc.generation.thoughts import split_thought
from pymlxc.models.decoder import Decoder
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.packs.tokenizer_stream import StreamDecoder

# Enough tokens to hold a character's bytes and the word before it.
_LEAD_IN = 16
_CUE_TOKENS = 32  # enough of a prompt's end to see whether it opens a thought


def encode_prompt(decoder: Decoder, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
    """Checked ids for text, or for ids. Text that spells out its BOS does not get a second."""
    if not isinstance(prompt, str):
        if isinstance(prompt, bytes) or not hasattr(prompt, "__len__"):
            raise TypeError(f"a prompt must be text or token ids, got {type(prompt).__name__}")
        return checked_prompt(decoder, prompt)
    tokenizer = decoder.tokenizer()
    ids = tokenizer.encode(prompt, add_special_tokens)
    doubled = add_special_tokens and tokenizer.adds_bos and ids[:2] == [tokenizer.bos()] * 2
    return checked_prompt(decoder, ids[1:] if doubled else ids)


def encode_plain(decoder: Decoder, text: str) -> list[int]:
    """Checked ids for text as training has it: after one BOS, and with no EOS appended."""
    tokenizer = decoder.tokenizer()
    ids = tokenizer.encode(text, add_special_tokens=False)
    return checked_prompt(decoder, with_bos(tokenizer, ids))


def with_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The ids after one BOS, for a model that expects it."""
    bos = tokenizer.bos_token()
    return [bos, *ids] if tokenizer.adds_bos and ids[:1] != [bos] else ids


def encode_continuation(decoder: Decoder, more: Prompt, held: int) -> list[int]:
    """Checked ids for what follows `held` positions, without the space that may begin a text."""
    if isinstance(more, str):
        more = decoder.tokenizer().encode_pieces([["\n", more]])[0][1]
    return checked_prompt(decoder, encode_prompt(decoder, more), held)


def encode_chat(
    decoder: Decoder, messages: Messages, template: Mapping[str, Any] | None = None
) -> list[int]:
    """The conversation in the model's chat template, up to the cue for its reply."""
    if isinstance(messages, str | Message | Mapping):
        raise TypeError(f"messages must be a list of messages, got {messages!r:.60}")
    if not messages:
        raise ValueError("the conversation has no messages")
    text = decoder.tokenizer().render_prompt(messages, **(template or {}))
    return encode_prompt(decoder, text, add_special_tokens=False)


class Reply(NamedTuple):
    """A turn's thought and its text after that. `words` are its ids without those that stop it."""

    thought: str
    text: str
    words: list[int]


def decode_reply(
    decoder: Decoder, prompt: Sequence[int], ids: Sequence[int], whole: bool = False
) -> Reply:
    """The turn that follows a prompt. One without a stop token was cut, unless it is `whole`."""
    decode = decoder.tokenizer().decode
    words = [token for token in ids if token not in decoder.stop_ids]
    cut = not whole and len(words) == len(ids)
    # Some families mark a thought with special tokens, so those are spelled out.
    cue = decode(prompt[-_CUE_TOKENS:], False)
    return Reply(*split_thought(decode(words, False), cue, cut), words)


def stream_after(decoder: Decoder, ids: Sequence[int]) -> StreamDecoder | None:
    """A decoder for the text that follows `ids`, or None for a model without a tokenizer.

    Having seen them, it keeps the space before the first word and completes a split character.
    """
    if not decoder.has_tokenizer:
        return None
    stream = decoder.tokenizer().stream_decoder()
    for token in ids[-_LEAD_IN:]:
        stream.push(token)
    return stream


def as_tokens(decoder: Decoder, prompt: Sequence[int], ids: Iterable[int]) -> Iterator[Token]:
    """Give each id the text that it completes. A character cut off at the end is left out."""
    stream = stream_after(decoder, prompt)
    if stream is None:
        yield from map(Token, ids)
        return
    stream.flush()
    # A token without text waits for the next, since the last one has to carry what is held back.
    waiting = None
    for token_id in ids:
        token = Token(token_id, stream.push(token_id))
        if waiting is not None:
            yield waiting
        waiting = None if token.text else token
        if token.text:
            yield token
    if waiting is not None:
        yield Token(waiting.id, stream.flush().rstrip("\N{REPLACEMENT CHARACTER}"))


class Meter:
    """Adds up the time spent in the engine, leaving out the caller's time between tokens."""

    def __init__(self) -> None:
        self._totals = Metrics()
        self.resume()

    def resume(self) -> None:
        """Start timing the next piece of work."""
        self._since = time.perf_counter()

    def prefilled(self, tokens: int) -> None:
        """Count the time since the last call as reading this many prompt tokens."""
        self._totals.prompt_tokens += tokens
        self._totals.prefill_duration += time.perf_counter() - self._since
        self.resume()

    def decoded(self, tokens: int) -> None:
        """Count the time since the last call as generating this many tokens."""
        self._totals.generated_tokens += tokens
        self._totals.decode_duration += time.perf_counter() - self._since
        self.resume()

    def metrics(self) -> Metrics:
        """The totals, with their rates and the memory in use now."""
        totals = self._totals
        totals.total_duration = totals.prefill_duration + totals.decode_duration
        if totals.prefill_duration:
            totals.prefill_tokens_per_sec = totals.prompt_tokens / totals.prefill_duration
        if totals.decode_duration:
            totals.decode_tokens_per_sec = totals.generated_tokens / totals.decode_duration
        totals.peak_memory_bytes = mx.get_peak_memory()
        totals.active_memory_bytes = mx.get_active_memory()
        return totals
