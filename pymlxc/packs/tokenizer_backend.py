"""Load a `tokenizer.json`, and change it as transformers does by the settings beside it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pymlxc.common.extras import require
from pymlxc.packs.layout import TOKENIZER_CONFIG_FILE

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
_EXTRA_TOKEN_KEYS = ("extra_special_tokens", "additional_special_tokens")
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's mark for a space


def make_backend(text: str, settings: Mapping[str, Any], name: object) -> Any:
    """The tokenizers library's object for `text`, which was read from the file `name`."""
    tokenizers = require("tokenizers", "llm")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a bare Exception, or a Rust panic, which is not even that
        raise ValueError(f"{name} is not a valid tokenizer: {error}") from None
    # Settings left over from someone's training run would cut or pad every text.
    backend.no_truncation()
    backend.no_padding()
    if settings.get("tokenizer_class") in _LLAMA_CLASSES and _marks_spaces(backend):
        backend = _as_llama(tokenizers, backend, settings)
    try:
        _add_configured_tokens(tokenizers, backend, settings)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"added_tokens_decoder in the {TOKENIZER_CONFIG_FILE} beside {name} is malformed"
        ) from error
    _keep_special_tokens_whole(tokenizers, backend, settings)
    return backend


def with_added_tokens(
    backend: Any, settings: Mapping[str, Any], tokens: Iterable[str]
) -> tuple[str, dict[str, Any]]:
    """The text of tokenizer.json with more tokens, and the settings, which list them too."""
    tokenizers = require("tokenizers", "llm")
    grown = tokenizers.Tokenizer.from_str(backend.to_str())
    grown.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in tokens])
    added = {
        index: {key: getattr(token, key) for key in ("content", *_ADDED_TOKEN_FLAGS)}
        for index, token in grown.get_added_tokens_decoder().items()
    }
    return grown.to_str(), {**settings, "added_tokens_decoder": added}


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The special tokens that have names, such as `{"eos_token": "</s>"}`."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    for key in ("model_specific_special_tokens", *_EXTRA_TOKEN_KEYS):
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    return {name: text for name, value in named.items() if (text := token_text(value))}


def token_text(value: Any) -> str:
    """The text of a token as settings state it: alone, or with its flags."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else ""


def _marks_spaces(backend: Any) -> bool:
    """Whether it is SentencePiece's kind. Some byte-level tokenizers name Llama's class too."""
    text = backend.normalizer.normalize_str("a b") if backend.normalizer else "a b"
    words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, 0)]
    return any(SPACE in word for word, _ in words)


def _as_llama(tokenizers: Any, backend: Any, settings: Mapping[str, Any]) -> Any:
    """Only a `legacy` tokenizer puts a space after each special token, and none doubles one."""
    scheme = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        scheme, steps = "never", tokenizers.decoders
        reading = [steps.Replace(SPACE, " "), steps.ByteFallback(), steps.Fuse()]
        backend.decoder = steps.Sequence(reading)  # a space at the start is now the text's own
    backend.normalizer = None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    # Added tokens are matched in the form that the normaliser gave them when they were loaded.
    return tokenizers.Tokenizer.from_str(backend.to_str())


def _add_configured_tokens(tokenizers: Any, backend: Any, settings: Mapping[str, Any]) -> None:
    """Some models list added tokens only in tokenizer_config.json."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    entries = settings.get("added_tokens_decoder") or {}
    for index in sorted(entries, key=int):
        entry = entries[index]
        if entry["content"] not in known:
            flags = {flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}
            backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])


def _keep_special_tokens_whole(tokenizers: Any, backend: Any, settings: Mapping[str, Any]) -> None:
    """Make a special token one id straight after a word too, or no model could learn to stop."""
    for text in _special_texts(settings):
        index = backend.token_to_id(text)
        ids = backend.encode(f"a{text}", add_special_tokens=False).ids
        if index is not None and index not in ids:
            backend.add_special_tokens([tokenizers.AddedToken(text, normalized=False)])


def _special_texts(settings: Mapping[str, Any]) -> Iterator[str]:
    yield from named_tokens(settings).values()
    for key in _EXTRA_TOKEN_KEYS:
        if isinstance(settings.get(key), list):
            yield from filter(None, map(token_text, settings[key]))
