"""GRPO's objective, for each completion token.

It is the clipped surrogate with the k3 estimate of KL from DeepSeekMath (Shao et al., 2024). The
trainer averages it over all of a step's tokens, as DAPO does (Yu et al., 2025), not over each
completion first, which would favour long wrong answers.
"""

from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.batch import TokenBatch
from pymlxc.models.decoder import Decoder
from pymlxc.nn.loss import linear_token_cross_entropy

# exp(20) is 5e8, so a gradient's squared norm still fits float32.
_MAX_LOG_RATIO = 20.0


class TokenTerms(NamedTuple):
    """Each [N]: the loss, the KL estimate, and 1 where clipping removed the gradient."""

    loss: Array
    kl: Array
    clipped: Array


def batch_log_probs(
    decoder: Decoder, batch: TokenBatch, temperature: float, checkpoint: bool = False
) -> Array:
    """The log-probabilities [N] of a batch's targets, at the temperature of sampling."""
    # The head has no bias, so dividing its input and its soft cap divides the logits.
    hidden = decoder.hidden_states(batch, checkpoint) / temperature
    softcap = decoder.logit_softcap / temperature
    return -linear_token_cross_entropy(hidden, decoder.head, batch.targets, softcap)


def token_terms(
    log_probs: Array,
    old_log_probs: Array,
    reference_log_probs: Array,
    advantages: Array,
    clip_epsilon: float,
    kl_coefficient: float,
) -> TokenTerms:
    """`-min(r A, clip(r, 1 - eps, 1 + eps) A) + beta (exp(d) - d - 1)` for arrays of shape [N].

    `r` is our probability over that at sampling; `d` is the reference's log-probability less ours.
    """
    ratio = mx.exp(_bounded(log_probs - old_log_probs))
    plain = ratio * advantages
    limited = mx.clip(ratio, 1 - clip_epsilon, 1 + clip_epsilon) * advantages
    is_clipped = limited < plain
    gap = _bounded(reference_log_probs - log_probs)
    kl = mx.exp(gap) - gap - 1
    loss = kl * kl_coefficient - mx.where(is_clipped, limited, plain)
    return TokenTerms(loss, kl, is_clipped.astype(mx.DTYPE_FLOAT32))


def _bounded(log_ratio: Array) -> Array:
    return mx.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
