"""The flags and the summary that the training commands share."""

from __future__ import annotations

import argparse
import re
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any

from pymlxc.cli import flags, sizing
from pymlxc.cli.command import Report, eventful, note
from pymlxc.common.progress import Unfailing
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.signals import TERMINATING
from pymlxc.tuning.settings import LoRASettings

if TYPE_CHECKING:
    from pymlxc.train.loop.report import RunReport

# Figures that `--json` and `metrics.jsonl` have, and that would bury the rest in a summary.
_DETAIL = re.compile(
    "logps/|logits/|rewards/(chosen|rejected)|entropy|token_accuracy|num_tokens|cache"
)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of what is trained and of the run."""
    flags.add_settings(parser.add_argument_group("what is trained"), LoRASettings)
    flags.add_settings(parser.add_argument_group("the run"), RunSettings)


def run_recipe(args: argparse.Namespace) -> Any:
    """Carry out the run that `recipe.complete` gathered, and return its method's result."""
    train = args.recipe.prepared()
    with stop_message(args):
        return train(progress=args.progress)


@contextmanager
def stop_message(args: argparse.Namespace) -> Iterator[None]:
    """After a signal, which the trainer saves for, say how to go on. No print can end the run."""
    from pymlxc.train.loop.folder import list_checkpoints

    def terminate(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    try:
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(Unfailing(sys.stdout)))
            stack.enter_context(redirect_stderr(Unfailing(sys.stderr)))
            for number in TERMINATING if on_main_thread else ():
                if signal.getsignal(number) is signal.SIG_DFL:  # nohup's SIGHUP stays ignored
                    stack.callback(signal.signal, number, signal.signal(number, terminate))
            yield
    except (KeyboardInterrupt, SystemExit):
        if not args.dry_run and (saved := list_checkpoints(args.checkpoint_dir)):
            note(f"pymlxc: the last checkpoint is {saved[-1]}; add --resume to go on from it")
        raise


def run_report(report: RunReport, args: argparse.Namespace, own: Mapping[str, Any]) -> Report:
    """What every training command reports, then its `own` values. Only rank 0 prints it.

    Validation figures are those of the kept adapter, and with `_before` those of step 0.
    """
    values: dict[str, Any] = {
        "steps": report.steps,
        "loss": report.last_loss,
        "tokens_per_second": report.tokens_per_second,
        "epochs": report.epochs_trained,
        "samples": report.samples,
        "tokens": report.tokens,
        "seconds": report.seconds,
        "skipped_steps": report.skipped,
        "stopped_early": report.stopped_early,
        "peak_memory": report.peak_memory,
        **sizing.choice_values(report),
    }
    if kept := report.kept_validation(args.keep_best):
        values["valid_step"] = kept.step
        values.update({f"valid_{name}": value for name, value in kept.metrics.items()})
    if report.baseline is not None:
        before = report.baseline.metrics
        values.update({f"valid_{name}_before": value for name, value in before.items()})
    saved = "model" if args.method == "full" else "adapter"
    values |= {saved: args.checkpoint_dir, **own}
    shown = {name: value for name, value in eventful(values).items() if not _DETAIL.search(name)}
    shown[saved] = shown.pop(saved)  # The last line says where the result is.
    return Report(values, Report(shown).render(False), silent=report.rank > 0)
