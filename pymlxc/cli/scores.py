"""An evaluation for people: its figures beside the base's, and a few wrong answers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from pymlxc.cli.command import Report, eventful

if TYPE_CHECKING:
    from pymlxc.api.eval import EvalAnswers, EvalReport

_SHOWN = 3
_WIDTH = 88
_LEAD = 40  # characters that are shown before the first difference in a long text


def describe(values: Mapping[str, Any], report: EvalReport) -> str:
    """One line for each of the command's `values`, and then the answers that scored lowest."""
    own = {name: value for name, value in eventful(values).items() if not name.startswith("base_")}
    lines = Report(own).render(as_json=False).splitlines()
    width = max(map(len, lines))
    for at, name in enumerate(own):
        if (base := values.get(f"base_{name}")) is not None:
            lines[at] = f"{lines[at]:<{width}}  {Report({'base': base}).render(as_json=False)}"
    if report.answers:
        lines += _wrong_answers(report.answers, report.base.answers if report.base else None)
    return "\n".join(lines)


def _wrong_answers(answers: EvalAnswers, base: EvalAnswers | None) -> Iterator[str]:
    metric, rows = next(iter(answers.scores)), answers.predictions
    wrong = [at for at, row in enumerate(rows) if row.scores.get(metric, 1) < 1]
    if not wrong:
        return
    yield f"\n{len(wrong):,} of {answers.scored:,} answers scored below 1 on {metric}, such as:"
    for at in sorted(wrong, key=lambda at: rows[at].scores[metric])[:_SHOWN]:
        row = rows[at]
        agreed = len(commonprefix([row.reference, row.prediction]))  # noqa: RUF071
        start = agreed - _LEAD if agreed > _WIDTH - _LEAD // 2 else 0
        cut = ", cut by --max-tokens" if row.finish_reason == "length" else ""
        yield f"\n{row.origin} (score {row.scores[metric]:.3g}{cut})"
        yield f"  prompt     {_excerpt(row.question, max(len(row.question) - _WIDTH, 0))}"
        yield f"  reference  {_excerpt(row.reference, start)}"
        yield f"  answer     {_excerpt(row.prediction, start)}"
        if base:
            yield f"  base       {_excerpt(base.predictions[at].prediction, 0)}"


def _excerpt(text: str, start: int) -> str:
    """One line, in which control characters and odd spaces are spelled out."""
    part = text[start : start + _WIDTH]
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in part)
    return "..." * (start > 0) + shown + "..." * (start + _WIDTH < len(text)) or "(nothing)"
