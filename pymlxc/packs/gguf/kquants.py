"""Encoders for Q4_K and Q6_K, which the gguf package can only decode.

Both cut 256 values into groups. Each group has a step, stored as a small multiple of the block's
float16 step. The encoders try several grids for each group, fit the step to the resulting codes by
least squares, and keep the best fit. Large weights count for more in the error, because they
matter more to the model.

Inside, a group is a column of a `[group size, groups]` array, so that NumPy sums along long rows.
"""

import numpy as np
from numpy.typing import NDArray

from pymlxc.packs.source import Floats

Bytes = NDArray[np.uint8]

_BLOCK = 256
# Codes that a group's range is spread over, and how many of them hang below code 0.
_Q4_GRIDS = [(15 + extra, extra * low) for extra in (-0.6, 0.5, 1.0, 1.6) for low in (0, 0.5, 1)]
_Q4_GRIDS.append((15, 0))
# The code that a group's largest value gets, before rounding.
_Q6_REACHES = np.linspace(29.5, 32.4, 12).tolist()


def encode_q4_k(rows: Floats) -> Bytes:
    """`[n, width]` to `[n, width / 256 * 144]`; a value is `step * code - floor`, code in 0..15."""
    x = np.ascontiguousarray(rows.reshape(-1, 32).T)
    importance = np.abs(x) + np.sqrt(np.square(x).mean(0))
    steps, floors = _fit_step_and_floor(x, importance)
    step_unit, step_codes = _shared_unit(steps.reshape(-1, 8), 63)
    floor_unit, floor_codes = _shared_unit(floors.reshape(-1, 8), 63)
    steps, floors = (step_unit * step_codes).ravel(), (floor_unit * floor_codes).ravel()
    codes = _codes((x + floors) * _ratio(1, steps), 0, 15).astype(np.uint8).T.reshape(-1, 4, 2, 32)

    # Sixteen 6-bit numbers in 12 bytes: the last four of each kind are split into 4 and 2 bits.
    s, f = step_codes.astype(np.uint8), floor_codes.astype(np.uint8)
    fields = [
        _half_bytes(step_unit),
        _half_bytes(floor_unit),
        s[:, :4] | s[:, 4:] >> 4 << 6,
        f[:, :4] | f[:, 4:] >> 4 << 6,
        s[:, 4:] & 15 | f[:, 4:] << 4,
        (codes[:, :, 0] | codes[:, :, 1] << 4).reshape(-1, _BLOCK // 2),
    ]
    return np.hstack(fields).reshape(len(rows), -1)


def encode_q6_k(rows: Floats) -> Bytes:
    """`[n, width]` to `[n, width / 256 * 210]`; a value is `step * code`, code in -32..31."""
    x = np.ascontiguousarray(rows.reshape(-1, 16).T)
    unit, step_codes = _shared_unit(_fit_step(x).reshape(-1, 16), 127)
    signed = _codes(x * _ratio(1, (unit * step_codes).ravel()), -32, 31)
    codes = (signed + 32).astype(np.uint8).T.reshape(-1, 2, 4, 32)

    # Each half block is four runs of 32: low nibbles pair runs 0 and 2, and 1 and 3.
    low, high = codes & 15, codes >> 4
    top_bits = high[:, :, 0] | high[:, :, 1] << 2 | high[:, :, 2] << 4 | high[:, :, 3] << 6
    fields = [
        (low[:, :, :2] | low[:, :, 2:] << 4).reshape(-1, _BLOCK // 2),
        top_bits.reshape(-1, _BLOCK // 4),
        step_codes.astype(np.int8).view(np.uint8),
        _half_bytes(unit),
    ]
    return np.hstack(fields).reshape(len(rows), -1)


def _fit_step_and_floor(x: Floats, importance: Floats) -> tuple[Floats, Floats]:
    """Each column's step and floor, both at least 0."""
    lowest = np.minimum(x.min(0), 0)
    span = x.max(0) - lowest
    position = (x - lowest) * _ratio(1, span)
    weighted = importance * x
    total, sum_x = importance.sum(0), weighted.sum(0)
    best_step, best_floor, best_gain = span / 15, -lowest, np.zeros_like(span)
    for width, below in _Q4_GRIDS:
        codes = _codes(position * width - below, 0, 15)
        weighted_codes = importance * codes
        sum_c, sum_cc, sum_cx = (
            weighted_codes.sum(0),
            _dot(weighted_codes, codes),
            _dot(weighted, codes),
        )
        step = _ratio(total * sum_cx - sum_c * sum_x, total * sum_cc - sum_c * sum_c)
        floor = _ratio(step * sum_c - sum_x, total)
        through_zero = floor < 0
        step = np.where(through_zero, _ratio(sum_cx, sum_cc), step)
        floor = np.where(through_zero, 0, floor)
        # At a least-squares fit, the error is sum(importance * x^2) less this.
        gain = step * sum_cx - floor * sum_x
        better = gain > best_gain
        best_step, best_floor = (
            np.where(better, step, best_step),
            np.where(better, floor, best_floor),
        )
        best_gain = np.maximum(gain, best_gain)
    return np.maximum(best_step, 0), best_floor


def _fit_step(x: Floats) -> Floats:
    """Each column's step. Its sign sends the largest value to -32, the longer end of the codes."""
    highest, lowest = x.max(0), x.min(0)
    position = x * _ratio(-1, np.where(highest > -lowest, highest, lowest))
    importance = np.abs(position)
    weighted = importance * x
    best_step: Floats = np.zeros_like(highest)
    best_gain = np.zeros_like(highest)
    for reach in _Q6_REACHES:
        codes = _codes(position * reach, -32, 31)
        sum_cx = _dot(weighted, codes)
        step = _ratio(sum_cx, _dot(importance * codes, codes))
        best_step = np.where(step * sum_cx > best_gain, step, best_step)
        best_gain = np.maximum(step * sum_cx, best_gain)
    return best_step


def _shared_unit(values: Floats, limit: int) -> tuple[Floats, Floats]:
    """For `[blocks, groups]`: each block's float16 unit, and the values as whole units."""
    largest = np.abs(values).max(1, keepdims=True)
    unit = (largest / limit).astype(np.float16).astype(np.float32)
    return unit, _codes(values * _ratio(1, unit), -limit, limit)


def _codes(values: Floats, low: int, high: int) -> Floats:
    """Round and clamp in place."""
    np.clip(np.rint(values, out=values), low, high, out=values)
    return values


def _ratio(above: Floats | float, below: Floats) -> Floats:
    """The quotient, or 0 where the divisor is too small, as in a group of zeros."""
    quotient = np.zeros_like(below)
    np.divide(above, below, out=quotient, where=np.abs(below) > 1e-30)
    return quotient


def _dot(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", first, second))


def _half_bytes(values: Floats) -> Bytes:
    return values.astype("<f2").view(np.uint8)
