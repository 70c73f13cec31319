"""llama.cpp's text splitters, which it has built in by name."""

import re

# In a model that is named so, llama.cpp drops the white space after added tokens, as Phi-3 does.
PHI_3 = re.compile(r"(phi)-?(3)", re.IGNORECASE)
UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_PUNCTUATION = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}" for a, b in ("*+", "+*")]
_CASED_WORDS = "".join(f"{word}|" for word in _CASED)
_CASED_ENDINGS = "".join(f"{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|" for word in _CASED)
_SLASHES = _PUNCTUATION.replace(r"[\r\n]*", r"[\r\n/]*", 1)
_MARKED_WORDS = _WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+")
# Each by its steps in tokenizer.json: a type of step, or the pattern of a Split.
SPLITTERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _PUNCTUATION,): "llama-bpe",
    (_WORDS + r"\p{N}" + _PUNCTUATION,): "qwen2",
    (_MARKED_WORDS + r"\p{N}" + _PUNCTUATION.replace(r"\p{L}", r"\p{L}\p{M}"),): "qwen35",
    (_CASED_WORDS + r"\p{N}" + _SLASHES,): "tekken",
    (_CASED_ENDINGS + r"\p{N}{1,3}" + _SLASHES,): "gpt-4o",
}


def strips(model_name: str, token: str) -> bool:
    """Whether llama.cpp drops the white space after this added token."""
    return bool(PHI_3.search(model_name)) and token not in UNSTRIPPED
