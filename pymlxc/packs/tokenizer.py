"""A model's tokenizer, with the ids that Hugging Face's gives, and its chat format."""

import hashlib
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from pymlxc.common.records import StrPath, read_json, read_text
from pymlxc.packs.chat_template import (
    NATIVE_END_OF_TURN,
    ChatTemplate,
    native_chat,
    native_source,
    read_chat_template,
)
from pymlxc.packs.gguf_header import is_gguf, models_in, only_model
from pymlxc.packs.gguf_model.text import gguf_tokenizer_files
from pymlxc.packs.layout import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
)
from pymlxc.packs.tokenizer_backend import make_backend, named_tokens, token_text, with_added_tokens
from pymlxc.packs.tokenizer_files import (
    MAX_TOKENIZER_BYTES as MAX_TOKENIZER_BYTES,
    SETTINGS_FILES,
    TokenizerFiles,
)
from pymlxc.packs.tokenizer_stream import StreamDecoder
from pymlxc.packs.tokenizer_words import EncodeAll, by_words

_LONGEST_TOKEN = 64
_CHARACTERS_A_TOKEN = 6  # more than most text has
# No token holds this character, so what follows it is tokenised as the rest of a text.
_BREAK = "\ue000"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
# For a tokenizer.json that comes alone.
_USUAL_TOKENS = {
    "bos": ("<|begin_of_text|>", "<bos>", "<s>"),
    "eos": ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<eos>", "</s>", "<|endoftext|>"),
}


