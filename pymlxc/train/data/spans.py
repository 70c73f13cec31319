"""Axolotl's `train_detail`: the spans of a reply's characters that the loss covers."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.record import DataError, normal_fields
from pymlxc.train.data.values import as_list, as_switch

DETAIL = "train_detail"
_OFFSETS = ("begin_offset", "end_offset")
Span = dict[str, int]


def read_spans(value: Any, content: str) -> list[Span]:
    """The checked spans. As in Axolotl, `end_offset` is the span's last character."""
    spans = []
    for entry in as_list(value, DETAIL):
        fields = normal_fields(entry) if isinstance(entry, dict) else {}
        # pandas writes whole numbers with a point once their column has a gap.
        begin, end = (str(fields.get(key)).removesuffix(".0") for key in _OFFSETS)
        train = as_switch(fields.get("train"))
        if not (begin.isdecimal() and end.isdecimal()) or train is None:
            raise DataError(
                f"each of {DETAIL!r} needs 'begin_offset', 'end_offset' and 'train', "
                f"got {entry!r:.60}"
            )
        if int(begin) > min(int(end), len(content) - 1):
            raise DataError(
                f"{DETAIL!r} has a span from {begin} to {end}, which holds none of the "
                f"message's {len(content):,} characters"
            )
        spans.append({"begin_offset": int(begin), "end_offset": int(end), "train": train})
    return spans


def cut_reply(tokenizer: Tokenizer, reply: str, content: str, spans: Sequence[Span]) -> list[str]:
    """`reply`, which holds `content`, in pieces that are by turns in the loss and out of it.

    The first and the last are in it, and may be empty. Cuts fall between tokens, and a token is
    left out if any of its characters is, white space apart. What the template adds stays in.
    """
    kept = [False] * len(content)
    for span in sorted(spans, key=lambda span: not span["train"]):  # In an overlap, false wins.
        covered = range(len(content))[span["begin_offset"] : span["end_offset"] + 1]
        kept[covered.start : covered.stop] = [bool(span["train"])] * len(covered)
    _, offsets = tokenizer.encode_with_offsets(reply)
    shift = _place_of(content.strip(), reply) - (len(content) - len(content.lstrip()))

    def is_kept(token: tuple[int, int]) -> bool:
        own = range(max(token[0] - shift, 0), min(token[1] - shift, len(content)))
        return all(kept[at] for at in [at for at in own if not content[at].isspace()] or own)

    pieces, cut = [""], 0
    for is_in, tokens in groupby(offsets, is_kept):
        end = max(cut, *(end for _, end in tokens))
        if is_in:
            pieces[-1] += reply[cut:end]
        else:
            pieces += [reply[cut:end], ""]
        cut = end
    pieces[-1] += reply[cut:]
    return pieces


def _place_of(text: str, reply: str) -> int:
    if reply.count(text) != 1 and not reply.lstrip().startswith(text):
        raise DataError(
            f"cannot apply {DETAIL!r}: the chat template rewrites the reply's text, or writes "
            "the same text elsewhere in the turn"
        )
    return reply.index(text)
