"""Text from a terminal or a pipe, and text that is safe to show on a terminal."""

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event
from typing import Any

# What moves the cursor, begins an escape sequence or reverses the text. Tab and line feed stay.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_QUOTES = '"""'


def inert(text: str) -> str:
    """The text with control characters, and any that stdout lacks, spelled out as in `\\x1b`."""
    encoding = sys.stdout.encoding or "utf-8"
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def ctrl_c_sets(event: Event) -> Iterator[None]:
    """Within the block, Ctrl-C sets the event and raises nothing."""
    earlier = signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


class Entries:
    """What the user enters: a line, or the lines between two triple quotes."""

    def __init__(self, encoding: str | None) -> None:
        from pymlxc.train.data.decoding import text_chunks, text_lines

        if sys.stdin is None:
            raise ValueError("there is no stdin to read messages from")
        self.typed = sys.stdin.isatty()
        if self.typed:
            with suppress(ImportError):  # Some builds of Python lack it.
                import readline  # noqa: F401  It gives `input` line editing and a history.
        # Unbuffered, so that a program can wait for each answer before it writes more.
        raw: Any = getattr(getattr(sys.stdin, "buffer", None), "raw", sys.stdin)
        self._piped = text_lines(text_chunks(raw, "stdin", encoding), "stdin")

    def read(self, prompt: str) -> tuple[str, bool]:
        """The next entry, and whether it was quoted. Raises EOFError after the last."""
        line = self._line(prompt)
        if not line.startswith(_QUOTES):
            return line, False
        lines = [line.removeprefix(_QUOTES)]
        while not lines[-1].rstrip().endswith(_QUOTES):
            try:
                lines.append(self._line("... "))
            except EOFError:
                raise ValueError(f"the input ended before the closing {_QUOTES}") from None
        return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n"), True

    def _line(self, prompt: str) -> str:
        if self.typed:
            return input(prompt)
        if (line := next(self._piped, None)) is None:
            raise EOFError
        return line.removesuffix("\n")
