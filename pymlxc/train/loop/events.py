"""The events of a training process and the handlers that receive them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pymlxc.train.loop.handlers import (
    PROCESS_EVENTS as PROCESS_EVENTS,
    RUN_EVENTS as RUN_EVENTS,
    Handler as Handler,
    Handlers as Handlers,
    by_event,
    taking_event,
)


@dataclass(frozen=True)
class TrainingEvent:
    """What a handler receives. Fields that do not apply to the event are None.

    `epoch` and `batch` count from 0, and `step` counts batches from 0 across epochs.
    At `stop` and `validation`, `step` is the number of steps that have been trained.
    """

    name: str
    process: Any
    epoch: int | None = None
    batch: int | None = None
    step: int | None = None
    loss: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None


def match_name(name: object, choices: Iterable[str], what: str) -> str:
    """The one of `choices` that `name` spells in camelCase or snake_case."""
    choices = list(choices)
    for choice in choices:
        if isinstance(name, str) and _fold(name) == _fold(choice):
            return choice
    raise ValueError(f"unknown {what} {name!r}; choose from {', '.join(choices)}")


def _fold(name: str) -> str:
    return name.replace("_", "").lower()


class Emitter:
    """Handlers for a fixed set of event names, called in the order they were added."""

    def __init__(self, names: Iterable[str]) -> None:
        self._handlers: dict[str, list[Handler]] = {name: [] for name in names}

    def add(self, name: str, handler: Handler) -> None:
        """Call `handler` at each event called `name`."""
        name = match_name(name, self._handlers, "event")
        self._handlers[name].append(taking_event(name, handler))

    def add_all(self, handlers: Handlers | None) -> None:
        """Add the handlers of a dict by event name, or of a list."""
        for name, handler in by_event(() if handlers is None else handlers):
            self.add(name, handler)

    def emit(self, name: str, event: object) -> None:
        """Call the handlers of `name`. An exception from one skips the rest."""
        for handler in list(self._handlers[name]):
            handler(event)

    def emit_error(self, error: Exception, event: object) -> None:
        """Call the `error` handlers. If one fails too, `error` is still the one raised."""
        try:
            self.emit("error", event)
        except Exception as handler_error:
            if handler_error is not error:
                raise error from handler_error
