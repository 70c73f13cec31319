"""The file of an evaluation's answers: one JSON object for each row of the data, in its order."""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pymlxc.common.atomic import atomic_file
from pymlxc.common.writable import check_replaceable
from pymlxc.train.data.reading import Reading
from pymlxc.train.data.sources import place_files

PREDICTIONS_VERSION = 1
_LINE = re.compile(r", line (\d+)(?: \(row .*\))?$")
_OWN_KEYS = frozenset({"version", "origin", "prediction", "scores", "finish_reason"})
_LONGEST_LINE = 1 << 26


@dataclass
class EvalPrediction:
    """One row's answer, or why the row was `skipped`.

    `prompt` is all that the model was sent, and `question` is its last message. `reference` and
    `prediction` are the row's reply and the model's, without any thought. `finish_reason` is
    "stop", or "length" if the token limit cut the answer.
    """

    origin: str = ""
    question: str = ""
    prompt: str = ""
    reference: str = ""
    prediction: str = ""
    thought: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    finish_reason: str = ""
    skipped: str = ""


def check_output(path: Path, data: Reading) -> None:
    """Raise unless the predictions could be written, and would replace none but earlier ones."""
    check_replaceable("--predictions", path, "an earlier file of predictions", _is_predictions)
    read = (file for place in data.places for file in place_files(place, data.split))
    if path.exists() and any(map(path.samefile, read)):
        raise FileExistsError(f"--predictions would overwrite {path}, which is the data")


@contextmanager
def saved(
    path: Path, own: Sequence[EvalPrediction], base: Sequence[EvalPrediction]
) -> Iterator[None]:
    """Write the predictions that the block fills in, even if an error or Ctrl-C ends it."""
    try:
        yield
    except BaseException:
        if count := sum(bool(each.finish_reason) for each in (*own, *base)):
            _write(path, own, base)
            kept = f"the evaluation did not finish; its answers so far ({count:,}) are in {path}"
            warnings.warn(kept, stacklevel=1)
        raise
    _write(path, own, base)


def _write(path: Path, own: Sequence[EvalPrediction], base: Sequence[EvalPrediction]) -> None:
    """Write the model's answers, each with the base's if there are any."""
    with atomic_file(path) as stream:
        for at, each in enumerate(own):
            line = _LINE.search(each.origin)
            place = {"row": at + 1, "line": line and int(line[1]), "origin": each.origin}
            row = {"version": PREDICTIONS_VERSION, **place, **_asked(each), **_answered(each)}
            if base:
                differing = {k: v for k, v in _asked(base[at]).items() if v != row[k]}
                row |= {f"base_{k}": v for k, v in (differing | _answered(base[at])).items()}
            text = json.dumps(row, ensure_ascii=False) + "\n"
            stream.write(text.encode("utf-8", "backslashreplace"))


def _is_predictions(path: Path) -> bool:
    """Whether every line is one that `_write` wrote."""
    with path.open("rb") as stream:
        lines = iter(lambda: stream.readline(_LONGEST_LINE), b"")
        try:
            return all(json.loads(line).keys() >= _OWN_KEYS for line in lines)
        except (ValueError, AttributeError, RecursionError):
            return False


def _asked(each: EvalPrediction) -> dict[str, Any]:
    return {"prompt": each.prompt, "reference": each.reference}


def _answered(each: EvalPrediction) -> dict[str, Any]:
    rare = {"thought": each.thought, "skipped": each.skipped}
    return {
        "prediction": None if each.skipped else each.prediction,
        "scores": each.scores,
        "finish_reason": each.finish_reason or None,
        **{key: value for key, value in rare.items() if value},
    }
