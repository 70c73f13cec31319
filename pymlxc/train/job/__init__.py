"""The Job API: parameters and plans that train on your data without a hand-written loop."""

from pymlxc.common.exports import publish as _publish
from pymlxc.train.job.job import Job as Job, JobEvent as JobEvent, JobModel as JobModel
from pymlxc.train.job.process import TrainingProcess as TrainingProcess
from pymlxc.train.job.specs import PlanInputSpec as PlanInputSpec, PlanOutputSpec as PlanOutputSpec
from pymlxc.train.loop.events import TrainingEvent as TrainingEvent

_publish(globals())
