"""Small shared types and helpers that need no MLX."""

from pymlxc.common.cancel import Cancelled as Cancelled
from pymlxc.common.errors import MLXError as MLXError
from pymlxc.common.exports import publish as _publish
from pymlxc.common.probe import (
    PROBE_EVENT_TRAINING as PROBE_EVENT_TRAINING,
    PROBE_PHASE_TRAINING as PROBE_PHASE_TRAINING,
    ProbeEvent as ProbeEvent,
    ProbeEventKind as ProbeEventKind,
    ProbePhase as ProbePhase,
    ProbeRecorder as ProbeRecorder,
    ProbeSink as ProbeSink,
    ProbeSinkFunc as ProbeSinkFunc,
    ProbeTraining as ProbeTraining,
    new_probe_recorder as new_probe_recorder,
)

_publish(globals())
