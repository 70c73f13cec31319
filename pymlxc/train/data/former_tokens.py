"""Whether a sample still has the tokens that release 0.1.0 made of it, for a resume's note."""

from pymlxc.generation.text import with_bos
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.messages import is_reply
from pymlxc.train.data.sample import SFTSample


def has_former_tokens(sample: SFTSample, tokenizer: Tokenizer, encoder: SampleEncoder) -> bool:
    """Whether each of its rows begins a former one. `encoder` must add no EOS."""
    if len(sample.ids):
        return True
    try:
        before = _former_rows(sample, tokenizer)
    except ValueError:
        return False
    now = [row.ids.tolist() for row in encoder.encode(sample)]
    return len(now) == len(before) and all(
        old[: len(new)] == new for old, new in zip(before, now, strict=True)
    )


def _former_rows(sample: SFTSample, tokenizer: Tokenizer) -> list[list[int]]:
    """A pair's sides were tokenised as two texts, and a chat as it is written once finished."""
    if not sample.messages:
        sides = [sample.text] if sample.text else [sample.prompt, sample.response]
        ids = [token for side in sides for token in tokenizer.encode(side, False)]
        return [with_bos(tokenizer, ids)] if sides[-1] else []
    template, chat = tokenizer.template_named(sample.template), sample.messages
    texts: list[str] = []
    so_far = ""
    for at, turn in enumerate(chat):
        if is_reply(turn):
            text = template.render(chat[: at + 1], False, sample.tools, **tokenizer.special_tokens)
            if text.startswith(so_far):  # earlier turns were not rewritten, so they share a row
                del texts[-1:]
            texts.append(text)
            so_far = text[: text.rfind(turn["content"]) + len(turn["content"])].rstrip()
    return [tokenizer.encode(text, False) for text in texts]
