"""The forms in which handlers are given and called: ours, and the Training API proposal's."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

Handler = Callable[..., object]
Handlers = Mapping[str, Handler | Iterable[Handler]] | Iterable[Any]

PROCESS_EVENTS = (
    "start",
    "epochStart",
    "batchStart",
    "batchEnd",
    "epochEnd",
    "end",
    "stop",
    "error",
)
RUN_EVENTS = (*PROCESS_EVENTS, "validation")
# In the proposal's order, with what it passes to each.
_PROPOSED: dict[str, tuple[str, ...]] = {
    "start": (),
    "end": (),
    "epochStart": ("i",),
    "epochEnd": ("i",),
    "batchStart": ("i", "j"),
    "batchEnd": ("i", "j", "status"),
    "error": (),
}
_EPOCH_NAMES = ("i", "epoch")


class _Epoch(int):
    """An epoch's number with its event's fields, for a handler that calls the event `epoch`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("event"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class _Status(dict[str, Any]):
    """A batch's figures, by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the status has no {name!r}; choose from {', '.join(self)}")
        return self[name]


def _epoch(event: Any) -> int:
    number = _Epoch(event.epoch)
    vars(number)["event"] = event
    return number


def _status(event: Any) -> _Status:
    values = list(event.metrics.values())
    metric = values[0] if len(values) == 1 else values or None
    return _Status({"loss": event.loss, "metric": metric} | event.metrics)


_ARGUMENTS: dict[str, Callable[[Any], object]] = {
    "event": lambda event: event,
    "i": _epoch,
    "j": lambda event: event.batch,
    "status": _status,
}


def taking_event(name: str, handler: Handler) -> Handler:
    """`handler` as a function of one event. Raises if it fits no form of the event `name`."""
    if not callable(handler):
        raise TypeError(f"the handler for {name} must be callable, got {handler!r}")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(handler) for is_kind in lazy):
        raise TypeError(f"the handler for {name} is async or a generator, so it would never run")
    try:
        signature = inspect.signature(handler, follow_wrapped=_passes_all_on(handler))
    except ValueError:  # some built-ins have none
        return handler
    proposed = _PROPOSED.get(name, ())
    forms = [proposed[:count] for count in range(len(proposed), 0, -1)]
    asks_for_epoch = next(iter(signature.parameters), "") in _EPOCH_NAMES
    forms.insert(len(forms) if asks_for_epoch else 0, ("event",))
    for form in [*forms, ()]:
        with suppress(TypeError):
            signature.bind(*form)
            break
    else:
        raise TypeError(
            f"the handler for {name} takes {signature}, but must take (event) or "
            f"({', '.join(proposed)})"
        )
    return partial(_call, handler, form)  # unlike a closure, this can be pickled with its job


def _call(handler: Handler, form: tuple[str, ...], event: object) -> object:
    return handler(*(_ARGUMENTS[argument](event) for argument in form))


def _passes_all_on(handler: Handler) -> bool:
    """Whether it takes `*args`, as a decorator does that leaves the signature as it is."""
    parameters = inspect.signature(handler, follow_wrapped=False).parameters.values()
    return any(each.kind is each.VAR_POSITIONAL for each in parameters)


def by_event(handlers: Handlers) -> Iterator[tuple[Any, Any]]:
    """Each event's name as it was written, with one handler."""
    if isinstance(handlers, str) or not isinstance(handlers, Iterable):
        raise TypeError(f"events must map event names to handlers, or list them, got {handlers!r}")
    items = list(handlers.items() if isinstance(handlers, Mapping) else handlers)
    is_placed = len(items) == len(_PROPOSED) and all(i is None or callable(i) for i in items)
    if is_placed and not all(_own_name(item) for item in items if item is not None):
        items = [pair for pair in zip(_PROPOSED, items, strict=True) if pair[1] is not None]
    for item in items:
        if isinstance(item, Mapping):
            yield from by_event(item)
        elif isinstance(item, tuple | list) and len(item) == 2:
            name, given = item
            several = isinstance(given, Iterable) and not callable(given)
            yield from ((name, handler) for handler in (given if several else [given]))
        elif name := _own_name(item):
            yield name, item
        elif item is not None:
            raise TypeError(
                f"cannot tell which event {item!r:.60} handles; give (name, handler), or name the "
                "function after its event, such as on_batch_end"
            )


def _own_name(handler: object) -> str | None:
    """The event that a function such as `batchEnd` or `on_batch_end` is named after."""
    own = getattr(handler, "__name__", "").replace("_", "").lower().removeprefix("on")
    return next((name for name in RUN_EVENTS if name.lower() == own), None)
