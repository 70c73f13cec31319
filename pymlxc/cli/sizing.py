"""What the training commands do about memory: what a limit chose, and a dry run's report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pymlxc.cli.command import Report
from pymlxc.common.progress import clock_time
from pymlxc.common.sizes import size_text

if TYPE_CHECKING:
    from pymlxc.train.loop.report import RunReport

_CHOSEN = ("micro_batch_tokens", "gradient_checkpointing")


def choice_values(report: RunReport) -> dict[str, Any]:
    """What a memory limit chose. No tokens are named if no batch is split."""
    if (choice := report.memory_choice) is None:
        return {}
    values = {name: getattr(choice, name) for name in _CHOSEN}
    return values if choice.splits else values | {"micro_batch_tokens": None}


def estimate_report(report: RunReport, counts: Mapping[str, Any]) -> Report:
    """A dry run's figures, then the `counts` of its data. It fails if the run would not fit."""
    assert report.estimate is not None
    values = asdict(report.estimate)
    advice = values.pop("advice")
    values |= {**choice_values(report), **counts}
    shown = {name.replace("_seconds", "_time"): _shown(name, v) for name, v in values.items()}
    text = Report(shown).render(as_json=False) + (
        f"\n\n{advice[0].upper()}{advice[1:]}." if advice else ""
    )
    values["advice"] = advice or None
    return Report(values, text, silent=report.rank > 0, failed=not report.estimate.fits)


def _shown(name: str, value: Any) -> object:
    if name.endswith("_memory"):
        return size_text(value)
    if name.endswith("_seconds") and value is not None:
        return clock_time(value)
    return f"{value:,}" if type(value) is int else value
