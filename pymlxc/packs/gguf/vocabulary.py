"""Describe a Hugging Face tokenizer to llama.cpp, so that both give the same ids."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pymlxc.packs.gguf_model.splitters import PHI_3, SPLITTERS, UNSTRIPPED, strips
from pymlxc.packs.layout import TOKENIZER_FILE, listed
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.packs.tokenizer_backend import SPACE
from pymlxc.packs.tokenizer_files import TokenizerFiles

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9


def write_vocabulary(
    writer: Any, gguf: Any, tokenizer: Tokenizer, size: int, carried: TokenizerFiles, name: str
) -> list[str]:
    """Add the tokenizer and the name of a model of `size` ids to a GGUFWriter; return notes."""
    description = json.loads(carried.get(TOKENIZER_FILE) or tokenizer.own_text())
    model = description["model"]
    if model.get("type", "BPE") != "BPE":
        raise ValueError(f"GGUF export reads BPE tokenizers; {tokenizer.path} is {model['type']}")
    tokens = [tokenizer.id_token(index) or f"[PAD{index}]" for index in range(size)]
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if model.get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(_adds_space(description))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(description, tokenizer))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types([int(gguf.TokenType[_kind(tokenizer, i, model)]) for i in range(size)])
    if tokenizer.chat_template is not None:
        sources = tokenizer.chat_template.sources | {"default": tokenizer.chat_template.text}
        writer.add_chat_template([{"name": key, "template": sources[key]} for key in sources])
    notes = _write_name(writer, name, description.get("added_tokens") or [], tokens)
    return notes + _write_special_ids(writer, tokenizer, size)


def _write_name(
    writer: Any, name: str, added: list[dict[str, Any]], tokens: list[str]
) -> list[str]:
    """llama.cpp tells Phi-3's tokenizer by the model's name, and then needs Phi-3's tokens."""
    is_phi = any(each.get("rstrip") for each in added) and {"</s>", *UNSTRIPPED} <= {*tokens}
    if is_phi != bool(PHI_3.search(name)):
        name = f"{name} (Phi-3)" if is_phi else PHI_3.sub(r"\1 \2", name)
    writer.add_name(name)
    differing = [
        each["content"]
        for each in added
        if each.get("lstrip") or bool(each.get("rstrip")) != strips(name, each["content"])
    ]
    if not differing:
        return []
    return [
        f"llama.cpp and the model's tokenizer differ in whether they drop white space next to "
        f"{listed(differing)}, so such text has other ids"
    ]


def _write_special_ids(writer: Any, tokenizer: Tokenizer, size: int) -> list[str]:
    writer.add_add_bos_token(tokenizer.adds_bos)
    writer.add_add_eos_token(tokenizer.encode("")[tokenizer.adds_bos :] == [tokenizer.eos()])
    for role in ("bos", "unk", "pad"):
        index, found = tokenizer.token_id(tokenizer.special_tokens.get(f"{role}_token", ""))
        if found and index < size:
            getattr(writer, f"add_{role}_token_id")(index)
    # The format has room for three ids that end generation.
    stops = [index for index in tokenizer.stop_ids() if index < size]
    stops[1:] = sorted(stops[1:], key=lambda index: index != tokenizer.end_of_turn_id)
    for role, index in zip(("eos", "eot", "eom"), stops, strict=False):
        getattr(writer, f"add_{role}_token_id")(index)
    return [f"GGUF has no room to mark the ids {stops[3:]} as ending a reply"] if stops[3:] else []


def _kind(tokenizer: Tokenizer, index: int, model: Mapping[str, Any]) -> str:
    token, is_piece_model = tokenizer.id_token(index), model.get("byte_fallback")
    if not token:
        return "UNUSED"
    if is_piece_model and token == model.get("unk_token"):
        return "UNKNOWN"
    if is_piece_model and _BYTE_TOKEN.fullmatch(token):
        return "BYTE"
    if index in tokenizer.special_ids:
        return "CONTROL"
    # Gemma lists its runs of spaces as added tokens. llama.cpp would print those unconverted.
    if index in tokenizer.added_ids and not (is_piece_model and SPACE in token):
        return "USER_DEFINED"
    return "NORMAL"


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """llama.cpp first joins the pair whose result scores highest, so a score is minus a rank."""
    ranks: dict[str, int] = {}
    for pair in merges:
        ranks.setdefault("".join(pair), len(ranks))
    return [-float(ranks[token]) if token in ranks else _NEVER_MERGED for token in tokens]


def _steps(stage: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """The steps of a normaliser or pre-tokenizer, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for step in stage.get("pretokenizers") or stage.get("normalizers") or []:
            yield from _steps(step)
    elif stage:
        yield stage


def _adds_space(description: Mapping[str, Any]) -> bool:
    for step in (*_steps(description.get("normalizer")), *_steps(description.get("pre_tokenizer"))):
        is_marker = step["type"] == "Metaspace" and step.get("add_prefix_space", True)
        if step["type"] == "Prepend" or (is_marker and step.get("prepend_scheme") != "never"):
            return True
    return False


def _splitter(description: Mapping[str, Any], tokenizer: Tokenizer) -> str:
    signature = [
        step["type"] for step in _steps(description.get("normalizer")) if step["type"] != "NFC"
    ]
    for step in _steps(description.get("pre_tokenizer")):
        if step["type"] == "Split":
            signature.append(next(iter(step["pattern"].values())))
        elif step.get("add_prefix_space") or step.get("individual_digits") is False:
            signature.append(f"a variant of {step['type']}")
        elif step.get("use_regex", True):
            signature.append(step["type"])
    if tuple(signature) not in SPLITTERS:
        raise ValueError(
            f"{tokenizer.path} splits text with {signature}, and GGUF export knows only "
            f"llama.cpp's {', '.join(SPLITTERS.values())}; another would change the token ids"
        )
    return SPLITTERS[tuple(signature)]
