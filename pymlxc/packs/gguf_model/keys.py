"""The keys of a GGUF model's architecture, each of which is read or refused."""

from typing import Any

from pymlxc.packs.gguf_model.file import GGUFFile
from pymlxc.packs.layout import listed
from pymlxc.packs.settings import Settings

# Where these are not read, llama.cpp's results for text do not depend on them either.
_INERT = (
    "attention.sliding_window",
    "mm.",
    "pooling_type",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "vision.",
    "vocab_size",
)


class Keys(Settings):
    """Notes the keys that are asked for, so that the others can be refused."""

    def __init__(self, model: GGUFFile) -> None:
        super().__init__(model.section(model.architecture).values, model.architecture)
        self.tensors = model.tensors.keys()
        self._unread = {key for key, value in self.values.items() if value}

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return super().get(key, default)

    def of_layer(self, key: str, index: int, default: int) -> int:
        """A size that is stated once, or for each layer. The tensors' shapes confirm the rest."""
        value = self.get(key)
        own = value[index] if isinstance(value, list) and value else value
        return self.changed(**{key: own}).integer(key, default, minimum=0)

    def flags(self, key: str) -> list[bool]:
        """True or false for each layer; empty when absent."""
        return [item.flag(key) for item in self.items(key)]

    def must_be(self, key: str, expected: object) -> None:
        """Refuse any other value."""
        if self.get(key, expected) != expected:
            raise self.unsupported(key, f"only {expected} is")

    def pass_over(self, *beginnings: str) -> None:
        """Accept the keys that begin so, which llama.cpp does not read for this architecture."""
        self._unread = {key for key in self._unread if not key.startswith(beginnings)}

    def check_all_read(self) -> None:
        """Refuse a setting that we would ignore."""
        if unread := sorted(key for key in self._unread if not key.startswith(_INERT)):
            raise ValueError(f"this architecture does not load with the settings {listed(unread)}")
