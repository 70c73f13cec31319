"""Training data: reading it, masking it and batching it."""

from pymlxc.api.batches import SFTBatch, build_dataset_batches
from pymlxc.train.data.dataset import (
    JSONLDataset,
    SFTDataset,
    SFTResetter,
    SFTSliceDataset,
    load_dataset,
    load_jsonl_dataset,
    new_jsonl_dataset,
    new_sft_slice_dataset,
)
from pymlxc.train.data.record import DataError, DataWarning
from pymlxc.train.data.rows import DataReport
from pymlxc.train.data.sample import ChatTemplateConfig, SFTSample, format_chat_messages
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.data.shapes import DatasetConfig

__all__ = [
    "ChatTemplateConfig",
    "DataError",
    "DataReport",
    "DataWarning",
    "DatasetBatchConfig",
    "DatasetConfig",
    "JSONLDataset",
    "SFTBatch",
    "SFTDataset",
    "SFTResetter",
    "SFTSample",
    "SFTSliceDataset",
    "build_dataset_batches",
    "format_chat_messages",
    "load_dataset",
    "load_jsonl_dataset",
    "new_jsonl_dataset",
    "new_sft_slice_dataset",
]
