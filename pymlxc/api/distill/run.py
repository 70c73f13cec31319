"""The entry points of distillation."""

import threading
import time
from typing import Any

from pymlxc.api.config import checked
from pymlxc.api.distill.config import DistillConfig
from pymlxc.api.distill.ported import CallbackRun
from pymlxc.api.distill.results import DistillMetrics, DistillResult
from pymlxc.api.distill.runner import DistillRunner
from pymlxc.api.distill.training import train_student
from pymlxc.api.models import training_model
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.api.run_record import recorder, teacher_inputs
from pymlxc.common.checks import check_type
from pymlxc.train.data.dataset import Data
from pymlxc.train.loop.events import Handlers
from pymlxc.train.loop.process import Hooks


def new_model_distill_runner(teacher: Any, student: Any) -> DistillRunner:
    """A runner that trains the student's LoRA adapter, or a new one, to imitate the teacher.

    The teacher is used as it is, with any adapter that it carries, and is never changed.
    """
    models = training_model(teacher), training_model(student)
    if models[0] is models[1]:
        raise ValueError("the teacher and the student are one object; load the model twice")
    if models[0].device != models[1].device:
        raise ValueError("the teacher and the student must be on the same device")
    return DistillRunner(
        teacher_info=models[0].info,
        student_info=models[1].info,
        tokenizer=models[1].tokenizer,
        models=models,
    )


def run_knowledge_distillation(
    runner: DistillRunner,
    dataset: Data,
    cfg: DistillConfig | None = None,
    *,
    valid: Data | float | None = None,
    events: Handlers | None = None,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **settings: Any,
) -> DistillResult:
    """Train a student to match a teacher's probabilities on a dataset's replies.

    Args:
        runner: From `new_model_distill_runner(teacher, student)`. A runner of your own callbacks
            gets each batch's loss through its `apply_loss`, and changes the weights itself.
        dataset: Anything that `load_dataset` reads.
        cfg: The settings, such as `temperature` and `hard_label_weight`.
        valid, events, cancel, progress: As for `train_sft`. `valid` needs the model runner.
        **settings: Fields of `DistillConfig`, which override those of `cfg`.

    Example:
        >>> teacher = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> student = mlx.load_model("HuggingFaceTB/SmolLM2-135M")
        >>> runner = mlx.new_model_distill_runner(teacher, student)
        >>> result = mlx.run_distillation(runner, "train.jsonl", max_steps=2, learning_rate=1e-3)
        >>> result.adapter.save("student")
    """
    began = time.perf_counter()
    check_type("runner", runner, DistillRunner, "new_model_distill_runner makes one from models")
    cfg = checked(DistillConfig, cfg, settings)
    teacher, student = (runner.teacher_info or ModelInfo)(), (runner.student_info or ModelInfo)()
    result = DistillResult(teacher, student, cfg, DistillMetrics(temperature=cfg.temperature))
    hooks = Hooks([events], cancel, progress)
    if runner.models is not None:
        record = recorder(runner.models[1], cfg, dataset, valid, **teacher_inputs(runner.models[0]))
        hooks = Hooks([record, events], cancel, progress)
        train_student(runner, dataset, valid, hooks, result)
    elif valid is not None:
        raise ValueError("valid needs new_model_distill_runner; other runners use evaluate")
    else:
        result.stopped = CallbackRun(runner, dataset, hooks, result).run().stopped
    result.duration = time.perf_counter() - began
    return result


run_distillation = run_knowledge_distillation
