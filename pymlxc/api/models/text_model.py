"""The model of `pymlxc.metal` and `pymlxc.inference`, whose `generate` yields tokens."""

from collections.abc import Sequence

from pymlxc.api.models.adapter import LoRAAdapter
from pymlxc.api.models.base_model import BaseModel
from pymlxc.api.models.loading import LoadConfig, load_internal
from pymlxc.api.models.lora_config import InferenceLoRAConfig, LoRAConfig
from pymlxc.common.records import StrPath
from pymlxc.packs.tokenizer import Tokenizer


class Model(BaseModel):
    """`metal.Model`, which is also the `inference.TrainableModel` of the built-in backend."""

    generate = BaseModel.generate_stream
    chat = BaseModel.chat_stream
    last_metrics = BaseModel.metrics

    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return self.internal().tokenizer()

    def encode(self, text: str) -> list[int]:
        """Text -> token ids, with a BOS if the model expects one."""
        return self.tokenizer().encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Token ids -> text, without special tokens."""
        return self.tokenizer().decode(ids)

    def num_layers(self) -> int:
        """The number of decoder layers."""
        return self.internal().num_layers()

    def apply_lora(self, cfg: LoRAConfig | InferenceLoRAConfig | None = None) -> LoRAAdapter:
        """Attach a new adapter, which changes nothing until it is trained."""
        return self.internal().apply_lora(cfg)


def load_and_init(path: StrPath, cfg: LoadConfig | None = None) -> Model:
    """Load a model from a folder or by its Hugging Face name."""
    return Model(load_internal(path, cfg))
