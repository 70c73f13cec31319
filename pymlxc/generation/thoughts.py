"""The thought with which a reasoning model opens its turn, told apart from its reply."""

import re

# What opens and closes a thought: in most families, then in Mistral's, Gemma 4, gpt-oss and
# Command A.
_BLOCKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
# The last two give the reply a header of its own.
_HEADER = re.compile(
    r"\s*(<\|start\|>assistant)?(<\|channel\|>final<\|message\|>|<\|START_RESPONSE\|>)?"
)


def split_thought(text: str, prompt: str = "", cut: bool = False) -> tuple[str, str]:
    """A turn's thought and its reply, without the white space around either.

    `text` spells out special tokens. The end of `prompt` may have opened the thought already.
    A thought that is never closed leaves no reply, unless only the prompt opened it and the turn
    was not `cut`: a model that is trained on rows without thoughts answers at once.
    """
    thought, text = "", text.lstrip()
    for opener, closer in _BLOCKS:
        cued = prompt.rstrip().endswith(opener) and (cut or closer in text)
        if cued or text.startswith(opener):
            thought, _, text = text.removeprefix(opener).partition(closer)
            break
    return thought.strip(), _HEADER.sub("", text, count=1).strip()
