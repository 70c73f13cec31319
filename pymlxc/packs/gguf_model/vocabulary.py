"""The tokenizer files of a GGUF model, which give the ids that llama.cpp gives."""

import json
import re
from typing import Any

from pymlxc.packs.chat_template import EXTRA_TEMPLATES
from pymlxc.packs.gguf_model.file import GGUFFile
from pymlxc.packs.gguf_model.splitters import SPLITTERS, strips
from pymlxc.packs.layout import CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from pymlxc.packs.settings import Settings
from pymlxc.packs.tokenizer_backend import SPACE

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_PADDING = re.compile(r"\[PAD\d+]")  # fills the list up to the size of the model's head
_LONGEST_PIECE = 256
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# llama.cpp stops at these whatever the file says.
_ENDINGS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"}
_ENDINGS |= {"<|endoftext|>", "<|end_of_text|>", "<turn|>"}
_HARMONY_ENDINGS = {"<|return|>", "<|call|>"}  # With both, <|end|> only parts a reply's messages.
_ENDINGS |= _HARMONY_ENDINGS
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "falcon3": "llama-bpe"}
_ALIASES |= {"lfm2": "llama-bpe", "deepseek-r1-qwen": "qwen2", "refact": "smollm"}
_SAME_SPLIT = {"smaug-bpe": "llama-bpe", "dbrx": "llama-bpe"}
_WHOLE_WORDS = ("llama-bpe", "tekken")  # A word that is a token is not merged. They add BOS too.
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
_SPLIT: dict[str, Any] = {"type": "Split", "behavior": "Isolated", "invert": False}
_STEPS = {"ByteLevel": _BYTE_LEVEL, "Digits": {"type": "Digits", "individual_digits": True}}


def token_ids(model: GGUFFile) -> dict[str, Any]:
    """config.json's entries for the ids that begin a text and end a reply."""
    keys = model.section("tokenizer.ggml")
    tokens = _list(keys, "tokens", str)
    stops = [_id(keys, role) for role in ("eos", "eot", "eom")]
    stops += [index for index, token in enumerate(tokens) if token in _ENDINGS]
    ends = [index for index in dict.fromkeys(stops) if index is not None]
    if _HARMONY_ENDINGS.issubset(tokens[index] for index in ends):
        ends = [index for index in ends if tokens[index] != "<|end|>"]
    return {"bos_token_id": _id(keys, "bos"), "eos_token_id": ends, "pad_token_id": None}


def template_files(model: GGUFFile) -> dict[str, str]:
    """The chat template, and those that have names, such as `tool_use`."""
    default = model.header.metadata.get("tokenizer.chat_template", "")
    files = {CHAT_TEMPLATE_FILE: default}
    for name, source in model.section("tokenizer.chat_template").values.items():
        if not re.fullmatch(r"[\w-]+", name):
            raise ValueError(f"its chat template {name!r:.80} has no usable name")
        files[f"{EXTRA_TEMPLATES}/{name}.jinja"] = source
    if not all(isinstance(source, str) for source in files.values()):
        raise ValueError("tokenizer.chat_template must be text")
    return files if default.strip() else {}


def vocabulary_files(model: GGUFFile) -> dict[str, str]:
    """tokenizer.json and its settings; nothing if the file has no vocabulary."""
    keys = model.section("tokenizer.ggml")
    if not (tokens := _list(keys, "tokens", str)):
        return {}
    kinds = _list(keys, "token_type", int, len(tokens)) or [_NORMAL] * len(tokens)
    ids = {role: _id(keys, theirs) for role, theirs in _ROLES.items()}
    named = {role: tokens[index] for role, index in ids.items() if index is not None}
    vocab = {
        token: index
        for index, token in enumerate(tokens)
        if token and not (kinds[index] == _UNUSED and _PADDING.fullmatch(token))
    }
    if keys.get("model") == "llama":
        merges, adds_space = _by_score(keys, vocab, kinds), keys.flag("add_space_prefix", True)
        description, adds_bos = _pieces(vocab, merges, named.get("unk"), adds_space), True
    elif keys.get("model") == "gemma4":
        description, adds_bos = _pieces(vocab, _merges(keys), named.get("unk"), False), True
        description["pre_tokenizer"] = _SPLIT | {"pattern": {"Regex": r"\n+"}}
    elif keys.get("model") == "gpt2":
        description = _byte_level(keys, vocab)
        adds_bos = description["model"]["ignore_merges"]
    else:
        raise keys.unsupported("model", "the known kinds of vocabulary are llama, gpt2 and gemma4")

    flags = {"single_word": False, "lstrip": False, "normalized": False}
    name = str(model.header.metadata.get("general.name", ""))
    description["added_tokens"] = [
        {"id": index, "content": token, **flags, "rstrip": strips(name, token), "special": special}
        for token, index in vocab.items()
        if (special := kinds[index] in (_UNKNOWN, _CONTROL) or token in _ENDINGS)
        or kinds[index] == _USER_DEFINED
    ]
    added = {"bos": keys.flag("add_bos_token", adds_bos), "eos": keys.flag("add_eos_token")}
    before, after = ([named[role]] if added[role] and role in named else [] for role in added)
    description["post_processor"] = _framing(before, after, vocab)
    settings = {f"{role}_token": named.get(role) for role in _ROLES}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {
        TOKENIZER_FILE: json.dumps({"version": "1.0", **description}, ensure_ascii=False),
        TOKENIZER_CONFIG_FILE: json.dumps(settings, indent=2),
    }


