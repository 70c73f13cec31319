"""The settings by which samples become batches, and the grammar of `--columns` and `--valid`."""

import os
from dataclasses import dataclass

from pymlxc.common.checks import POSITIVE_COUNT, SWITCH, one_of
from pymlxc.common.records import OMITEMPTY, key, untagged
from pymlxc.common.settings import Setting, check_settings
from pymlxc.train.data.order import DEFAULT_PACK_LENGTH, Ordering


def read_columns(*texts: str) -> dict[str, str]:
    """The table that texts such as `prompt=question,response=sql` give together."""
    columns: dict[str, str] = {}
    for text in texts:
        for pair in text.split(","):
            name, equals, column = map(str.strip, pair.partition("="))
            if not (name and equals):
                raise ValueError(f"expected KEY=COLUMN pairs with commas, got {text!r}")
            if columns.setdefault(name, column) != column:
                raise ValueError(
                    f"--columns gives {name} twice, as {columns[name]} and as {column}"
                )
    return columns


def read_valid(*texts: str) -> float | list[str]:
    """The places that the texts name, or a share if there is one number and no such file."""
    try:
        (only,) = texts
        return [only] if os.path.exists(only) else float(only)
    except ValueError:
        return list(texts)


@dataclass(kw_only=True)
class LossScope:
    """Which of a row's tokens supervised fine-tuning learns from."""

    train_on: str = Setting(
        "replies", one_of("replies", "last_reply", "all"), flag="--train-on", resume=True
    ).means("the tokens in the loss: each reply's, the last reply's, or the prompts' too")


@untagged
@dataclass
class DatasetBatchConfig:
    """How samples become batches. docs/data.md describes each field."""

    batch_size: int = Setting(
        1, POSITIVE_COUNT, flag="--batch-size", cli_default=4, zero_is_default=True, resume=True
    ).means("rows in one forward pass")
    max_seq_len: int = Setting(0, flag="--max-seq-len", cli_default=2048, resume=True).means(
        "keep this many of a row's first tokens; 0 allows the model's whole context"
    )
    sequence_packing: bool = Setting(False, flag="--pack", resume=True).means(
        "make a batch of `batch_size` sequences, each filled with whole rows up to `max_seq_len`"
    )
    no_eos: bool = Setting(False, tags=key("NoEOS"), flag="--no-eos", resume=True).means(
        "add no EOS to text or responses"
    )
    group_by_length: bool | None = Setting(
        None, SWITCH, tags=OMITEMPTY, flag="--group-by-length"
    ).means("batch rows of similar length; by default, only where batches are padded, as on a GPU")

    def pack_length(self) -> int:
        """How long packed sequences may be, or 0 without packing."""
        return (self.max_seq_len or DEFAULT_PACK_LENGTH) if self.sequence_packing else 0

    def ordering(self, *, pads: bool = False, shuffle: bool = False, seed: int = 0) -> Ordering:
        """The order of rows, on a device that `pads` its batches or one that does not."""
        check_settings(self)
        return Ordering(
            batch_size=self.batch_size or 1,
            pack_length=self.pack_length(),
            group_by_length=pads if self.group_by_length is None else self.group_by_length,
            shuffle=shuffle,
            seed=seed,
        )
