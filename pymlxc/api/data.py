"""Training data: reading it, masking it and batching it."""

from pymlxc.api.batches import SFTBatch as SFTBatch, build_dataset_batches as build_dataset_batches
from pymlxc.api.inspection import (
    DataInspection as DataInspection,
    InspectedRow as InspectedRow,
    inspect_dataset as inspect_dataset,
)
from pymlxc.common.exports import publish as _publish
from pymlxc.train.data.dataset import (
    JSONLDataset as JSONLDataset,
    SFTDataset as SFTDataset,
    SFTResetter as SFTResetter,
    SFTSliceDataset as SFTSliceDataset,
    load_dataset as load_dataset,
    load_jsonl_dataset as load_jsonl_dataset,
    new_jsonl_dataset as new_jsonl_dataset,
    new_sft_slice_dataset as new_sft_slice_dataset,
)
from pymlxc.train.data.record import DataError as DataError, DataWarning as DataWarning
from pymlxc.train.data.rows import DataReport as DataReport
from pymlxc.train.data.sample import (
    ChatTemplateConfig as ChatTemplateConfig,
    SFTSample as SFTSample,
    format_chat_messages as format_chat_messages,
)
from pymlxc.train.data.settings import DatasetBatchConfig as DatasetBatchConfig
from pymlxc.train.data.shapes import DatasetConfig as DatasetConfig

_publish(globals())
