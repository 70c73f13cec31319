"""Choosing the next token: the repeat penalty, temperature, top-p, top-k, min-p, then a draw."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Protocol, runtime_checkable

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.generation.generate_config import GenerateConfig


@runtime_checkable
class Sampler(Protocol):
    """One stage of sampling."""

    def sample(self, logits: Array) -> Array:
        """logits [..., V] -> logits [..., V], with -inf for the tokens that are ruled out."""


class Temperature(float):
    """Divides logits. At 0 only the likeliest token is left."""

    def sample(self, logits: Array) -> Array:
        """logits [..., V] -> logits [..., V]."""
        return logits / float(self) if self > 0 else TopKSampler(1).sample(logits)


class TopKSampler(int):
    """Keeps the k likeliest tokens."""

    def sample(self, logits: Array) -> Array:
        """logits [..., V] -> logits [..., V]."""
        k = int(self)
        if not 0 < k < logits.shape[-1]:
            return logits
        kept = mx.argpartition(-logits, k - 1, -1)[..., :k]
        nothing = mx.full(logits.shape, -math.inf, logits.dtype)
        return mx.put_along_axis(nothing, kept, mx.take_along_axis(logits, kept, -1), -1)


class TopP(float):
    """Keeps each token while the probability of the likelier ones is at most p."""

    def sample(self, logits: Array) -> Array:
        """logits [..., V] -> logits [..., V]."""
        if not 0 < self < 1:
            return logits
        order = mx.argsort(-logits, -1)
        ranked = mx.take_along_axis(logits, order, -1)
        before = mx.cumsum(mx.softmax(ranked.astype(mx.DTYPE_FLOAT32)), -1, False, False)
        kept = mx.where(before <= float(self), ranked, -math.inf)
        return mx.put_along_axis(logits, order, kept, -1)


class MinPSampler(float):
    """Keeps the tokens that are at least p times as likely as the likeliest."""

    def sample(self, logits: Array) -> Array:
        """logits [..., V] -> logits [..., V]."""
        if self <= 0:
            return logits
        floor = mx.max_axis(logits, -1, True) + math.log(min(self, 1))
        return mx.where(logits >= floor, logits, -math.inf)


class TokenChooser:
    """Applies a `GenerateConfig` to the rows of one generation, without waiting for any value."""

    def __init__(
        self, config: GenerateConfig, rows: int, vocab_size: int, history: Sequence[int] = ()
    ) -> None:
        self._config = config
        self._filters: list[Sampler] = [
            Temperature(config.temperature),
            TopP(config.top_p),
            TopKSampler(config.top_k),
            MinPSampler(config.min_p),
        ]
        self._seen: Array | None = None  # bool [rows, V]
        if config.repeat_penalty > 1:
            seen = np.zeros((rows, vocab_size), bool)
            seen[:, list(history)] = True
            self._seen = mx.from_numpy(seen)

    def choose(self, logits: Array, position: int) -> Array:
        """logits [rows, V] -> ids [rows, 1] for the token at `position` of the sequence."""
        if self._seen is None:
            return self._pick(logits, position)
        penalty = self._config.repeat_penalty
        penalised = mx.where(logits > 0, logits / penalty, logits * penalty)
        ids = self._pick(mx.where(self._seen, penalised, logits), position)
        self._seen = mx.put_along_axis(self._seen, ids, mx.array(True), -1)
        return ids

    def select(self, rows: Array) -> None:
        """Go on with only these rows."""
        if self._seen is not None:
            self._seen = mx.take(self._seen, rows, 0)

    def _pick(self, logits: Array, position: int) -> Array:
        seed = self._config.seed
        if self._config.temperature < np.finfo(np.float32).tiny:
            return mx.argmax(logits, -1, True)
        # With the likeliest at 0, no temperature is small enough to overflow.
        logits = logits - mx.max_axis(logits, -1, True)
        for stage in self._filters:
            logits = stage.sample(logits)
        # A seeded draw depends on the position alone, so a restored session draws the same.
        with nullcontext() if seed is None else mx.random_stream(_key(seed, position)):
            return mx.expand_dims(mx.random_categorical(logits), -1)


def _key(seed: int, position: int) -> Array:
    mixed = np.random.SeedSequence([seed, position]).generate_state(1, np.uint64)
    return mx.random_key(int(mixed[0]))
