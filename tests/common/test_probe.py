from pymlxc.common.probe import (
    ProbeEvent,
    ProbeSinkFunc,
    ProbeTraining,
    emit_training,
    new_probe_recorder,
)
from pymlxc.common.records import to_json


def test_a_function_receives_an_event_with_go_mlx_keys():
    events = []
    emit_training(ProbeSinkFunc(events.append), ProbeTraining(step=3, loss=0.5))
    assert [to_json(event) for event in events] == [
        {"kind": "training", "phase": "training", "step": 3, "training": {"step": 3, "loss": 0.5}}
    ]


def test_a_recorder_is_not_changed_through_its_events():
    recorder, event = new_probe_recorder(), ProbeEvent(meta={"run": "a"})
    recorder.emit_probe(event)
    event.meta["run"] = "b"
    recorder.events()[0].meta["run"] = "c"
    assert recorder.events() == [ProbeEvent(meta={"run": "a"})]
