"""A source's records in blocks, which are read once and can be made into samples at any time."""

import pickle
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

from pymlxc.common.checks import check_type
from pymlxc.common.settings import check_settings
from pymlxc.train.data.columns import Columns
from pymlxc.train.data.edits import normal_sample
from pymlxc.train.data.keys import SYSTEM_KEYS
from pymlxc.train.data.notices import Tally, warn_of
from pymlxc.train.data.prompts import withhold_inputs
from pymlxc.train.data.record import DataError, Record, located, object_record, plain_data
from pymlxc.train.data.row import Row
from pymlxc.train.data.sample import ChatTemplateConfig, SFTSample
from pymlxc.train.data.shapes import DatasetConfig, read_sample
from pymlxc.train.data.sources import Data, SFTResetter, named_places, source_name, source_rows
from pymlxc.train.data.spool import Spool

BLOCK_ROWS = 1000
_BLOCK_BYTES = 1 << 20


class Given(NamedTuple):
    """A plain copy of the fields of a sample that a program made, and its place."""

    fields: dict[str, Any]
    origin: str

    def sample(self) -> SFTSample:
        return SFTSample(**{name: self.fields[name] for name in SFTSample.__dataclass_fields__})


class Reading:
    """Reads a source as far as it is asked to, and keeps the records for the next pass.

    So a pipe can be read twice, and a block can be sent to another process as it is.
    """

    def __init__(
        self, data: Data, config: DatasetConfig | None = None, split: str = "train", limit: int = 0
    ) -> None:
        _check(config := config or DatasetConfig())
        self.columns = Columns(config.columns)
        self.config = replace(config, chat_template=replace(config.chat_template))
        self.name, self.places, self.split = source_name(data), named_places(data), split
        #: Whether the user has been told of the keys that are not used.
        self.told = False
        #: If not, a row may be a prompt alone.
        self.needs_replies = True
        #: Whether a row's prompt is the one that GRPO asks, where fine-tuning's differs.
        self.withholds_inputs = self.system_makes_chat = False  # GRPO's two rules
        #: The rows read so far.
        self.count = 0
        rows = source_rows(data, split, config.encoding, self.columns.known)
        self._unread: Iterator[bytes] = self._packed(islice(rows, limit or None), data)
        self._begun = False
        self._spool = Spool()
        self._extents: list[tuple[int, int]] = []

    def blocks(self) -> Iterator[bytes]:
        """Every block, from the first."""
        for index in count():
            if index < len(self._extents):
                yield self._spool.read(*self._extents[index])
            elif block := next(self._unread, None):
                self._extents.append((self._spool.add(block), len(block)))
                yield block
            else:
                self._unread = iter(())  # unlike a spent generator, this can be pickled
                return

    def __iter__(self) -> Iterator[SFTSample]:
        for block in self.blocks():
            yield from self.samples(block, Tally())

    def samples(self, block: bytes, unused: Tally) -> list[SFTSample]:
        """A block's samples in the normal form, each a new object."""
        samples = []
        for entry in entries(block):
            try:
                if isinstance(entry, Given):
                    left: list[str] = []
                    sample = normal_sample(entry.sample(), left)
                    left += _not_followed(self.config, sample)
                else:
                    row = self.columns.row(entry.fields)
                    config = self._config_for(row)
                    sample, left = read_sample(row, config, self.needs_replies), row.unused()
            except DataError as error:
                raise type(error)(f"{entry.origin}: {error}") from None
            for name in dict.fromkeys(left) if left else ():
                unused.add(name, entry.origin)
            sample.origin = entry.origin
            samples.append(sample)
        return samples

    @cached_property
    def has_text(self) -> bool:
        """Whether any sample needs a tokenizer."""
        return any(not len(s.ids) and (s.messages or s.text or s.response) for s in self)

    def first(self, limit: int) -> "Reading":
        """Another reading of the first `limit` rows, or with 0 of them all."""
        stored = (entry for block in self.blocks() for entry in entries(block))
        part = Reading(stored, self.config, self.split, limit)
        part.name, part.places, part.told = self.name, self.places, self.told
        part.needs_replies, part.withholds_inputs = self.needs_replies, self.withholds_inputs
        part.system_makes_chat = self.system_makes_chat
        return part

    def also_as(self, config: DatasetConfig) -> "Reading":
        """Another reading of the same records, in which what `config` sets wins."""
        _check(config)
        own = self.config
        if config.encoding not in (None, own.encoding):
            warn_of([f"the encoding {config.encoding!r} is not used, as {self.name} is loaded"])
        has_template = config.chat_template != ChatTemplateConfig()
        both = replace(
            own,
            chat_template=replace((config if has_template else own).chat_template),
            as_chat=own.as_chat or config.as_chat,
            columns={**own.columns, **config.columns},
        )
        again = self.first(0).read_as(both)
        again.told = self.told and both == own
        return again

    def read_as(self, config: DatasetConfig) -> "Reading":
        """Make the records into samples by another config from now on."""
        self.columns, self.config, self._begun = Columns(config.columns), config, False
        return self

    def first_fields(self) -> dict[str, Any]:
        """The first record's fields. A sample that a program made has none."""
        first = next((entry for block in self.blocks() for entry in entries(block)), None)
        return first.fields if isinstance(first, Record) else {}

    def check_start(self) -> "Reading":
        """Raise at once if there are no rows, or if one of the first is bad."""
        self._begun = self._begun or bool(list(islice(self, BLOCK_ROWS)))
        if not self._begun:
            raise DataError(f"{self.name} holds no samples")
        return self

    def _config_for(self, row: Row) -> DatasetConfig:
        """Take what is withheld from a row, and give the config for the rest."""
        if self.withholds_inputs:
            withhold_inputs(row)
        is_chat = self.system_makes_chat and row.first(SYSTEM_KEYS)
        return replace(self.config, as_chat=True) if is_chat else self.config

    def _packed(self, rows: Iterator[Any], data: Data) -> Iterator[bytes]:
        stored = (_entry(row, number) for number, row in enumerate(rows, 1))
        size = 1
        while block := list(islice(stored, size)):
            self.count += len(block)
            packed = pickle.dumps(block, pickle.HIGHEST_PROTOCOL)
            # Long rows come in smaller blocks, as tokenising takes many times their size.
            size = max(1, min(BLOCK_ROWS, len(block) * _BLOCK_BYTES // len(packed)))
            yield packed
        if isinstance(data, SFTResetter):
            data.reset()


def entries(block: bytes) -> Iterator[Record | Given]:
    """The records and given samples in a block."""
    for is_record, fields, origin in pickle.loads(block):
        yield (Record if is_record else Given)(fields, origin)


def _check(config: DatasetConfig) -> None:
    check_type("the config", config, DatasetConfig)
    check_settings(config)


def _not_followed(config: DatasetConfig, sample: SFTSample) -> list[str]:
    """The settings that would have changed a row, whereas a program's sample stays as it is."""
    matters = {
        "as_chat": config.as_chat and sample.prompt and not (sample.messages or len(sample.ids)),
        "columns": config.columns,
        "template": sample.messages and config.chat_template.template not in ("", sample.template),
    }
    names = (name for name, does in matters.items() if does)
    return [f"the setting {name!r}, which applies to rows and not to samples," for name in names]


def _entry(row: Any, number: int) -> tuple[bool, dict[str, Any], str]:
    """A plain tuple, which pickles several times faster than a named one."""
    if type(row) in (Record, Given):
        return type(row) is Record, row.fields, row.origin
    if isinstance(row, SFTSample):
        origin = row.origin or f"sample {number}"
        with located(origin):
            return False, plain_data(row), origin
    return True, *object_record(row, f"row {number}")
