"""The generation engine, on token ids. Every way to generate goes through it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.common.cancel import check_cancel
from pymlxc.core import Array
from pymlxc.generation.generate_config import GenerateConfig
from pymlxc.generation.sampling import TokenChooser
from pymlxc.models.batch import checked_ids
from pymlxc.models.decoder import Decoder
from pymlxc.models.mixer import State
from pymlxc.models.step import TokenStep

__all__ = ["Context", "GenerateConfig", "checked_prompt", "decode", "prefill", "sample_batch"]

# Prompts are read in pieces of this many positions, which bounds attention's memory.
PREFILL_CHUNK = 512
_NAN_CHECK_EVERY = 16  # tokens; a look at each would slow decoding


@dataclass
class Context:
    """What a decoder has read of some rows, and its logits [rows, V] for their next tokens."""

    decoder: Decoder
    caches: list[State]
    logits: Array
    starts: Array | None = None  # int32 [rows, 1]: where each row begins after its left padding
    step: TokenStep | None = None  # It holds the weights, so it lives no longer than the context.

    @property
    def length(self) -> int:
        """The positions read so far, padding included."""
        return self.caches[0].offset()

    def advance(self, ids: Array) -> None:
        """Read one more token [rows, 1] in each row. Nothing is evaluated."""
        self.step = self.step or TokenStep(self.decoder)
        self.logits = self.step.next_logits(ids, self.caches, self.starts)

    @contextmanager
    def whole_step(self) -> Iterator[None]:
        """Take back a token that was only partly read when an error or Ctrl-C came."""
        length, logits = self.length, self.logits
        # Trimming is free until it is needed, and copying is not.
        earlier = [cache if hasattr(cache, "trim") else cache.copy() for cache in self.caches]
        try:
            yield
        except BaseException:
            for cache in earlier:
                if hasattr(cache, "trim"):
                    cache.trim(cache.offset() - length)
            self.caches, self.logits = earlier, logits
            raise

    def select(self, rows: Array) -> None:
        """Go on with these rows, which may repeat."""
        for cache in self.caches:
            cache.select(rows)
        self.logits = mx.take(self.logits, rows, 0)
        if self.starts is not None:
            self.starts = mx.take(self.starts, rows, 0)

    def copy(self) -> "Context":
        """An independent context that shares memory with this one until either advances."""
        return replace(self, caches=[cache.copy() for cache in self.caches], step=None)


def checked_prompt(decoder: Decoder, ids: Sequence[int], held: int = 0) -> list[int]:
    """The ids as a list, if the model can continue them after `held` earlier positions."""
    if not len(ids):
        raise ValueError("the prompt is empty")
    limit = decoder.config.context_length
    if held + len(ids) > limit and not decoder.context_limit:
        earlier = f" after the session's {held:,}," if held else ""
        raise ValueError(
            f"the prompt has {len(ids):,} tokens{earlier} and the model's context holds {limit:,}; "
            "shorten it, or load the model with a context length to attend to its end only"
        )
    prompt: list[int] = checked_ids(ids, decoder.config.vocab_size).tolist()
    return prompt


def prefill(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    cancel: threading.Event | None = None,
    caches: list[State] | None = None,
) -> Context:
    """Read checked prompts, each distinct one once. `caches` continues a single earlier row."""
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    tokens, starts = _left_padded(list(distinct))
    with mx.using_device(decoder.device):
        caches = caches or decoder.generation_cache()
        held = caches[0].offset()
        long = decoder.positions.long_at(held + tokens.shape[1], held, starts)
        for begin in range(0, tokens.shape[1], PREFILL_CHUNK):
            check_cancel(cancel)
            if begin:
                # The caches alone, so that the head runs for the last piece only.
                mx.eval(*(array for cache in caches for array in cache.state()))
            piece = mx.from_numpy(tokens[:, begin : begin + PREFILL_CHUNK])
            first = None if starts is None else mx.broadcast_to(starts, piece.shape)
            logits = decoder.next_logits(piece, caches, first, long)
        context = Context(decoder, caches, logits, starts)
        if len(distinct) < len(prompts):
            context.select(_indices([distinct[tuple(prompt)] for prompt in prompts]))
        _refuse_nan(context.logits, decoder)
    return context


def _refuse_nan(logits: Array, decoder: Decoder) -> None:
    """Otherwise the reply would be arbitrary tokens, which often read as no text at all."""
    if mx.any(mx.is_nan(logits)).item():
        raise ValueError(
            "the model's logits are NaN: its weights or KV cache are damaged, "
            f"or its activations overflow {decoder.dtype}"
        )


def decode(
    context: Context,
    config: GenerateConfig,
    cancel: threading.Event | None = None,
    history: Sequence[int] = (),
) -> Iterator[dict[int, int]]:
    """Yield each step's token for every unfinished row, stop tokens included.

    The context has always read what was yielded. `history` counts for the repeat penalty.
    """
    decoder, stops = context.decoder, stop_ids(context.decoder, config)
    rows = list(range(context.logits.shape[0]))
    with mx.using_device(decoder.device):
        chooser = TokenChooser(config, len(rows), decoder.config.vocab_size, history)
        following = chooser.choose(context.logits, context.length)
    for left in reversed(range(config.max_tokens)):
        check_cancel(cancel)
        with mx.using_device(decoder.device), context.whole_step():
            chosen, logits = following, context.logits
            mx.eval_async(chosen)
            # The next step's graph is built while this one runs. It costs nothing if never needed.
            context.advance(chosen)
            following = chooser.choose(context.logits, context.length)
            step = dict(zip(rows, chosen.ints(), strict=True))
            going = [place for place, token in enumerate(step.values()) if token not in stops]
            # A NaN stays in the cache, so a look now and then, and at each reply's end, finds it.
            if left % _NAN_CHECK_EVERY == 0 or len(going) < len(rows):
                _refuse_nan(logits, decoder)
            if 0 < len(going) < len(rows):
                kept, rows = _indices(going), [rows[place] for place in going]
                context.select(kept)
                chooser.select(kept)
                following = mx.take(following, kept, 0)
        yield step
        if not going:
            return


def stop_ids(decoder: Decoder, config: GenerateConfig) -> frozenset[int]:
    """The model's stop tokens and the caller's."""
    return decoder.stop_ids.union(config.stop_tokens)


def complete(context: Context, config: GenerateConfig) -> list[list[int]]:
    """Decode every row to its end, and return the new ids with the stop token, if one came."""
    completions: list[list[int]] = [[] for _ in range(context.logits.shape[0])]
    for step in decode(context, config):
        for row, token in step.items():
            completions[row].append(token)
    return completions


def sample_batch(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    config: GenerateConfig,
    key: Array | None = None,
) -> list[list[int]]:
    """Continue prompts together, with draws that derive from `key`. Stop tokens are included."""
    if not prompts:
        return []
    context = prefill(decoder, [checked_prompt(decoder, prompt) for prompt in prompts])
    with nullcontext() if key is None else mx.random_stream(key):
        return complete(context, config)


def _left_padded(prompts: list[tuple[int, ...]]) -> tuple[NDArray[np.int32], Array | None]:
    """Tokens [rows, L] that all end together, and where each row starts if any is padded."""
    length = max(map(len, prompts))
    starts = np.array([[length - len(prompt)] for prompt in prompts], np.int32)
    padded = [(0,) * (length - len(prompt)) + prompt for prompt in prompts]
    return np.array(padded, np.int32), mx.from_numpy(starts) if starts.any() else None


def _indices(rows: list[int]) -> Array:
    return mx.from_numpy(np.array(rows, np.int32))
