"""The loss of each pair of replies, as TRL defines it. docs/preferences.md cites the papers."""

from collections.abc import Callable
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.train.methods.preference.settings import DPOSettings

# The odds of a reply that is certain would be infinite.
_NEARLY_ZERO = -1e-12


class Replies(NamedTuple):
    """One side of a batch of pairs, each [pairs]. Log-probabilities are sums over a reply."""

    log_probs: Array
    reference_log_probs: Array
    lengths: Array


class PairLoss(NamedTuple):
    """`score` rates one side, and `loss` takes the chosen side's score less the rejected one's."""

    score: Callable[[Replies], Array]
    loss: Callable[[Array, DPOSettings], Array]
    has_reference: bool = True


def log_sigmoid(x: Array) -> Array:
    return -mx.logaddexp(0.0, -x)


def log_ratio(side: Replies) -> Array:
    return side.log_probs - side.reference_log_probs


def mean_log_prob(side: Replies) -> Array:
    return side.log_probs / side.lengths


def log_odds(side: Replies) -> Array:
    mean = mx.minimum(mean_log_prob(side), _NEARLY_ZERO)
    return mean - mx.log(-mx.expm1(mean))


def _sigmoid(gap: Array, settings: DPOSettings) -> Array:
    return -log_sigmoid(settings.beta * gap)


def _robust(gap: Array, settings: DPOSettings) -> Array:
    flipped = settings.label_smoothing
    both = (1 - flipped) * _sigmoid(gap, settings) - flipped * _sigmoid(-gap, settings)
    return both / (1 - 2 * flipped)


def _simpo(gap: Array, settings: DPOSettings) -> Array:
    margin, flipped = settings.beta * gap - settings.simpo_gamma, settings.label_smoothing
    return -(1 - flipped) * log_sigmoid(margin) - flipped * log_sigmoid(-margin)


LOSSES = {
    "sigmoid": PairLoss(log_ratio, _sigmoid),
    "hinge": PairLoss(log_ratio, lambda gap, it: mx.maximum(1 - it.beta * gap, 0.0)),
    "ipo": PairLoss(
        lambda side: log_ratio(side) / side.lengths,
        lambda gap, it: mx.square(gap - 1 / (2 * it.beta)),
    ),
    "robust": PairLoss(log_ratio, _robust),
    # The objective adds the chosen row's cross-entropy.
    "orpo": PairLoss(log_odds, lambda gap, it: -it.beta * log_sigmoid(gap), has_reference=False),
    "simpo": PairLoss(mean_log_prob, _simpo, has_reference=False),
}
