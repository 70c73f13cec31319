"""Over the makers' own templates: no text is lost unreported, and only replies are in the loss."""

import re
from collections import Counter
from itertools import groupby

from pymlxc.packs.tokenizer import load_tokenizer
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.sample import SFTSample
from support.real_templates import CHATS, write_tokenizer

WORD = re.compile(r"(?:SYSTEM|USER|RESULT|ANSWER|THOUGHT|ARGUMENT)\d|PURPOSE")
#: The notice that excuses the loss of each kind of word.
EXCUSES = {
    "SYSTEM": "system prompt",
    "USER": "user's turn",
    "RESULT": "tool's result",
    "PURPOSE": "their tools",
    "ANSWER": "assistant's turn",
    "THOUGHT": "their reasoning",
    "ARGUMENT": "arguments",
}
TRAINED = ("ANSWER", "THOUGHT", "ARGUMENT")
REFUSALS = r"does not write (tool calls|several tool|the assistant)|chat template in .* failed"


def replies(tokenizer, rows):
    """Each run of targets, with the text before it."""
    for ids, weights in rows:
        before = ""
        for weight, run in groupby(zip(ids, weights, strict=True), key=lambda pair: pair[1]):
            tokens = [token for token, _ in run]
            text = tokenizer.decode(tokens, skip_special_tokens=False)
            if weight:
                assert tokens[-1] in tokenizer.stop_ids()
                yield before, text
            before += text


def check_prompts(tokenizer, chat, found):
    messages, variables = chat["messages"], chat.get("chat_template_kwargs", {})
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    for place, (before, _) in zip(places, found, strict=True):
        try:
            sent = tokenizer.render_chat(messages[:place], True, chat.get("tools"), **variables)
        except ValueError:  # it takes the arguments of a call only as text
            assert "tools" in chat
        else:
            assert before == sent


def outcome(tokenizer, encoder, chat):
    try:
        ((rows, notices),) = encoder.encode_many([SFTSample(**chat)])
    except ValueError as error:
        assert re.search(REFUSALS, str(error))
        return "refused"
    found, told = list(replies(tokenizer, rows)), " ".join(notices)
    trained = WORD.findall("".join(reply for _, reply in found))
    context = WORD.findall("".join(before for before, _ in found))
    assert all(word.startswith(TRAINED) for word in trained)
    assert len(set(trained)) == len(trained)
    kept = {*trained, *(word for word in context if not word.startswith(TRAINED))}
    lost = {EXCUSES[word.rstrip("012")] for word in set(WORD.findall(repr(chat))) - kept}
    assert lost == {excuse for excuse in EXCUSES.values() if excuse in told}
    if "another prompt" in told:
        return "another prompt reported"
    check_prompts(tokenizer, chat, found)
    return "loss reported" if lost else "whole"


def sweep(paths, folder):
    """Check every chat in each template, and count the outcomes."""
    counts = Counter()
    for path in paths:
        tokenizer = load_tokenizer(write_tokenizer(folder, path.read_text(encoding="utf-8")))
        encoder = SampleEncoder(tokenizer)
        for name, chat in CHATS.items():
            try:
                counts[outcome(tokenizer, encoder, chat)] += 1
            except AssertionError as error:
                raise AssertionError(f"{path.name}, {name}") from error
    return counts
