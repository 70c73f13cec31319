"""Rows that are already token ids, with the labels or mask that choose their targets."""

from typing import Any

from pymlxc.train.data.keys import MASK_KEYS
from pymlxc.train.data.record import DataError
from pymlxc.train.data.row import Row
from pymlxc.train.data.values import as_list

_IGNORED_LABEL = -100
_LARGEST_ID = 2**31 - 1


def read_token_ids(row: Row, key: str) -> tuple[list[int], list[float]]:
    """The ids without padding, and for each the weight of predicting it."""
    ids = [_whole_number(value, key) for value in as_list(row.take(key), key)]
    weights = [1.0] * len(ids)
    for mask_key in MASK_KEYS:
        if mask := _aligned(row, mask_key, len(ids)):
            weights = [w * _weight(m, mask_key) for w, m in zip(weights, mask, strict=True)]
    if labels := _aligned(row, "labels", len(ids)):
        for index, label in enumerate(labels):
            if label == _IGNORED_LABEL:
                weights[index] = 0.0
            elif label != ids[index]:
                raise DataError(
                    f"'labels' has {label!r:.20} at position {index} where {key!r} has "
                    f"{ids[index]}; labels must repeat the ids, not shifted, or be {_IGNORED_LABEL}"
                )
    # Padding is known by this mask and never by its id, which is often that of EOS.
    if attended := _aligned(row, "attention_mask", len(ids)):
        real = [index for index, flag in enumerate(attended) if _weight(flag, "attention_mask")]
        ids, weights = [ids[index] for index in real], [weights[index] for index in real]
    for value in ids:
        if not 0 <= value <= _LARGEST_ID:
            raise DataError(f"{key!r} holds {value!r:.20}, which is not a token id")
    return ids, weights


def _aligned(row: Row, key: str, length: int) -> list[Any]:
    values = as_list(row.take(key), key)
    if values and len(values) != length:
        raise DataError(f"{key!r} has {len(values)} entries for {length} token ids")
    return values


def _whole_number(value: object, key: str) -> int:
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise DataError(f"{key!r} must hold whole numbers, got {value!r:.20}")


def _weight(value: Any, key: str) -> float:
    if value in (0, 1):
        return float(value)
    raise DataError(f"{key!r} must hold only 0 and 1, got {value!r:.20}")
