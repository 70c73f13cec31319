"""Small shared types and helpers that need no MLX."""

from pymlxc.common.cancel import Cancelled
from pymlxc.common.errors import MLXError
from pymlxc.common.probe import (
    PROBE_EVENT_TRAINING,
    PROBE_PHASE_TRAINING,
    ProbeEvent,
    ProbeEventKind,
    ProbePhase,
    ProbeRecorder,
    ProbeSink,
    ProbeSinkFunc,
    ProbeTraining,
    new_probe_recorder,
)

__all__ = [
    "PROBE_EVENT_TRAINING",
    "PROBE_PHASE_TRAINING",
    "Cancelled",
    "MLXError",
    "ProbeEvent",
    "ProbeEventKind",
    "ProbePhase",
    "ProbeRecorder",
    "ProbeSink",
    "ProbeSinkFunc",
    "ProbeTraining",
    "new_probe_recorder",
]
