"""A dataset as token rows that fit the length limit, with an account of what did not."""

import threading
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pymlxc.common.cancel import check_cancel
from pymlxc.common.progress import progress_bar
from pymlxc.models.batch import TokenRow
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.record import DataError, DataWarning
from pymlxc.train.data.sample import SFTSample

_PLACES_SHOWN = 3
_SAMPLES_WORTH_A_BAR = 5000


@dataclass
class DataReport:
    """What became of a dataset's samples.

    `tokens` counts the model's input positions and `target_tokens` those in the loss. `truncated`
    samples lost some targets to the length limit; `left_out` ones have none, for any reason.
    `padding_share` is the part of the first epoch's batches that is padding: none on a CPU.
    """

    samples: int = 0
    rows: int = 0
    tokens: int = 0
    target_tokens: int = 0
    truncated: int = 0
    left_out: int = 0
    padding_share: float = 0.0


@dataclass
class EncodedData:
    """Rows that each have at least one target."""

    rows: list[TokenRow] = field(default_factory=list)
    report: DataReport = field(default_factory=DataReport)


def input_length(row: TokenRow) -> int:
    """The positions that the model reads: the last id is only ever a target."""
    return len(row.ids) - 1


def target_count(row: TokenRow) -> int:
    return int(np.count_nonzero(row.weights))


def encode_samples(
    samples: Sequence[SFTSample],
    encoder: SampleEncoder,
    max_seq_len: int = 0,
    vocab_size: int = 0,
    *,
    cancel: threading.Event | None = None,
    progress: bool = False,
) -> EncodedData:
    """Tokenise samples, keeping the first `max_seq_len` input positions of each (0 keeps all).

    Samples that are cut or left out are counted and named in a `DataWarning`. If none has a
    target, or an id is not below `vocab_size` (when given), it raises `DataError`.
    """
    data = EncodedData()
    empty: list[str] = []
    too_long: list[str] = []
    cut: list[str] = []
    shown = progress and len(samples) >= _SAMPLES_WORTH_A_BAR
    with progress_bar(len(samples), "tokenising", "row", shown) as bar:
        for number, sample in enumerate(samples, 1):
            check_cancel(cancel)
            origin = sample.origin or f"sample {number}"
            try:
                kept, lost_targets = _fitting_rows(encoder.encode(sample), max_seq_len, vocab_size)
            except (ValueError, OverflowError) as error:
                raise DataError(f"{origin}: {error}") from error
            if not kept:
                (too_long if lost_targets else empty).append(origin)
            elif lost_targets:
                cut.append(origin)
            data.rows += kept
            bar.update()
    data.report = DataReport(
        samples=len(samples),
        rows=len(data.rows),
        tokens=sum(map(input_length, data.rows)),
        target_tokens=sum(map(target_count, data.rows)),
        truncated=len(cut),
        left_out=len(empty) + len(too_long),
    )
    limit = f"the length limit of {max_seq_len:,} tokens"
    reasons = (
        ("left out, having no reply or text to learn from", empty),
        (f"left out, as the prompt alone fills {limit}", too_long),
        (f"cut at {limit}", cut),
    )
    notices = [_notice(what, places, len(samples)) for what, places in reasons if places]
    if not data.rows:
        raise DataError("no sample has a token in the loss: " + "; ".join(notices))
    for notice in notices:
        warnings.warn(notice, DataWarning, stacklevel=2)
    return data


def _fitting_rows(
    rows: Iterable[TokenRow], max_seq_len: int, vocab_size: int
) -> tuple[list[TokenRow], bool]:
    """Each row up to its last target within the limit, and whether any target lay beyond it."""
    kept, lost_targets = [], False
    for row in rows:
        outside = row.ids[(row.ids < 0) | (row.ids >= vocab_size)]
        if vocab_size and len(outside):
            raise DataError(f"token id {outside[0]} is outside the model's {vocab_size:,} tokens")
        targets = np.flatnonzero(row.weights[: max_seq_len + 1 if max_seq_len else None])
        lost_targets |= len(targets) < target_count(row)
        if not len(targets):
            break  # a sample's later rows have still longer prompts
        end = targets[-1] + 1
        kept.append(TokenRow(row.ids[:end].copy(), row.weights[:end].copy()))
    return kept, lost_targets


def _notice(what: str, places: list[str], total: int) -> str:
    listed = "; ".join(places[:_PLACES_SHOWN]) + ("; ..." if len(places) > _PLACES_SHOWN else "")
    return f"{len(places):,} of {total:,} samples {what} ({listed})"