def _list(keys: Settings, key: str, kind: type, length: int | None = None) -> list[Any]:
    items = keys.get(key, [])
    is_list = isinstance(items, list) and (length is None or len(items) in (0, length))
    if not is_list or not all(isinstance(item, kind) for item in items):
        each = "" if length is None else ", one for each token"
        raise ValueError(f"tokenizer.ggml.{key} must be a list of {kind.__name__}{each}")
    return list(items)


def _id(keys: Settings, role: str) -> int | None:
    """Converters write -1 or 2^32 - 1 for a token that there is not."""
    usual = {"unknown": 0, "bos": 1, "eos": 2} if keys.get("model") == "llama" else {}
    index = int(keys.number(f"{role}_token_id", usual.get(role, -1)))
    return index if 0 <= index < len(keys.get("tokens", [])) else None


def _merges(keys: Settings) -> list[list[str]]:
    if merges := [pair.split(" ") for pair in _list(keys, "merges", str)]:
        return merges
    raise ValueError("tokenizer.ggml.merges is missing")


def _by_score(keys: Settings, vocab: dict[str, int], kinds: list[int]) -> list[list[str]]:
    """SentencePiece joins the pair whose result scores highest, and of equals the leftmost."""
    scores = _list(keys, "scores", float, len(kinds)) or [0.0] * len(kinds)
    ranked = sorted(
        (-scores[index], -cut, index, token)
        for token, index in vocab.items()
        if kinds[index] == _NORMAL and len(token) <= _LONGEST_PIECE
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    )
    return [[token[:-cut], token[-cut:]] for _, cut, _, token in ranked]


def _pieces(
    vocab: dict[str, int], merges: list[list[str]], unknown: str | None, adds_space: bool
) -> dict[str, Any]:
    writing: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    reading: list[Any] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    reading += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        writing.insert(0, {"type": "Prepend", "prepend": SPACE})
        reading.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    fallback = {"byte_fallback": True, "unk_token": unknown, "fuse_unk": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": writing},
        "decoder": {"type": "Sequence", "decoders": reading},
        "model": {"type": "BPE", **fallback, "vocab": vocab, "merges": merges},
    }


def _byte_level(keys: Settings, vocab: dict[str, int]) -> dict[str, Any]:
    name = _ALIASES.get(str(keys.get("pre")), str(keys.get("pre")))
    known = {known: signature for signature, known in SPLITTERS.items()}
    if (signature := known.get(_SAME_SPLIT.get(name, name))) is None:
        raise keys.unsupported("pre", f"the known ways to split text are {', '.join(known)}")
    steps = [_STEPS.get(step, _SPLIT | {"pattern": {"Regex": step}}) for step in signature]
    if "ByteLevel" not in signature:
        steps.append(_BYTE_LEVEL | {"use_regex": False})
    merges, whole = _merges(keys), name in _WHOLE_WORDS
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "ignore_merges": whole, "vocab": vocab, "merges": merges},
    }


def _framing(before: list[str], after: list[str], vocab: dict[str, int]) -> dict[str, Any]:
    """The step that puts special tokens around a text."""

    def around(text: str) -> list[dict[str, Any]]:
        steps = [("SpecialToken", token) for token in (*before, *after)]
        steps.insert(len(before), ("Sequence", text))
        return [{kind: {"id": name, "type_id": 0}} for kind, name in steps]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {
            token: {"id": token, "ids": [vocab.get(token, 0)], "tokens": [token]}
            for token in (*before, *after)
        },
    }
