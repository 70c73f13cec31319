"""Turn messages into a prompt: with a model's own Jinja template, or with go-mlx's fixed ones."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from pymlxc.common.extras import require
from pymlxc.common.records import read_json, read_text
from pymlxc.packs.layout import CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG_FILE

EXTRA_TEMPLATES = "additional_chat_templates"
LEGACY_TEMPLATE_FILE = "chat_template.json"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
FIXED_HEAD = "{#- One of pymlxc's fixed chat formats. -#}\n"
_FIXED_SOURCE = """{{- START -}}
{%- for message in messages -%}
    {%- if message.tool_calls or message.content is not string -%}
        {{- raise_exception("this chat format holds only text, and has no form for tool calls") -}}
    {%- endif -%}
    {{- HEADER + message.content + END -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- CUE -}}
{%- endif -%}
"""


@dataclass(frozen=True)
class _NativeTemplate:
    start: str
    header: str
    end_of_turn: str
    separator: str
    roles: Mapping[str, str] = field(default_factory=dict)


_NATIVE = {
    "gemma4": _NativeTemplate("<bos>", "<|turn>{}\n", "<turn|>", "\n", {"assistant": "model"}),
    "gemma": _NativeTemplate(
        "", "<start_of_turn>{}\n", "<end_of_turn>", "\n", {"assistant": "model", "system": "user"}
    ),
    "llama": _NativeTemplate(
        "<|begin_of_text|>", "<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", ""
    ),
    "qwen": _NativeTemplate("", "<|im_start|>{}\n", "<|im_end|>", "\n"),
}
_PLAIN = _NativeTemplate("", "", "", "\n")
NATIVE_END_OF_TURN = {name: template.end_of_turn for name, template in _NATIVE.items()}


def native_template_name(architecture: str) -> str:
    """`gemma`, `gemma4`, `llama` or `qwen` for an architecture of that family, else ""."""
    return next((name for name in _NATIVE if architecture.strip().lower().startswith(name)), "")


def native_chat(messages: Iterable[Any], name: str, add_generation_prompt: bool = True) -> str:
    """Format messages with the fixed template of a family or architecture.

    Any other name gives each message's text on a line of its own.
    """
    template = _NATIVE.get(native_template_name(name), _PLAIN)

    def header(role: str) -> str:
        return template.header.format(template.roles.get(role, role))

    parts = [template.start]
    for message in as_dicts(messages):
        if not isinstance(message.get("content"), str) or message.get("tool_calls"):
            raise ValueError(
                "without a chat template of the model's own, a message can hold only text; "
                f"got {message!r:.120}"
            )
        parts += [header(message["role"]), message["content"]]
        parts += [template.end_of_turn, template.separator]
    if add_generation_prompt:
        parts.append(header("assistant"))
    return "".join(parts)


def native_source(name: str, bos: str = "") -> str:
    """A Jinja template that writes what `native_chat` does, after one `bos`."""
    template = _NATIVE.get(native_template_name(name), _PLAIN)
    before, has_role, after = template.header.partition("{}")
    role = f"{json.dumps(template.roles)}.get(message.role, message.role)"
    parts = {
        "START": json.dumps(bos + template.start.removeprefix(bos)),
        "HEADER": f"{json.dumps(before)} + {role} + {json.dumps(after)}" if has_role else '""',
        "END": json.dumps(template.end_of_turn + template.separator),
        "CUE": json.dumps(template.header.format(template.roles.get("assistant", "assistant"))),
    }
    return FIXED_HEAD + re.sub("|".join(parts), lambda word: parts[word[0]], _FIXED_SOURCE)


def format_gemma_prompt(prompt: str) -> str:
    """Wrap a prompt in Gemma's user turn, followed by the cue for the model's."""
    return native_chat([{"role": "user", "content": prompt}], "gemma")


def as_dicts(messages: Iterable[Any]) -> list[dict[str, Any]]:
    """Messages as templates want them, from mappings or objects with `role` and `content`."""
    result = []
    for message in messages:
        if isinstance(message, Mapping) and isinstance(message.get("role"), str):
            result.append(_as_transformers_has_it(message))
        elif hasattr(message, "role") and hasattr(message, "content"):
            result.append({"role": message.role, "content": message.content})
        else:
            raise TypeError(f"a message needs a role and content, got {message!r:.120}")
    return result


def _as_transformers_has_it(message: Mapping[str, Any]) -> dict[str, Any]:
    """Without null values, and with a thought under both of the names that templates read."""
    result = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in result:
            return {"thinking": result[key], **result, "reasoning_content": result[key]}
    return result


class ChatTemplate:
    """A model's Jinja templates by name: `default`, and perhaps `tool_use`."""

    def __init__(self, sources: Mapping[str, str], origin: Path) -> None:
        self.sources = dict(sources)
        self.origin = origin

    @property
    def text(self) -> str:
        """The source of the default template."""
        return self.sources.get("default") or next(iter(self.sources.values()))

    @property
    def is_fixed(self) -> bool:
        """Whether it came from `native_source`."""
        return self.text.startswith(FIXED_HEAD)

    def files(self) -> dict[str, str]:
        """Each template's text, by the path at which transformers keeps it in a folder."""
        if odd := [name for name in self.sources if not re.fullmatch(r"[\w -][\w .-]*", str(name))]:
            raise ValueError(f"a chat template in {self.origin} has the unusable name {odd[0]!r}")
        others = (name for name in self.sources if name != "default")
        named = {f"{EXTRA_TEMPLATES}/{name}.jinja": self.sources[name] for name in others}
        return {CHAT_TEMPLATE_FILE: self.text, **named}

    @classmethod
    def from_files(cls, files: Mapping[str, str], origin: Path) -> "ChatTemplate | None":
        """The reverse of `files`. Other files are passed over."""
        if CHAT_TEMPLATE_FILE not in files:
            return None
        named = {Path(name).stem: files[name] for name in files if name.startswith(EXTRA_TEMPLATES)}
        return cls({**named, "default": files[CHAT_TEMPLATE_FILE]}, origin)

    def unread(self, variables: Iterable[str]) -> list[str]:
        """Those of these names that the template does not mention."""
        source = "\n".join(self.sources.values())
        return [name for name in variables if not re.search(rf"\b{re.escape(name)}\b", source)]

    def tested_strings(self) -> tuple[set[str], set[str]]:
        """The strings that the default template may look for in a text, and compare a text to."""
        parts, wholes = _sandbox().tested_strings(self.text)
        return parts, wholes

    def render(
        self,
        messages: Iterable[Any],
        add_generation_prompt: bool,
        tools: Sequence[Any] | None = None,
        **variables: Any,
    ) -> str:
        """Run the template in a sandbox. Whatever goes wrong in it raises ValueError."""
        sandbox = _sandbox()
        source = self.sources.get("tool_use", self.text) if tools else self.text
        context = {
            "documents": None,
            **variables,
            "messages": as_dicts(messages),
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return str(sandbox.render(source, context))
        except Exception as error:
            raise ValueError(f"the chat template in {self.origin} failed: {error}") from error


def _sandbox() -> ModuleType:
    require("jinja2", "llm")
    from pymlxc.packs import jinja_sandbox

    return jinja_sandbox


def read_chat_template(root: Path) -> ChatTemplate | None:
    """Find a model's template where transformers looks for it, in the same order."""
    if (root / CHAT_TEMPLATE_FILE).exists():
        extra = sorted((root / EXTRA_TEMPLATES).glob("*.jinja"))
        sources = {path.stem: read_text(path) for path in extra}
        sources["default"] = read_text(root / CHAT_TEMPLATE_FILE)
        if sources["default"].strip():
            return ChatTemplate(sources, root / CHAT_TEMPLATE_FILE)
    for path in (root / TOKENIZER_CONFIG_FILE, root / LEGACY_TEMPLATE_FILE):
        if path.exists() and (value := read_json(path).get("chat_template")):
            return ChatTemplate(_named_sources(value, path), path)
    return None


def _named_sources(value: Any, path: Path) -> dict[str, str]:
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {entry.get("name"): entry.get("template") for entry in value}
    sources = value if isinstance(value, dict) else {"default": value}
    if not all(isinstance(source, str) for source in sources.values()):
        raise ValueError(f"chat_template in {path} must be text or a list of named templates")
    return sources
