"""The entry point: parse, run one command, and turn its outcome into output and an exit code."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from pymlxc import __version__
from pymlxc.cli import recipe
from pymlxc.cli.command import (
    EXIT_BAD_INPUT,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    HelpPage,
    Parser,
    Report,
    note,
)
from pymlxc.common.cancel import Cancelled

# Each names a module of this package that has SUMMARY, EXAMPLE, `add_flags` and `run`.
COMMANDS = (
    "generate",
    "chat",
    "data",
    "train",
    "eval",
    "distill",
    "grpo",
    "dpo",
    "kto",
    "fuse",
    "convert",
    "quantize",
    "merge",
    "gguf",
    "info",
    "check",
)

_BAD_INPUT = (ValueError, TypeError, IndexError, OSError, ImportError)
_FAILURES = (RuntimeError, ArithmeticError, MemoryError)


def build_parser() -> Parser:
    """The parser of every command."""
    parser = Parser(
        prog="pymlxc",
        description="Fine-tune, evaluate and package language models on MLX.",
        epilog="example: pymlxc train --model M --data chats.jsonl --out adapter",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pymlxc {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        command = importlib.import_module(f"pymlxc.cli.{name}")
        own = subparsers.add_parser(
            name,
            help=command.SUMMARY,
            description=command.SUMMARY,
            epilog=f"example:\n  {command.EXAMPLE}",
            formatter_class=HelpPage,
            allow_abbrev=False,
        )
        own.set_defaults(run=command.run, command=name, default_of=own.get_default)
        output = own.add_argument_group("output")
        output.add_argument("--json", action="store_true", help="print one JSON object on stdout")
        output.add_argument(
            "--quiet", dest="progress", action="store_false", help="show no progress on stderr"
        )
        command.add_flags(own)
        if own.get_default("resume") is not None:
            recipe.add_flags(own, name)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit code. `PYMLXC_DEBUG=1` keeps tracebacks."""
    try:
        return _run(argv)
    except (KeyboardInterrupt, Cancelled):
        note("pymlxc: interrupted")
        return EXIT_INTERRUPTED
    except (*_BAD_INPUT, *_FAILURES) as error:
        if os.environ.get("PYMLXC_DEBUG", "0") not in ("", "0"):
            raise
        note(f"pymlxc: error: {_one_line(error)}")
        return EXIT_BAD_INPUT if isinstance(error, _BAD_INPUT) else EXIT_FAILED


def _run(argv: Sequence[str] | None) -> int:
    try:
        args = build_parser().parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help page or the usage error
        return int(stop.code or 0)
    # Whatever a reward function or a library prints must not end up in the JSON.
    keep_stdout_clean = contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout)
    with warnings.catch_warnings(), keep_stdout_clean:
        warnings.showwarning = lambda message, *_, **__: note(f"pymlxc: warning: {message}")
        recipe.complete(args)
        report: Report = args.run(args)
    if text := report.render(args.json):
        print(text)
    return EXIT_FAILED if report.failed else 0


def _one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename is not None and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(line.strip() for line in str(error).splitlines()) or type(error).__name__
