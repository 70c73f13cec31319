"""Progress on stderr: tqdm's bars in a terminal, and plain lines anywhere else."""

import importlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

# A log keeps every line, so they thin out as the work goes on.
_LEAST_SECONDS, _MOST_SECONDS, _SHARE_OF_ELAPSED = 10.0, 60.0, 0.05
_BAR = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
_COUNTER = "{desc} {unit} {n_fmt}, {elapsed}{postfix}"
_MARGIN = 3  # for the ^C that a terminal echoes, which would otherwise wrap and strand the bar
_drawn: list[Any] = []  # the open bars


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


class _AboveBars:
    """A terminal's stream, on which the bars make way for each line."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._in_line = False

    def write(self, text: str) -> int:
        bars = list(_drawn)
        if not (bars and text):
            return int(self._stream.write(text))
        with bars[0].get_lock():
            for bar in () if self._in_line else bars:
                bar.clear(nolock=True)
            self._stream.write(text)
            self._stream.flush()
            self._in_line = not text.endswith("\n")
            for bar in () if self._in_line else bars:
                bar.refresh(nolock=True)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class ProgressBar:
    """What `progress_bar` yields. It does nothing when the bar is off."""

    was_shown = False  # the last update, as they may come too fast for each to be
    seconds_left: float | None = None  # from a caller who knows better than the pace so far

    def update(self, n: int = 1, **figures: object) -> None:
        """Advance by `n` units, and show `figures` as `name=value` pairs."""


class _Bar(ProgressBar):
    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def update(self, n: int = 1, **figures: object) -> None:
        if self.seconds_left is not None:
            self._bar.bar_format = _BAR.replace("{remaining}", clock_time(self.seconds_left))
        self._bar.ncols = _width(self._bar.fp)
        if figures:
            self._bar.set_postfix(list(figures.items()), refresh=False)
        self.was_shown = bool(self._bar.update(n))


class _Lines(ProgressBar):
    def __init__(
        self, total: int | None, description: str, unit: str, initial: int, transient: bool
    ) -> None:
        self._total, self._description, self._unit = total, description, unit
        self._done = self._initial = initial
        self._began = self._shown_at = time.monotonic()
        self._transient = transient
        self._unshown = ""

    def update(self, n: int = 1, **figures: object) -> None:
        is_first_news = bool(figures) and self._done == self._initial
        self._done += n
        now = time.monotonic()
        elapsed, left = now - self._began, self.seconds_left
        if left is None and self._total and self._done > self._initial:
            left = elapsed * (self._total - self._done) / (self._done - self._initial)
        times = {"elapsed": elapsed, "left": left}
        figures |= {name: clock_time(each) for name, each in times.items() if each is not None}
        self._unshown = f"{self._description}: {self._count()}  {pairs(figures)}"
        gap = min(max(_LEAST_SECONDS, _SHARE_OF_ELAPSED * elapsed), _MOST_SECONDS)
        is_last = self._done == self._total and not self._transient
        self.was_shown = is_first_news or is_last or now - self._shown_at >= gap
        if self.was_shown:
            self._shown_at = now
            self._show()

    def finish(self) -> None:
        if self._unshown and not self._transient:
            self._show()

    def _show(self) -> None:
        say(self._unshown)
        self._unshown = ""

    def _count(self) -> str:
        counts = [self._done, self._total] if self._total else [self._done]
        if self._unit == "B":
            return "/".join(f"{count / 1e6:.1f}" for count in counts) + " MB"
        return f"{self._unit} " + "/".join(map(str, counts))


@contextmanager
def progress_bar(
    total: int | None,
    description: str,
    unit: str = "it",
    enabled: bool = True,
    initial: int = 0,
    transient: bool = False,
) -> Iterator[ProgressBar]:
    """Show progress towards `total` units (None if unknown), `initial` of them already done.

    A `transient` bar leaves no last line, as its caller has a result to print.
    """
    stream = Unfailing(sys.stderr)
    if not enabled:
        yield ProgressBar()
    elif stream.isatty() and os.environ.get("TERM") != "dumb" and (tqdm := _find_tqdm()):
        stream = _drawn[0].fp if _drawn else stream
        bar = tqdm(
            total=total,
            initial=initial,
            desc=description,
            unit=unit,
            unit_scale=unit == "B",
            bar_format=_BAR if total else _COUNTER,
            leave=not transient,
            file=stream,
            ncols=_width(stream),
            miniters=1,
        )
        with bar, _text_above(bar):
            yield _Bar(bar)
    else:
        lines = _Lines(total, description, unit, initial, transient)
        try:
            yield lines
        finally:
            lines.finish()


@contextmanager
def _text_above(bar: Any) -> Iterator[None]:
    """Keep what anyone prints, such as a handler or a warning, from running into the bar."""
    with ExitStack() as stack:
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            if not _drawn and Unfailing(stream).isatty():
                stack.enter_context(redirect(_AboveBars(stream)))
        _drawn.append(bar)
        try:
            yield
        finally:
            _drawn[:] = [each for each in _drawn if each is not bar]  # Bars are equal by place.
            if bar.total:
                bar.bar_format = _BAR.replace("{remaining} left", "in {elapsed}")


def _width(stream: Any) -> int:
    columns = 0
    with suppress(OSError, ValueError):
        columns = os.get_terminal_size(stream.fileno()).columns
    return (columns or 80) - _MARGIN


def say(text: str) -> None:
    """Print a line on stderr, above any bars. If stderr is closed, the line is dropped."""
    stream = Unfailing(sys.stderr)
    stream.write(f"{text}\n")
    stream.flush()


def pairs(figures: dict[str, object]) -> str:
    """Figures as a plain line has them."""
    return "  ".join(f"{name}={value}" for name, value in figures.items())


def clock_time(seconds: float) -> str:
    """A duration as `03:20` or `1:03:20`."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes:02}:{rest:02}"


def _find_tqdm() -> Any:
    try:
        return importlib.import_module("tqdm").tqdm
    except ImportError:
        return None
