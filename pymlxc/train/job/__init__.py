"""The Job API: parameters and plans that train on your data without a hand-written loop."""

from pymlxc.train.job.job import Job, JobEvent, JobModel
from pymlxc.train.job.process import TrainingProcess
from pymlxc.train.job.specs import PlanInputSpec, PlanOutputSpec
from pymlxc.train.loop.events import TrainingEvent

__all__ = [
    "Job",
    "JobEvent",
    "JobModel",
    "PlanInputSpec",
    "PlanOutputSpec",
    "TrainingEvent",
    "TrainingProcess",
]
