"""`pymlxc check`: whether this machine trains correctly, as a report to send with a bug."""

import argparse
import os
from dataclasses import asdict
from typing import TYPE_CHECKING

from pymlxc.cli import flags, info
from pymlxc.cli.command import Report, note

if TYPE_CHECKING:
    from pymlxc.api.check.compare import Comparison

SUMMARY = "Train tiny built-in models here, and compare each fast path with plain ops on the CPU"
EXAMPLE = "pymlxc check"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_device(parser)


def run(args: argparse.Namespace) -> Report:
    os.environ["MLX_ENABLE_TF32"] = "0"  # Its rounding of float32 products would hide small errors.
    from pymlxc import core as mx
    from pymlxc.api.check.compare import compare_all
    from pymlxc.core.kernels.table import TABLE

    def on_model(name: str) -> None:
        if args.progress:
            note(f"Checking the {name} model")

    with mx.using_device(args.device or mx.default_device()):
        machine = info.run(args).values
        comparisons, losses = compare_all(on_model)
    learns = bool(losses) and losses[-1] < losses[0] / 2
    passed = learns and all(each.passed for each in comparisons)
    summary = {
        "first_and_last_loss": losses[:1] + losses[-1:],
        "ops_without_kernel": sorted(TABLE.keys() - {each.path for each in comparisons}),
        "passed": passed,
    }
    rows = [asdict(each) | {"passed": each.passed} for each in comparisons]
    parts = [Report(machine).render(False), _table(comparisons), Report(summary).render(False)]
    return Report(
        {**machine, "comparisons": rows, **summary}, "\n\n".join(parts), failed=not passed
    )


def _table(comparisons: "list[Comparison]") -> str:
    """A line for each failure, and for each other path its result that is nearest the limit."""
    lines = [f"{'':<8}{'path':<18}{'model':<11}{'difference':<12}limit"]
    for path in dict.fromkeys(each.path for each in comparisons):
        own = [each for each in comparisons if each.path == path]
        failures = [each for each in own if not each.passed]
        for each in failures or [max(own, key=lambda each: each.difference / each.limit)]:
            status, where = ("FAILED", each.where) if failures else ("ok", "")
            line = f"{status:<8}{path:<18}{each.model:<11}{each.difference:<12.1e}{each.limit:<7g}"
            lines.append(f"{line}{where}".rstrip())
    return "\n".join(lines)
