"""Chats of every kind, and a tokenizer made to fit any real chat template."""

import json
import re

_MARKER = re.compile(
    r"<\|[\w.]+\|>|<｜[^<>]+｜>|<\|\w+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?INST\]"
)
# The tokens that these families' generation configs name, beside EOS.
_STOPS = ("<|call|>", "<|eom_id|>", "<|tool_response>", "<|observation|>", "<|END_OF_TURN_TOKEN|>")
_TIDE = {
    "name": "tide_at",
    "description": "PURPOSE of the tool",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string", "description": "where"}},
        "required": ["port"],
    },
}
TOOLS = [{"type": "function", "function": _TIDE}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def _call(number, content="", **more):
    function = {"name": "tide_at", "arguments": {"port": f"ARGUMENT{number}"}}
    call = {"id": f"call0000{number}", "type": "function", "function": function}
    return say("assistant", content, tool_calls=[call], **more)


def _result(number):
    return say("tool", f"RESULT{number} m", name="tide_at", tool_call_id=f"call0000{number}")


_SYSTEM = say("system", "SYSTEM1 rules.")
_ASK = [say("user", f'USER{n} asks "why"?\nIs it <so>?') for n in range(3)]
_SAY = [say("assistant", f"ANSWER{n} it is.\n\nYes.") for n in range(3)]
_THINK = [{**_SAY[n], "reasoning_content": f"THOUGHT{n} first."} for n in range(3)]
_INLINE = [say("assistant", f"<think>\nTHOUGHT{n}\n</think>\n\nANSWER{n}") for n in range(3)]
_THINKING = {"enable_thinking": True}
_TWO_CALLS = say("assistant", "", tool_calls=_call(0)["tool_calls"] + _call(1)["tool_calls"])
#: Each text holds a word in capitals that occurs once.
CHATS = {
    "one turn": {"messages": [_ASK[0], _SAY[0]]},
    "system": {"messages": [_SYSTEM, _ASK[0], _SAY[0]]},
    "three turns": {"messages": [m for n in range(3) for m in (_ASK[n], _SAY[n])]},
    "system, two turns": {"messages": [_SYSTEM, _ASK[0], _SAY[0], _ASK[1], _SAY[1]]},
    "reasoning": {"messages": [_SYSTEM, _ASK[0], _THINK[0], _ASK[1], _THINK[1]]},
    "reasoning switched on": {
        "messages": [_ASK[0], _THINK[0], _ASK[1], _THINK[1]],
        "chat_template_kwargs": _THINKING,
    },
    "think blocks": {"messages": [_ASK[0], _INLINE[0], _ASK[1], _INLINE[1]]},
    "unused tools": {"messages": [_SYSTEM, _ASK[0], _SAY[0]], "tools": TOOLS},
    "a call": {"messages": [_ASK[0], _call(0), _result(0), _SAY[0]], "tools": TOOLS},
    "a call with text": {
        "messages": [
            _SYSTEM,
            _ASK[0],
            _call(0, "ANSWER2 soon."),
            _result(0),
            _SAY[0],
            _ASK[1],
            _SAY[1],
        ],
        "tools": TOOLS,
    },
    "calls with reasoning": {
        "messages": [
            *(_ASK[0], _call(0, reasoning_content="THOUGHT1 look."), _result(0)),
            *(_call(1), _result(1), _THINK[0]),
        ],
        "tools": TOOLS,
    },
    "two calls at once": {
        "messages": [_ASK[0], _TWO_CALLS, _result(0), _result(1), _SAY[0]],
        "tools": TOOLS,
    },
}


def write_tokenizer(folder, template):
    """One token a byte, and one for each of the template's markers."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    markers = sorted(set(_MARKER.findall(template)))
    backend.add_special_tokens(["<s>", "</s>", *markers])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    stops = [*_STOPS, "<|user|>"] if "<|observation|>" in markers else _STOPS
    ids = [backend.token_to_id(stop) for stop in stops if stop in markers]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return folder
