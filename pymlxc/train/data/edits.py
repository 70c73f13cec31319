"""Samples in a program's hands: go-mlx's view of a chat, and the way back to the normal form."""

from dataclasses import replace

from pymlxc.train.data.messages import ChatMessage, read_messages
from pymlxc.train.data.record import plain_data
from pymlxc.train.data.sample import ChatTemplateConfig, SFTSample, fixed_chat
from pymlxc.train.data.tools import read_tools


def last_reply(messages: list[ChatMessage]) -> int | None:
    """The index of the assistant's last turn."""
    return max(
        (at for at, turn in enumerate(messages) if turn["role"] == "assistant"), default=None
    )


def with_go_view(sample: SFTSample, template: ChatTemplateConfig) -> SFTSample:
    """Ported code reads a chat through `prompt`, `response` and `text`, so fill them in."""
    if sample.messages:
        at = last_reply(sample.messages)
        if at is None:
            sample.text = fixed_chat(sample.messages, template, cue=False)
        else:
            sample.prompt = fixed_chat(sample.messages[:at], template, cue=True)
            sample.response = sample.messages[at]["content"]
        sample._shown = (sample.prompt, sample.response, sample.text)
    return sample


def normal_sample(given: SFTSample, unused: list[str]) -> SFTSample:
    """A copy in the normal form.

    The sample may have been built or edited by hand. Fields that others hide go to `unused`.
    """
    sample = replace(
        given,
        messages=read_messages(plain_data(given.messages), "messages", unused),
        ids=plain_data(given.ids),
        tools=read_tools(plain_data(given.tools), "tools"),
    )
    if sample._shown and sample.messages:
        sample = _as_edited(sample)
    said = {turn["content"] for turn in sample.messages}
    filled = [name for name in ("ids", "messages", "text", "response") if getattr(sample, name)]
    unused += [
        f"a sample's {name!r}, which its {filled[0]!r} hides,"
        for name in filled[1:]
        if not (name == "response" and sample.response in said)
    ]
    return replace(sample, _shown=())


def _as_edited(sample: SFTSample) -> SFTSample:
    prompt, response, text = sample._shown
    if (sample.prompt, sample.text) != (prompt, text):
        return replace(sample, messages=[])
    if sample.response != response:
        at = last_reply(sample.messages)
        if at is None:
            sample.messages.append({"role": "assistant", "content": sample.response})
        else:
            sample.messages[at]["content"] = sample.response
    return replace(sample, prompt="", response="", text="")
