"""Small datasets, and chat templates that each stand for a family of real ones."""

import json

from support import tiny

_CUE = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    "chatml": tiny.CHAT_TEMPLATE,
    # The generation prompt has tokens that a finished turn lacks.
    "longer_cue": tiny.CHAT_TEMPLATE.replace("assistant\n' }}", "assistant\n<think>\n' }}"),
    # No generation prompt at all, although turns have headers.
    "no_cue": tiny.CHAT_TEMPLATE.partition("{% if add_generation_prompt")[0],
    # An extra EOS closes a chat that is not to be continued.
    "closing_eos": tiny.CHAT_TEMPLATE.replace("{% endif %}", "{% else %}<|endoftext|>{% endif %}"),
    # Only the user's turn is marked up, and a space comes before the reply.
    "instruction": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
        "{% else %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}"
    ),
    # The system prompt moves into the last user turn, and vanishes once that is answered.
    "moving_system": (
        "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role + '\n' }}"
        "{% if loop.last and m.role == 'user' %}{{ messages[0].content + ': ' }}{% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}" + _CUE
    ),
}
# Reasoning is written for the last turn only.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}" + _CUE
)
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>{% endfor %}" + _CUE
)


def chat(*turns, system=None):
    """A row whose turns alternate between the user and the assistant."""
    messages = [{"role": "system", "content": system}] if system else []
    for index, text in enumerate(turns):
        messages.append({"role": ("user", "assistant")[index % 2], "content": text})
    return {"messages": messages}


def echo_chats(count, start=0):
    """Rows of varied length whose replies share a pattern that a tiny model can learn."""
    numbers = range(start, start + count)
    return [chat(f"say {n}" + "!" * (n % 5), f"it is {n % 3}" + "." * (n % 2)) for n in numbers]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def make_tokenizer(folder, template=tiny.CHAT_TEMPLATE, **settings):
    """The tiny tokenizer, with another chat template or other special tokens."""
    from pymlxc.packs.tokenizer import load_tokenizer

    tiny.write_tokenizer(folder)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template, **settings)
    return load_tokenizer(folder)
