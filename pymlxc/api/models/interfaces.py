"""What a loaded model offers: the protocols of go-mlx and go-inference."""

from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from pymlxc.api.models.adapter import LoRAAdapter
from pymlxc.api.models.lora_config import InferenceLoRAConfig, LoRAConfig
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.common.records import StrPath
from pymlxc.core import Array
from pymlxc.generation.generate_config import GenerateOption
from pymlxc.generation.results import (
    AttentionSnapshot,
    BatchResult,
    ClassifyResult,
    Messages,
    Metrics,
    Token,
)
from pymlxc.nn import Cache
from pymlxc.packs.tokenizer import Tokenizer


@runtime_checkable
class InternalModel(Protocol):
    """Direct access to the forward pass, for training loops."""

    def forward(self, tokens: Array, caches: Sequence[Cache] | None = None) -> Array:
        """tokens [B, L] -> logits [B, L, vocab]."""

    def forward_masked(
        self, tokens: Array, mask: Array | None, caches: Sequence[Cache] | None = None
    ) -> Array:
        """As `forward`, under an attention mask [B, 1, L, S]."""

    def new_cache(self) -> list[Cache]:
        """Empty key and value caches."""

    def num_layers(self) -> int:
        """The number of decoder layers."""

    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""

    def model_type(self) -> str:
        """The architecture's name."""

    def apply_lora(self, cfg: LoRAConfig) -> LoRAAdapter:
        """Attach a new adapter."""


@runtime_checkable
class Adapter(Protocol):
    """An adapter, whichever backend made it."""

    def total_params(self) -> int:
        """The number of trainable values."""

    def save(self, path: StrPath) -> None:
        """Write the adapter's weights and settings."""


@runtime_checkable
class TextModel(Protocol):
    """A model that generates text, whichever backend loaded it."""

    def generate(self, prompt: str, *opts: GenerateOption) -> Iterator[Token]:
        """Continue a prompt, token by token."""

    def chat(self, messages: Messages, *opts: GenerateOption) -> Iterator[Token]:
        """Reply to a conversation, token by token."""

    def classify(self, prompts: Sequence[str], *opts: GenerateOption) -> list[ClassifyResult]:
        """The next token of each prompt."""

    def batch_generate(self, prompts: Sequence[str], *opts: GenerateOption) -> list[BatchResult]:
        """Continue several prompts together."""

    def model_type(self) -> str:
        """The architecture's name."""

    def info(self) -> ModelInfo:
        """The model's sizes."""

    def metrics(self) -> Metrics:
        """The counts and times of the last generation."""

    def err(self) -> Exception | None:
        """The error that ended the last generation, if one did."""

    def close(self) -> None:
        """Release the model."""


@runtime_checkable
class TrainableModel(TextModel, Protocol):
    """A `TextModel` that can be fine-tuned."""

    def apply_lora(self, cfg: InferenceLoRAConfig) -> Adapter:
        """Attach a new adapter."""

    def encode(self, text: str) -> list[int]:
        """Text -> token ids."""

    def decode(self, ids: Sequence[int]) -> str:
        """Token ids -> text."""

    def num_layers(self) -> int:
        """The number of decoder layers."""


@runtime_checkable
class AttentionInspector(Protocol):
    """A model that can show its attention keys."""

    def inspect_attention(self, prompt: str, *opts: GenerateOption) -> AttentionSnapshot:
        """The keys and queries of every layer for a prompt."""
