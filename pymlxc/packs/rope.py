"""Rotary position settings and the frequencies that they give."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pymlxc.packs.settings import Settings

PARTIAL = "partial_rotary_factor"
# The "mrope" keys share the pairs among an image's three axes, which for text are all the same.
_COMMON_KEYS = {"type", "rope_type", "rope_theta", PARTIAL, "mrope_section", "mrope_interleaved"}
ORIGINAL_LENGTH = "original_max_position_embeddings"
_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "proportional": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor", ORIGINAL_LENGTH},
    "yarn": {
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "finetuned",  # a note on the model's history, with no effect
        ORIGINAL_LENGTH,
    },
}


@dataclass(frozen=True)
class RopeConfig:
    """How one kind of layer rotates its queries and keys.

    `llama3` and `yarn` slow down, by `factor`, the pairs that turn fewer than `slow_turns` times
    in `original_length` positions, leave those that turn more than `fast_turns` times, and blend
    between. `proportional` rotates only the first `share` of the pairs. `longrope` slows each pair
    by its own factor, from `long_factors` in rows of more than `original_length` positions.

    Below 1, `part` is how much of a head is rotated, as if it were a narrower head.
    """

    kind: str = "default"
    theta: float = 10000.0
    factor: float = 1.0
    original_length: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    share: float = 1.0
    truncate: bool = True
    magnitude: float = 1.0  # multiplies the rotated vectors
    part: float = 1.0
    factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def for_long_rows(self) -> "RopeConfig":
        """What applies to rows of more than `original_length` positions."""
        return replace(self, factors=self.long_factors)

    def inverse_frequencies(self, head_dim: int) -> NDArray[np.float64]:
        """Radians a position for each pair of features that is rotated."""
        head_dim = int(head_dim * self.part)
        pairs = np.arange(head_dim // 2, dtype=np.float64)
        plain = self.theta ** (-2 * pairs / head_dim)
        if self.factors:
            return np.asarray(plain / self.factors, np.float64)
        if self.kind == "llama3":
            turns = self.original_length * plain / math.tau
            slowed = (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
        elif self.kind == "yarn":
            low, high = self._yarn_range(head_dim)
            slowed = (pairs - low) / ((high - low) or 1e-3)
        else:
            slowed = np.ones_like(pairs)
        slowed = np.clip(slowed, 0, 1)
        frequencies = np.asarray(plain * (1 - slowed + slowed / self.factor), np.float64)
        frequencies[int(self.share * head_dim // 2) :] = 0
        return frequencies

    def _yarn_range(self, head_dim: int) -> tuple[float, float]:
        """The pairs between which YaRN blends."""
        low, high = (
            head_dim / 2 * math.log(self.original_length / (turns * math.tau), self.theta)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, head_dim - 1)


def parse_rope(settings: Settings, theta: float, text: Settings) -> RopeConfig:
    """Read a `rope_parameters` or `rope_scaling` object of the config `text`.

    `theta` applies if it names none.
    """
    kind_key = "rope_type" if settings.get("rope_type") else "type"
    kind = settings.get(kind_key, "default")
    if not isinstance(kind, str) or kind not in _KEYS:
        raise settings.unsupported(kind_key, f"the supported types are {', '.join(_KEYS)}")
    for key in sorted(settings.values.keys() - _COMMON_KEYS - _KEYS[kind]):
        if settings.get(key) is not None:
            raise settings.unsupported(key, f"rope type {kind!r} has no such setting")
    theta = settings.positive("rope_theta", theta)
    if theta <= 1:
        raise ValueError(f"rope_theta must be above 1, got {theta}")
    share = settings.positive(PARTIAL, text.positive(PARTIAL, 1.0))
    if share > 1:
        raise ValueError(f"{PARTIAL} must be at most 1, got {share}")
    if kind == "proportional":
        return RopeConfig(kind, theta, settings.positive("factor", 1.0), share=share)
    return replace(_parse_scaling(settings, kind, theta, text), part=share)


def _parse_scaling(settings: Settings, kind: str, theta: float, text: Settings) -> RopeConfig:
    if kind == "default":
        return RopeConfig(kind, theta)
    if kind == "linear":
        return RopeConfig(kind, theta, settings.positive("factor"))
    context_length = text.integer("max_position_embeddings")
    original = text.integer(ORIGINAL_LENGTH, settings.integer(ORIGINAL_LENGTH, context_length))
    if kind == "longrope":
        return _parse_longrope(settings, theta, original, context_length)
    if kind == "yarn":
        return _parse_yarn(settings, theta, original, context_length)
    slow, fast = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if fast <= slow:
        raise settings.unsupported("high_freq_factor", "it must be above low_freq_factor")
    return RopeConfig(kind, theta, settings.positive("factor"), original, slow, fast)


def _parse_longrope(settings: Settings, theta: float, original: int, context: int) -> RopeConfig:
    short, long = (
        tuple(item.positive(key) for item in settings.items(key))
        for key in ("short_factor", "long_factor")
    )
    factor = max(settings.positive("factor", context / original), 1.0)
    magnitude = math.sqrt(1 + math.log(factor, max(original, 2)))
    return RopeConfig(
        "longrope",
        theta,
        original_length=original,
        magnitude=settings.positive("attention_factor", magnitude),
        factors=short,
        long_factors=long,
    )


def _parse_yarn(settings: Settings, theta: float, original: int, context_length: int) -> RopeConfig:
    factor = settings.positive("factor", context_length / original)
    growth = 0.1 * math.log(max(factor, 1.0))
    above, below = settings.optional("mscale"), settings.optional("mscale_all_dim")
    magnitude = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return RopeConfig(
        "yarn",
        theta,
        factor,
        original,
        slow_turns=settings.optional("beta_slow") or 1.0,
        fast_turns=settings.optional("beta_fast") or 32.0,
        truncate=settings.flag("truncate", True),
        magnitude=settings.positive("attention_factor", magnitude),
    )
