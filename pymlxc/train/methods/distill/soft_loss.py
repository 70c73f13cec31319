"""The soft targets and their losses, on arrays (Hinton, Vinyals and Dean, 2015)."""

from pymlxc import core as mx
from pymlxc.core import Array

# Finite, so that no gradient is NaN, and low enough to count for nothing in a logsumexp.
_EXCLUDED = -1e30


def log_probabilities(logits: Array, vocab: int, temperature: float) -> Array:
    """logits [n, head] -> float32 log-probabilities [n, vocab] over the first `vocab` ids."""
    if logits.shape[-1] > vocab:
        logits = logits[:, :vocab]
    logits = logits.astype(mx.DTYPE_FLOAT32)
    return mx.log_softmax(logits if temperature == 1 else logits / temperature)


def top_ids(log_probs: Array, k: int) -> Array:
    """log_probs [n, vocab] -> the `k` likeliest ids [n, k], in no particular order."""
    return mx.argpartition(-log_probs, k - 1, -1)[:, :k].astype(mx.DTYPE_INT32)


def lumped(log_probs: Array, ids: Array) -> Array:
    """log_probs [n, vocab], ids [n, k] -> [n, k + 1]: those ids, then all the others as one.

    Both sides stay distributions, so their KL is 0 for equal models and never above the full KL.
    """
    excluded = mx.full(ids.shape, _EXCLUDED, mx.DTYPE_FLOAT32)
    others = mx.put_along_axis(mx.zeros(log_probs.shape, mx.DTYPE_FLOAT32), ids, excluded, -1)
    rest = mx.logsumexp(log_probs + others, -1, True)
    return mx.concatenate([mx.take_along_axis(log_probs, ids, -1), rest], -1)


def kl_and_entropy(teacher: Array, student: Array) -> tuple[Array, Array]:
    """Log-probabilities [n, m] -> KL(teacher || student) [n], and the teacher's entropy [n]."""
    p = mx.exp(teacher)
    return mx.sum(p * (teacher - student), -1), -mx.sum(p * teacher, -1)
