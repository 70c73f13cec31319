"""A training sample, and go-mlx's fixed chat templates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pymlxc.common.records import SKIP, untagged
from pymlxc.common.settings import check_settings
from pymlxc.packs.chat_template import native_chat
from pymlxc.train.data.messages import ChatMessage, read_messages
from pymlxc.train.data.record import plain_data


@untagged
@dataclass
class ChatTemplateConfig:
    """Chooses one of go-mlx's fixed templates: gemma, gemma4, qwen, llama or plain.

    `template` names it and is always obeyed. `architecture` implies it for formatting, but
    training then uses the model's own template.
    """

    architecture: str = ""
    template: str = ""
    no_generation_prompt: bool = False


@dataclass
class SFTSample:
    """One example: token ids, chat messages, plain text, or a prompt and its response.

    The first of those that is set is trained on. `weights[i]` is 1 where `ids[i]` is in the loss;
    without weights, every id is. `template` names a fixed chat template to use in place of the
    model's own, and `origin` is the sample's place in its file, for error messages.
    `chat_template_kwargs` are passed to the template.

    A loaded chat also shows its last exchange in `prompt` and `response`, as in go-mlx. A new
    `response` replaces its last reply. With a new `prompt` or `text`, it is trained as plain text.
    """

    prompt: str = ""
    response: str = ""
    text: str = ""
    meta: dict[str, str] = field(default_factory=dict)
    messages: list[ChatMessage] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    template: str = ""
    origin: str = field(default="", compare=False, repr=False)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    # A loaded chat's prompt, response and text as they were handed out, to tell an edit by.
    _shown: tuple[str, ...] = field(default=(), compare=False, repr=False, metadata=SKIP)


def format_chat_messages(messages: Sequence[Any], cfg: ChatTemplateConfig | None = None) -> str:
    """Write `Message`s or dicts in one of go-mlx's fixed templates."""
    check_settings(cfg := cfg or ChatTemplateConfig())
    turns = read_messages(plain_data(list(messages)), "messages", [])
    return fixed_chat(turns, cfg, not cfg.no_generation_prompt)


def fixed_chat(messages: Sequence[Mapping[str, Any]], config: ChatTemplateConfig, cue: bool) -> str:
    """The roles and texts of messages, without their tool calls, which it has no form for."""
    turns = [{"role": turn["role"], "content": turn["content"]} for turn in messages]
    return native_chat(turns, config.template or config.architecture, cue)
