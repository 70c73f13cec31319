"""Tokenising by words gives the ids that the tokenizers library gives for whole texts."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from pymlxc.packs import tokenizer_words
from pymlxc.packs.tokenizer import load_tokenizer

ATOMS = [*"aeT 12\n\r\t.,:'\"-)(?é日\u0301²", "the", " the", "'s", "  ", "<e1.x>", "x 1", "007"]


def split_by(digits):
    pattern = rf"(?i:'s)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    pattern += r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    return Sequence([Split(Regex(pattern), "isolated"), ByteLevel(False, use_regex=False)])


#: Each way of splitting, and whether words can be looked up under it.
KINDS = {
    "gpt2": (lambda: ByteLevel(False), True),
    "smollm": (lambda: Sequence([Digits(True), ByteLevel(False)]), True),
    "qwen": (lambda: split_by(r"\p{N}"), True),
    "llama": (lambda: split_by(r"\p{N}{1,3}"), True),
    "tokens that span words": (lambda: ByteLevel(False, use_regex=False), False),
    "a space before each text": (lambda: ByteLevel(True), False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_words_give_the_ids_of_whole_texts(kind, tmp_path, monkeypatch):
    rng = random.Random(0)
    texts = ["".join(rng.choices(ATOMS, k=rng.randrange(30))) for _ in range(600)]
    splitter, by_words = KINDS[kind]
    backend = Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), splitter()
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    backend.add_tokens([AddedToken("<e1.x>", lstrip=True), AddedToken("x 1", single_word=True)])
    backend.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(tokenizer_words, "_KEPT_CHARACTERS", 3000)
    tokenizer = load_tokenizer(tmp_path)
    for start in range(0, len(texts), 100):
        batch = texts[start : start + 100]
        expected = [[backend.encode(text).ids] for text in batch]
        assert tokenizer.encode_pieces([[text] for text in batch]) == expected
    assert isinstance(tokenizer._encode_batch, tokenizer_words._Words) == by_words
    with pytest.raises(ValueError, match="surrogate pair at character 4"):
        tokenizer.encode_pieces([["the \ud800"]])
