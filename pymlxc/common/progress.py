"""Progress bars on stderr, drawn by tqdm when it is installed."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# A log file keeps every redraw, so it gets few of them.
_TERMINAL_INTERVAL = 0.1
_LOG_INTERVAL = 10.0


class Unfailing:
    """A text stream that drops what it cannot write, as when a pipe or a terminal has closed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._try("write", text)
        return len(text)

    def flush(self) -> None:
        self._try("flush")

    def isatty(self) -> bool:
        return bool(self._try("isatty"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, method: str, *arguments: str) -> object:
        with suppress(OSError, ValueError):  # A closed file raises ValueError.
            return self._stream and getattr(self._stream, method)(*arguments)
        return None


class ProgressBar:
    """What `progress_bar` yields. It does nothing when the bar is off."""

    def __init__(self, bar: Any = None) -> None:
        self._bar = bar

    def update(self, n: int = 1, **postfix: object) -> None:
        """Advance by `n` units and show `postfix` as `name=value` pairs after the bar."""
        if self._bar is None:
            return
        if postfix:
            self._bar.set_postfix(list(postfix.items()), refresh=False)
        self._bar.update(n)


@contextmanager
def progress_bar(
    total: int | None,
    description: str,
    unit: str = "it",
    enabled: bool = True,
    initial: int = 0,
) -> Iterator[ProgressBar]:
    """Show progress towards `total` units (None if unknown), `initial` of them already done."""
    tqdm = _find_tqdm() if enabled else None
    if tqdm is None:
        yield ProgressBar()
        return
    stream = Unfailing(sys.stderr)
    with tqdm(
        total=total,
        initial=initial,
        desc=description,
        unit=unit,
        unit_scale=unit == "B",
        file=stream,
        dynamic_ncols=True,
        mininterval=_TERMINAL_INTERVAL if stream.isatty() else _LOG_INTERVAL,
    ) as bar:
        yield ProgressBar(bar)


def _find_tqdm() -> Any:
    try:
        return importlib.import_module("tqdm").tqdm
    except ImportError:
        return None
