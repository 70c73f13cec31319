"""A look at a dataset as training will see it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import numpy as np

from pymlxc.api.models import training_model
from pymlxc.common.checks import check_count
from pymlxc.common.options import configured
from pymlxc.common.settings import check_settings
from pymlxc.models.batch import TokenRow
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.dataset import Data, open_data, reading_of
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.feed import encode_for
from pymlxc.train.data.notices import Tally
from pymlxc.train.data.preference_shapes import judged_rows
from pymlxc.train.data.reading import Reading
from pymlxc.train.data.rows import DataReport, encode_samples
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.data.shapes import PreferenceRowError

_PERCENTILES = {"min": 0, "median": 50, "p95": 95, "max": 100}


@dataclass
class InspectedRow:
    """A row in pieces of text, each with whether it is in the loss. `str` puts those in «»."""

    origin: str
    pieces: list[tuple[str, bool]]

    def __str__(self) -> str:
        return "".join(f"«{text}»" if trained else text for text, trained in self.pieces)


@dataclass
class DataInspection:
    """The first rows of a dataset, and a summary of them all.

    `lengths` has the `min`, `median`, `p95` and `max` of the rows' input tokens. `loss_share` is
    the part of all tokens that is in the loss. `notices` are the warnings that training gives.
    """

    rows: list[InspectedRow]
    report: DataReport
    lengths: dict[str, int]
    loss_share: float
    notices: list[str]


def inspect_dataset(
    model: Any,
    dataset: Data,
    cfg: DatasetBatchConfig | None = None,
    *,
    show: int = 3,
    preferences: bool = False,
    progress: bool = False,
    **settings: Any,
) -> DataInspection:
    """Tokenise a dataset as training would, and return its first `show` rows with a summary.

    Args:
        model: A loaded model, or only its tokenizer, which knows no context length.
        dataset: Anything that `load_dataset` reads.
        cfg: The batch settings, of which `max_seq_len` and `no_eos` matter here.
        show: How many rows to return. Printing one puts its trained tokens in «».
        preferences: Make a sample of each reply that DPO or KTO would score. Pairs that
            fine-tuning refuses are read that way without it.
        **settings: Fields of `DatasetBatchConfig`, which override those of `cfg`.

    Example:
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> found = mlx.inspect_dataset(model, [{"input_ids": [5, 6, 7], "mask": [0, 0, 1]}])
        >>> found.report.samples, found.report.target_tokens
        (1, 1)
    """
    check_count("show", show)
    check_settings(cfg := configured(DatasetBatchConfig, cfg, settings))
    source, unused = reading_of(dataset), Tally()
    try:
        if not preferences:
            source.check_start()
    except PreferenceRowError:
        preferences = True
    reading = open_data(_replies(source, unused) if preferences else source)
    if isinstance(model, Tokenizer):
        tokenizer: Tokenizer | None = model
        encoder = SampleEncoder(model, cfg.no_eos)
        data = encode_samples(reading, encoder, cfg.max_seq_len, progress=progress, warn=False)
    else:
        decoder = training_model(model)
        tokenizer = decoder.tokenizer() if decoder.has_tokenizer else None
        data = encode_for([decoder], reading, cfg, progress=progress, warn=False)
    owners = data.index["sample"][:show].tolist()
    origins = [sample.origin for sample in islice(reading, max(owners, default=0) + 1)]
    shown = zip(owners, data.rows[:show], strict=True)
    lengths = np.percentile(data.lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    return DataInspection(
        rows=[InspectedRow(origins[owner], _pieces(row, tokenizer)) for owner, row in shown],
        report=data.report,
        lengths=dict(zip(_PERCENTILES, map(int, lengths), strict=True)),
        loss_share=data.report.target_tokens / data.report.tokens,
        notices=unused.as_unused(source.count) + data.notices,
    )


def _replies(reading: Reading, unused: Tally) -> Iterator[SFTSample]:
    for block in reading.blocks():
        for replies in judged_rows(reading, block, unused):
            for sample, good in replies:
                yield replace(sample, origin=f"{sample.origin}, {'chosen' if good else 'rejected'}")


def _pieces(row: TokenRow, tokenizer: Tokenizer | None) -> list[tuple[str, bool]]:
    """Each piece is decoded after those before it, since a decoder may drop a leading space."""
    ids, pieces, end, done = row.ids.tolist(), [], 0, 0
    for trained, run in groupby((row.weights != 0).tolist()):
        end += len(list(run))
        text = tokenizer.decode(ids[:end], False) if tokenizer else " ".join(map(str, ids[:end]))
        pieces.append((text[done:], trained))
        done = len(text)
    return pieces
