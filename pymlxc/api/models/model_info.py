"""What a model says of itself."""

from dataclasses import dataclass, field

from pymlxc.common.records import untagged
from pymlxc.packs.adapters.files import LoRAAdapterInfo


@untagged
@dataclass
class ModelInfo:
    """A model's architecture and sizes. The quantisation fields are 0 for a dense model."""

    architecture: str = ""
    vocab_size: int = 0
    num_layers: int = 0
    hidden_size: int = 0
    quant_bits: int = 0
    quant_group: int = 0
    context_length: int = 0
    adapter: LoRAAdapterInfo = field(default_factory=LoRAAdapterInfo)
