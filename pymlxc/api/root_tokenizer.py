"""The tokenizer of go-mlx's root package, which adds no BOS."""

from pymlxc.common.records import StrPath
from pymlxc.packs import tokenizer


class Tokenizer(tokenizer.Tokenizer):
    """`pymlxc.metal.Tokenizer`, except that `encode` adds no special tokens unless asked to."""

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The token ids of `text` alone."""
        return super().encode(text, add_special_tokens)

    @classmethod
    def sharing(cls, loaded: tokenizer.Tokenizer) -> "Tokenizer":
        """The twin of a tokenizer that is already loaded, without reading its files again."""
        twin = cls.__new__(cls)
        vars(twin).update(vars(loaded))
        return twin


def load_tokenizer(path: StrPath) -> Tokenizer:
    """Load a `tokenizer.json`, given as the file or as its folder."""
    return Tokenizer(path)
