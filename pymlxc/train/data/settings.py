"""The settings by which samples become batches."""

from dataclasses import dataclass

from pymlxc.common.checks import POSITIVE_COUNT, SWITCH
from pymlxc.common.records import OMITEMPTY, key, untagged
from pymlxc.common.settings import check_settings, setting
from pymlxc.train.data.order import DEFAULT_PACK_LENGTH, Ordering


@untagged
@dataclass
class DatasetBatchConfig:
    """How samples become batches. docs/data.md describes each field."""

    batch_size: int = setting(
        1,
        "rows in one forward pass",
        POSITIVE_COUNT,
        flag="--batch-size",
        cli_default=4,
        zero_is_default=True,
        resume=True,
    )
    max_seq_len: int = setting(
        0,
        "keep this many of a row's first tokens; 0 allows the model's whole context",
        flag="--max-seq-len",
        cli_default=2048,
        resume=True,
    )
    sequence_packing: bool = setting(
        False,
        "make a batch of `batch_size` sequences, each filled with whole rows up to `max_seq_len`",
        flag="--pack",
        resume=True,
    )
    no_eos: bool = setting(
        False, "add no EOS to text or responses", tags=key("NoEOS"), flag="--no-eos", resume=True
    )
    group_by_length: bool | None = setting(
        None,
        "batch rows of similar length; by default, only where batches are padded, as on a GPU",
        SWITCH,
        tags=OMITEMPTY,
        flag="--group-by-length",
    )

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
