"""Probe events: one record for each training step, sent to a sink of the caller's choice."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol, runtime_checkable

from pymlxc.common.records import OMITEMPTY


class ProbeEventKind(str, Enum):
    """What an event describes."""

    TRAINING = "training"


class ProbePhase(str, Enum):
    """The stage of work that an event comes from."""

    TRAINING = "training"


PROBE_EVENT_TRAINING = ProbeEventKind.TRAINING
PROBE_PHASE_TRAINING = ProbePhase.TRAINING


@dataclass
class ProbeTraining:
    """The numbers of one training step. Steps and epochs count from 1."""

    step: int = field(default=0, metadata=OMITEMPTY)
    epoch: int = field(default=0, metadata=OMITEMPTY)
    loss: float = field(default=0.0, metadata=OMITEMPTY)
    learning_rate: float = field(default=0.0, metadata=OMITEMPTY)
    grad_norm: float = field(default=0.0, metadata=OMITEMPTY)


@dataclass
class ProbeEvent:
    """One observation, with free-form labels in `meta`."""

    kind: ProbeEventKind = PROBE_EVENT_TRAINING
    phase: ProbePhase = PROBE_PHASE_TRAINING
    step: int = 0
    training: ProbeTraining | None = field(default=None, metadata=OMITEMPTY)
    meta: dict[str, str] = field(default_factory=dict, metadata=OMITEMPTY)


@runtime_checkable
class ProbeSink(Protocol):
    """Anything that receives probe events."""

    def emit_probe(self, event: ProbeEvent) -> None:
        """Receive one event, on the training thread."""


class ProbeSinkFunc:
    """Makes a sink of a function that takes an event."""

    def __init__(self, function: Callable[[ProbeEvent], object]) -> None:
        self._function = function

    def emit_probe(self, event: ProbeEvent) -> None:
        """Call the function with `event`."""
        self._function(event)


class ProbeRecorder:
    """A sink that keeps every event. Other threads may read it during a run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._events: list[ProbeEvent] = []

    def emit_probe(self, event: ProbeEvent) -> None:
        """Keep a copy of `event`."""
        with self._lock:
            self._events.append(copy.deepcopy(event))

    def events(self) -> list[ProbeEvent]:
        """Copies of the events so far, oldest first."""
        with self._lock:
            return copy.deepcopy(self._events)


def new_probe_recorder() -> ProbeRecorder:
    """An empty recorder."""
    return ProbeRecorder()


def emit_training(
    sink: ProbeSink | None, training: ProbeTraining, meta: dict[str, str] | None = None
) -> None:
    """Send the event for one training step to `sink`, if there is one."""
    if sink is not None:
        sink.emit_probe(ProbeEvent(step=training.step, training=training, meta=dict(meta or {})))