class Tokenizer:
    """`tokenizer.json`, with the special tokens and chat template from the files beside it."""

    def __init__(self, path: StrPath, carried: TokenizerFiles | None = None) -> None:
        """`path` is a `tokenizer.json`, its folder or a GGUF file. `carried` files come first."""
        carried = carried or {}
        path = Path(path).expanduser()
        if path.is_dir():
            has_file = (path / TOKENIZER_FILE).exists() or not models_in(path)
            path = path / TOKENIZER_FILE if has_file else only_model(path)
        self.path = path
        self.embedded = gguf_tokenizer_files(path) if is_gguf(path) else None  # in a GGUF file
        self._settings: dict[str, Any] = {}
        for name in SETTINGS_FILES:
            self._settings |= self._beside(name) | json.loads(carried.get(name, "{}"))
        if TOKENIZER_FILE in carried:
            text, name = carried[TOKENIZER_FILE], f"the adapter's {TOKENIZER_FILE}"
        else:
            text, name = self.own_text(), str(self.path)
        self._backend = make_backend(text, self._settings, name)
        adapters = ChatTemplate.from_files(carried, Path("the adapter"))
        self.chat_template = adapters or self._own_template()
        added = self._backend.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self._bos = self._special_id("bos")
        self._eos = self._special_id("eos")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Token ids, with the BOS that the model expects unless `add_special_tokens` is false."""
        return list(self._encode(text, add_special_tokens).ids)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Token ids without added special tokens, and each one's span of characters in `text`."""
        encoding = self._encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode_pieces(self, texts: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """For texts that are given in pieces, each piece's ids, without added special tokens.

        No token spans two pieces, and a piece gains no space for being tokenised apart.
        """
        if not self._minds_context:
            ids = self._encode_all(piece for pieces in texts for piece in pieces)
            return [[ids[piece] for piece in pieces] for pieces in texts]
        pairs = [list(zip(_contexts(pieces), pieces, strict=False)) for pieces in texts]
        ids = self._encode_all(
            text for row in pairs for lead, piece in row for text in (lead, lead + piece)
        )

        def continued(lead: str, piece: str) -> list[int]:
            head, both = ids[lead], ids[lead + piece]
            return both[len(head) :] if both[: len(head)] == head else self._after_break(piece)

        return [[continued(*pair) for pair in row] for row in pairs]

    def start_of(self, text: str, count: int) -> str:
        """A start of `text` whose first `count` + 1 tokens are the text's. 0 gives all of it."""
        wanted = count + _LONGEST_TOKEN  # the last few may differ, being cut
        size = wanted * _CHARACTERS_A_TOKEN
        while count and size < len(text):
            if len(self._encode(text[:size], add_special_tokens=False)) > wanted:
                return text[:size]
            size *= 2
        return text

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of token ids. Ids in the padding at the end of a model's head have none."""
        ids = [operator.index(token) for token in tokens]
        try:
            return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))
        except OverflowError:
            culprit = min(ids) if min(ids) < 0 else max(ids)
            raise ValueError(f"token id {culprit} is out of range") from None

    def decode_token(self, id: int) -> str:
        """One token's text as it reads inside a sentence, its leading space included."""
        anchor = self.encode("a", add_special_tokens=False)
        return self.decode([*anchor, id]).removeprefix(self.decode(anchor))

    def stream_decoder(self) -> StreamDecoder:
        """A decoder for tokens that arrive one at a time."""
        return StreamDecoder(self)

    def token_id(self, text: str) -> tuple[int, bool]:
        """The id of a vocabulary entry, and whether there is one."""
        found = self._backend.token_to_id(text)
        return (0, False) if found is None else (found, True)

    def id_token(self, id: int) -> str:
        """The vocabulary entry of an id, such as `Ġthe`, or "" if there is none."""
        return (self._backend.id_to_token(id) or "") if 0 <= id < 1 << 32 else ""

    def bos_token(self) -> int:
        """The id that begins a text, or 0 if there is none (see `has_bos_token`)."""
        return self._bos or 0

    def eos_token(self) -> int:
        """The id that ends a text, or 0 if there is none (see `has_eos_token`)."""
        return self._eos or 0

    bos = bos_token
    eos = eos_token

    def has_bos_token(self) -> bool:
        """Whether the tokenizer names a BOS token."""
        return self._bos is not None

    def has_eos_token(self) -> bool:
        """Whether the tokenizer names an EOS token."""
        return self._eos is not None

    def vocabulary(self) -> dict[str, int]:
        """Every token's id, added tokens included."""
        return dict(self._backend.get_vocab(with_added_tokens=True))

    def files_with(self, tokens: Sequence[str]) -> TokenizerFiles:
        """The files of this tokenizer with more tokens, which take the next ids."""
        text, settings = with_added_tokens(self._backend, self._settings, tokens)
        settings.pop("chat_template", None)
        files = {TOKENIZER_FILE: text, TOKENIZER_CONFIG_FILE: json.dumps(settings, indent=2)}
        return {**files, **(self.chat_template.files() if self.chat_template else {})}

    def own_text(self) -> str:
        """The model's `tokenizer.json`, whatever an adapter carries."""
        if self.embedded is None and self.path.exists():
            return read_text(self.path, MAX_TOKENIZER_BYTES)
        if self.embedded and TOKENIZER_FILE in self.embedded:
            return self.embedded[TOKENIZER_FILE]
        raise FileNotFoundError(
            f"there is no tokenizer at {self.path}; text needs a {TOKENIZER_FILE}"
        )

    def fingerprint(self) -> str:
        """A hash of the token map: equal for two tokenizers whose ids mean the same."""
        return hashlib.sha256(json.dumps(self.vocabulary(), sort_keys=True).encode()).hexdigest()

    @cached_property
    def vocab_size(self) -> int:
        """The highest id plus one. A model's head may be wider."""
        return max(self.vocabulary().values(), default=-1) + 1

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The named tokens, such as `{"eos_token": "</s>"}`, which chat templates refer to."""
        found = {"bos_token": self._bos, "eos_token": self._eos}
        texts = {name: self.id_token(index) for name, index in found.items() if index is not None}
        return texts | named_tokens(self._settings)

    @property
    def has_chat_template(self) -> bool:
        """Whether the model brings a Jinja template of its own."""
        return self.chat_template is not None

    def render_chat(
        self,
        messages: Iterable[Any],
        add_generation_prompt: bool = True,
        tools: Sequence[Any] | None = None,
        **variables: Any,
    ) -> str:
        """The whole prompt for a chat, BOS included: encode it without adding special tokens.

        `variables`, such as `enable_thinking`, go to the template. A model without a template gets
        the fixed one whose turn markers are in its vocabulary, or else plain lines.
        """
        if self.chat_template is not None:
            variables = self.special_tokens | variables
            return self.chat_template.render(messages, add_generation_prompt, tools, **variables)
        if tools:
            raise ValueError(f"tools need a chat template, and {self.path.parent} has none")
        name, bos = self._fallback
        return bos + native_chat(messages, name, add_generation_prompt).removeprefix(bos)

    def render_prompt(
        self, messages: Iterable[Any], tools: Sequence[Any] | None = None, **variables: Any
    ) -> str:
        """What generation sends for a chat, and training puts before the reply.

        It is `render_chat`'s text, and the assistant's header if the template writes no cue.
        """
        return self.render_chat(messages, True, tools, **variables) + self._missing_cue

    def template_named(self, fixed: str = "") -> ChatTemplate:
        """One of go-mlx's fixed templates, or with "" the one that `render_chat` follows."""
        if self.chat_template is not None and not fixed:
            return self.chat_template
        source = native_source(fixed) if fixed else native_source(*self._fallback)
        return ChatTemplate({"default": source}, self.path.parent)

    def template_identity(self) -> str:
        """The template's text for a resume to compare, which a fixed one leaves as it was."""
        template = self.chat_template
        if template is not None and template.is_fixed:
            template = self._own_template()
        return template.text if template else ""

    @cached_property
    def _fallback(self) -> tuple[str, str]:
        """The fixed template whose markers are in the vocabulary, and the BOS to go before it."""
        families = (name for name, end in NATIVE_END_OF_TURN.items() if self.token_id(end)[1])
        return next(families, ""), self.id_token(self.bos()) if self.adds_bos else ""

    @cached_property
    def adds_bos(self) -> bool:
        """Whether the model expects BOS before plain text."""
        return self.encode("", add_special_tokens=True)[:1] == [self._bos]

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The added token with which the chat format ends the assistant's turn, if it does."""
        ending = self._text_after(["user", "assistant"], add_generation_prompt=False)
        first = self.encode(ending.lstrip(), add_special_tokens=False)[:1]
        return first[0] if first and first[0] in self.added_ids else None

    @cached_property
    def cue(self) -> str:
        """What the chat format writes between a user's text and the reply."""
        return self._text_after(["user"], add_generation_prompt=True)

    def is_bypassed_by(self, prompt: str) -> bool:
        """Whether a chat model is given a prompt that its user has not written in its format."""
        if not (prompt and self.has_chat_template):
            return False
        cue = self.cue.strip()
        return not (cue and cue in prompt)

    @cached_property
    def _missing_cue(self) -> str:
        """The header of the assistant's turn, if the template's prompt stops short of it."""
        if self.chat_template is None:
            return ""
        chat = [{"role": role, "content": f"Text7f3a{role}"} for role in ("user", "assistant")]

        def render(messages: list[dict[str, str]], cue: bool) -> str:
            return self.template_named().render(messages, cue, None, **self.special_tokens)

        try:
            prompt, whole = render(chat[:1], True), render(chat, False)
            if prompt != render(chat[:1], False) or not whole.startswith(prompt):
                return ""
        except ValueError:
            return ""
        header, found, ending = whole.removeprefix(prompt).partition(chat[1]["content"])
        stops = filter(None, map(self.id_token, self.stop_ids()))
        pasts = (ending.partition(stop)[2].strip() for stop in stops)
        always_cues = any(past and prompt.rstrip().endswith(past) for past in pasts)
        return header.rstrip(" ") if found and not always_cues else ""

    def stop_ids(self) -> list[int]:
        """The ids that end generation: EOS, those in the model's configs, and the end of a turn."""
        ids = [self._eos]
        for name in (GENERATION_CONFIG_FILE, CONFIG_FILE):
            ids += self._configured_ids(name, "eos_token_id")
        ids.append(self.end_of_turn_id)
        return [index for index in dict.fromkeys(ids) if index is not None]

    def _text_after(self, roles: list[str], add_generation_prompt: bool) -> str:
        """What follows the last message's text. Some templates write nothing without tools."""
        chat = [{"role": role, "content": f"Text7f3a{role}"} for role in roles]
        for tools in (None, [_PROBE_TOOL]):
            # A template that cannot run says so when it is used; plain text does not need it.
            with suppress(ValueError):
                text = self.render_chat(chat, add_generation_prompt, tools)
                return text.partition(chat[-1]["content"])[2]
        return ""

    @cached_property
    def _minds_context(self) -> bool:
        """Whether a text's start gains a space, or an added token swallows the one after it."""
        swallows = any(token.rstrip for token in self._backend.get_added_tokens_decoder().values())
        return swallows or self.encode("a", add_special_tokens=False) != self._after_break("a")

    def _after_break(self, text: str) -> list[int]:
        head, both = (self.encode(t, add_special_tokens=False) for t in (_BREAK, _BREAK + text))
        return both[len(head) :] if both[: len(head)] == head else self.encode(text, False)

    def _encode_all(self, texts: Iterable[str]) -> dict[str, list[int]]:
        distinct = list(dict.fromkeys(texts))
        try:
            ids = self._encode_batch(distinct)
        except TypeError:  # one at a time, the error names its cause
            ids = [self.encode(text, add_special_tokens=False) for text in distinct]
        return dict(zip(distinct, ids, strict=True))

    @cached_property
    def _encode_batch(self) -> EncodeAll:
        whole = partial(_batch_ids, self._backend)
        return whole if self._minds_context else by_words(self._backend, whole)

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        if not isinstance(text, str):
            raise TypeError(f"expected text to encode, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text holds half of a surrogate pair at character {error.start}"
            ) from None
        return self._backend.encode(text, add_special_tokens=add_special_tokens)

    def _own_template(self) -> ChatTemplate | None:
        if self.embedded is None:
            return read_chat_template(self.path.parent)
        return ChatTemplate.from_files(self.embedded, self.path)

    def _beside(self, name: str) -> dict[str, Any]:
        if self.embedded is not None:
            return dict(json.loads(self.embedded.get(name, "{}")))
        path = self.path.parent / name
        return read_json(path) if path.exists() else {}

    def _configured_ids(self, name: str, key: str) -> list[int]:
        config = self._beside(name)
        value = config.get(key, (config.get("text_config") or {}).get(key))
        values = value if isinstance(value, list) else [value]
        if not all(index is None or type(index) is int for index in values):
            raise ValueError(f"{key} in {self.path.parent / name} must hold ids, got {value!r}")
        return [index for index in values if index is not None and index >= 0]

    def _special_id(self, role: str) -> int | None:
        if f"{role}_token" in self._settings:
            names: Sequence[str] = [token_text(self._settings[f"{role}_token"])]
        elif configured := self._configured_ids(CONFIG_FILE, f"{role}_token_id"):
            return configured[0]
        else:
            names = _USUAL_TOKENS[role]
        return next((index for index, found in map(self.token_id, names) if found), None)


def _batch_ids(backend: Any, texts: Sequence[str]) -> list[list[int]]:
    return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _contexts(pieces: Iterable[str]) -> Iterator[str]:
    """The end of the text before each piece."""
    return accumulate(pieces, lambda lead, piece: (lead + piece)[-_LONGEST_TOKEN:], initial="")


def load_tokenizer(path: StrPath) -> Tokenizer:
    """Load a `tokenizer.json`, given as the file or as its folder, or a GGUF file's tokenizer."""
    return Tokenizer(path)
