"""A preference data set made ready for one model, with an account of what could not be used."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pymlxc.common.cancel import check_cancel
from pymlxc.models.batch import TokenRow, checked_ids
from pymlxc.models.decoder import Decoder
from pymlxc.train.data.blocks import encoded_samples, sample_hash
from pymlxc.train.data.encoding import Encoded, SampleEncoder
from pymlxc.train.data.examples import Example, plan_examples
from pymlxc.train.data.feed import length_limit
from pymlxc.train.data.identity import TRAINING_DATA, VALIDATION_DATA, tokenizer_identity
from pymlxc.train.data.notices import Tally, warn_of
from pymlxc.train.data.preference_shapes import Judged, judged_rows
from pymlxc.train.data.reading import Reading
from pymlxc.train.data.record import DataError
from pymlxc.train.data.rows import DataReport, input_length, target_count
from pymlxc.train.data.splits import held_out
from pymlxc.train.loop.objective import TrainingData
from pymlxc.train.methods.preference.scoring import Label
from pymlxc.train.methods.preference.settings import DPOSettings, PreferenceSettings


@dataclass
class PreferenceDataReport(DataReport):
    """A `DataReport` of pairs or labelled replies. `equal` and `empty` ones are in `left_out`."""

    equal: int = 0
    empty: int = 0


@dataclass
class _Part:
    """The usable examples of a split, grouped by the row that they came from."""

    groups: list[list[Example]] = field(default_factory=list)
    report: PreferenceDataReport = field(default_factory=PreferenceDataReport)
    fingerprint: str = ""


def preference_feed(
    decoder: Decoder,
    train: Reading,
    valid: Reading | float | None,
    settings: PreferenceSettings,
    cancel: threading.Event | None = None,
) -> tuple[TrainingData[Example], PreferenceDataReport]:
    """Read and tokenise everything. The report is that of `train`, before any share is held out."""
    reader = _Reader(decoder, settings, cancel)
    part, other = reader.read(train), reader.read(valid) if isinstance(valid, Reading) else _Part()
    if isinstance(valid, float):
        chosen, groups = held_out(len(part.groups), valid, settings.seed), part.groups
        part.groups, other.groups = (
            [groups[at] for at in np.flatnonzero(side)] for side in (~chosen, chosen)
        )
        part.fingerprint += f" less {valid}"
    splits = ([example for group in each.groups for example in group] for each in (part, other))
    data = plan_examples(decoder, next(splits), next(splits), settings.batch, settings)
    data.chat_formats = list(reader.chat_formats)
    data.identity |= {TRAINING_DATA: part.fingerprint, **tokenizer_identity(reader.tokenizer)}
    if settings.tracks_best():
        data.identity[VALIDATION_DATA] = other.fingerprint
    return data, part.report


class _Reader:
    def __init__(
        self, decoder: Decoder, settings: PreferenceSettings, cancel: threading.Event | None
    ) -> None:
        self.tokenizer = decoder.tokenizer() if decoder.has_tokenizer else None
        self._encoder = SampleEncoder(self.tokenizer, settings.batch.no_eos)
        self.chat_formats: dict[str, None] = {}
        self._decoder, self._cancel = decoder, cancel
        self._limit = length_limit([decoder], settings.batch)
        self._paired = isinstance(settings, DPOSettings)

    def read(self, reading: Reading) -> _Part:
        part, events, unused, digest = _Part(), Tally(), Tally(), hashlib.sha256()
        for block in reading.blocks():
            check_cancel(self._cancel)
            rows = list(judged_rows(reading, block, unused, self._paired))
            samples = [reply.sample for replies in rows for reply in replies]
            if not all(len(sample.ids) for sample in samples):
                self._decoder.tokenizer()  # for its own error, if there is none
            self.chat_formats |= dict.fromkeys(s.template for s in samples if s.messages)
            encoded = iter(encoded_samples(self._encoder, samples, self._limit))
            for replies in rows:
                hashes = [sample_hash(reply.sample) for reply in replies]
                for own, reply in zip(hashes, replies, strict=True):
                    digest.update(own + bytes([reply.good]))
                # KTO splits a pair, unless its replies are equal and it is to be left out.
                is_whole = self._paired or len(set(hashes)) == 1
                cases = [replies] if is_whole else [[reply] for reply in replies]
                made = [
                    self._example(case, [next(encoded) for _ in case], part.report, events)
                    for case in cases
                ]
                if group := [example for example in made if example]:
                    part.groups.append(group)
        notices = unused.as_unused(reading.count) + events.as_events(part.report.samples)
        if not part.groups:
            raise DataError("; ".join([f"{reading.name} holds no sample to learn from", *notices]))
        labels = {example.label.good for group in part.groups for example in group}
        if not self._paired and len(labels) == 1:
            label = "good" if True in labels else "bad"
            notices.append(f"every reply in {reading.name} is {label}; KTO learns best from both")
        warn_of(notices)
        part.fingerprint = digest.hexdigest()
        return part

    def _example(
        self,
        replies: Sequence[Judged],
        encoded: Sequence[Encoded],
        report: PreferenceDataReport,
        events: Tally,
    ) -> Example | None:
        """The example of a pair or a labelled reply, unless it has to be left out."""
        origin = replies[0].sample.origin
        if any(len(each.rows) > 1 for each in encoded):
            raise DataError(
                f"{origin}: a reply has several turns, which this chat template cannot write as "
                "one text; move the earlier ones into the prompt"
            )
        whole = [row for each in encoded for row in each.rows if row.weights.any()]
        rows = [self._cut(row, origin) for row in whole]
        limit = f"the length limit of {self._limit:,} tokens"
        notices = [notice for each in encoded for notice in each.notices]
        report.samples += 1
        if len(rows) < len(replies):
            fault, report.empty = "having an empty reply", report.empty + 1
        elif not all(row.weights.any() for row in rows):
            fault = f"as the prompt alone fills {limit}"
        elif len(rows) == 2 and np.array_equal(rows[0].ids, rows[1].ids):
            within = "" if np.array_equal(whole[0].ids, whole[1].ids) else f" within {limit}"
            fault, report.equal = f"as their two replies are equal{within}", report.equal + 1
        else:
            fault = ""
            report.rows += len(rows)
            report.tokens += sum(map(input_length, rows))
            report.target_tokens += (targets := sum(map(target_count, rows)))
            if rows[0].ids[0] != rows[-1].ids[0]:
                notices.append("have no prompt, so the first token of each reply is not scored")
            if targets < sum(map(target_count, whole)):
                notices.append(f"cut at {limit}")
                report.truncated += 1
        report.left_out += bool(fault)
        for notice in [f"left out, {fault}"] if fault else dict.fromkeys(notices):
            events.add(notice, origin)
        return None if fault else Example(rows, Label(replies[0].good))

    def _cut(self, row: TokenRow, origin: str) -> TokenRow:
        kept = slice(self._limit + 1 if self._limit else None)
        try:
            return TokenRow(
                checked_ids(row.ids[kept], self._decoder.config.vocab_size),
                row.weights[kept].copy(),
            )
        except IndexError as error:
            raise DataError(f"{origin}: {error}") from None
