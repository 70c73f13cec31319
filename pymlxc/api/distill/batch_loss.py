"""go-mlx's distillation loss, on the host in float64, for runners that bring their own logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pymlxc.api.distill.config import DISTILL_LOSS_KL, DistillConfig
from pymlxc.api.distill.results import DistillLoss
from pymlxc.core import Array

#: [batch][position][vocab], as nested lists (whose rows may differ in length) or as an array.
DistillLogits: TypeAlias = Sequence[Sequence[Sequence[float]]] | NDArray[Any] | Array

_CHUNK_VALUES = 1 << 21
_ROUNDING = 1e-12


def distillation_batch_loss(
    teacher: DistillLogits,
    student: DistillLogits,
    mask: Sequence[Sequence[float]] | NDArray[Any] | None = None,
    cfg: DistillConfig | None = None,
) -> DistillLoss:
    """The mean soft loss over the positions whose mask is above 0, or over all without a mask.

    With `p = softmax(teacher / T)` and `q = softmax(student / T)`, the soft cross-entropy is
    `-sum(p log q)` and KL is that less the teacher's entropy. There is no T^2 factor.
    """
    cfg = replace(cfg or DistillConfig())
    cfg.check()
    teacher_rows, student_rows = _rows(teacher), _rows(student)
    if len(teacher_rows) != len(student_rows):
        raise ValueError(
            f"the teacher's logits have {len(teacher_rows)} rows and the student's "
            f"{len(student_rows)}"
        )
    if not any(map(len, (*teacher_rows, *student_rows))):
        raise ValueError("the teacher's and the student's logits are empty")
    cross, entropy, tokens = 0.0, 0.0, 0
    for index, pair in enumerate(zip(teacher_rows, student_rows, strict=True)):
        taught, learnt = _matrices(*pair, index)
        chosen = _selected(mask, index, len(taught))
        step = max(1, _CHUNK_VALUES // max(1, taught.shape[1]))
        for start in range(0, len(chosen), step):
            part = chosen[start : start + step]
            log_p = _log_softmax(taught[part], cfg.temperature, "teacher")
            log_q = _log_softmax(learnt[part], cfg.temperature, "student")
            p = np.exp(log_p)
            cross -= float((p * log_q).sum())
            entropy -= float((p * log_p).sum())
        tokens += len(chosen)
    if not tokens:
        raise ValueError("the mask selects no position of the logits")
    cross, entropy = cross / tokens, entropy / tokens
    kl = 0.0 if -_ROUNDING < cross - entropy < 0 else cross - entropy
    value = kl if cfg.loss == DISTILL_LOSS_KL else cross
    return DistillLoss(value, kl, cross, entropy, tokens, cfg.temperature, cfg.loss)


def _rows(logits: Any) -> Sequence[Any]:
    return [logits[row] for row in range(logits.shape[0])] if isinstance(logits, Array) else logits


def _matrices(teacher: Any, student: Any, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
    if not len(teacher) and not len(student):
        return np.zeros((0, 1)), np.zeros((0, 1))
    try:
        taught, learnt = np.asarray(teacher, np.float32), np.asarray(student, np.float32)
    except ValueError:
        raise ValueError(f"row {index} of the logits is not [position][vocab] numbers") from None
    if taught.shape == learnt.shape and not taught.size:
        raise ValueError(f"row {index} of the logits has an empty vocabulary")
    if taught.shape != learnt.shape or taught.ndim != 2:
        raise ValueError(
            f"row {index} of the logits has shape {list(taught.shape)} for the teacher and "
            f"{list(learnt.shape)} for the student; both must be the same [position, vocab]"
        )
    return taught, learnt


def _selected(mask: Any, index: int, length: int) -> NDArray[np.intp]:
    if mask is None or not len(mask):
        return np.arange(length)
    return np.flatnonzero(np.asarray(mask[index] if index < len(mask) else [])[:length] > 0)


def _log_softmax(logits: NDArray[Any], temperature: float, whose: str) -> NDArray[np.float64]:
    if not np.isfinite(logits).all():
        raise ValueError(f"the {whose}'s logits are not finite")
    scaled = logits.astype(np.float64) / temperature
    scaled -= scaled.max(axis=-1, keepdims=True)
    result: NDArray[np.float64] = scaled - np.log(np.exp(scaled).sum(axis=-1, keepdims=True))
    return result
