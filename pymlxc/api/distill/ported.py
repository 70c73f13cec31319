"""Distillation through a runner's own callbacks, as go-mlx does it."""

from dataclasses import replace
from pathlib import Path

from pymlxc.api.batches import SFTBatch, runner_batches
from pymlxc.api.callbacks import CallbackProcess
from pymlxc.api.distill.batch_loss import DistillLogits, distillation_batch_loss
from pymlxc.api.distill.cache import distill_batch_cache_key
from pymlxc.api.distill.results import (
    METADATA_FILE,
    DistillCheckpointMetadata,
    DistillMetrics,
    DistillResult,
)
from pymlxc.api.distill.runner import (
    DistillBatch,
    DistillRunner,
    describe_checkpoint,
    probe_labels,
    record_evaluation,
)
from pymlxc.common.records import StrPath
from pymlxc.train.data.dataset import Data, read_samples
from pymlxc.train.loop.process import Hooks, StepResult
from pymlxc.train.methods.distill.objective import DistillObjective


class CallbackRun(CallbackProcess[SFTBatch]):
    """For each batch: the teacher's logits, the student's, the loss, then `apply_loss`."""

    _result: DistillResult

    def __init__(
        self, runner: DistillRunner, dataset: Data, hooks: Hooks, result: DistillResult
    ) -> None:
        config = result.config
        if runner.student_logits is None:
            raise ValueError(
                "the runner needs student_logits; new_model_distill_runner(teacher, student) "
                "makes one that trains a model"
            )
        if runner.teacher_logits is None and runner.teacher_cache is None:
            raise ValueError("the runner needs teacher_logits")
        if config.hard_label_weight or config.teacher_top_k:
            raise ValueError("hard_label_weight and teacher_top_k need new_model_distill_runner")
        self._runner, self._config = runner, config
        self._student_logits = runner.student_logits
        self._last_batch = DistillBatch()
        self._was_cached = False
        samples = read_samples(dataset, limit=config.max_samples)
        batches = runner_batches(runner.build_batches, runner.tokenizer, samples, config.batch)
        super().__init__(batches, hooks, result, METADATA_FILE)

    def _restore(self, saved: DistillCheckpointMetadata, source: StrPath) -> None:
        config = self._config
        before = (saved.temperature, saved.loss_kind, saved.batch)
        if saved.metrics and before != (config.temperature, config.loss, config.batch):
            raise ValueError(
                f"cannot resume from {source}: it was run at temperature {saved.temperature} "
                f"with the loss {saved.loss_kind} and {saved.batch}"
            )
        # go-mlx's own checkpoints hold no means, so those then cover the new steps only.
        counts = DistillMetrics(saved.step, saved.epoch, saved.samples, saved.step)
        self._result.metrics = replace(saved.metrics or counts, temperature=config.temperature)

    def _train(self, sft: SFTBatch) -> StepResult:
        config, step, epoch = self._config, self.step + 1, self.epoch + 1
        batch = DistillBatch(step, epoch, sft, config.temperature, distill_batch_cache_key(sft))
        teacher = self._teacher_logits(batch)
        student = self._student_logits(batch, teacher)
        loss = distillation_batch_loss(teacher, student, sft.batch.loss_mask, config)
        if self._runner.apply_loss is not None:
            self._runner.apply_loss(batch, loss)

        self._last_batch = batch
        self._result.losses.append(loss)
        metrics = self._result.metrics
        metrics.steps, metrics.batches, metrics.epochs = step, step, epoch
        metrics.samples += len(sft.batch.tokens)
        metrics.tokens += loss.tokens
        metrics.last_loss = loss.value
        parts = {name: getattr(loss, name) for name in DistillObjective.metrics}
        for name, value in {"loss": loss.value, **parts}.items():
            mean = getattr(metrics, name)
            setattr(metrics, name, mean + (value - mean) * loss.tokens / metrics.tokens)
        return StepResult(loss.value, parts)

    def _teacher_logits(self, batch: DistillBatch) -> DistillLogits:
        cache, metrics = self._runner.teacher_cache, self._result.metrics
        if cache is not None:
            logits, found = cache.get_teacher_logits(batch.cache_key)
            self._was_cached = found
            if found:
                metrics.teacher_cache_hits += 1
                return logits
        if self._runner.teacher_logits is None:
            raise ValueError(
                f"step {batch.step} is not in the cache, and teacher_logits is not set"
            )
        logits = self._runner.teacher_logits(batch)
        metrics.teacher_cache_misses += 1
        if cache is not None:
            cache.put_teacher_logits(batch.cache_key, logits)
        return logits

    def _labels(self) -> dict[str, object]:
        return probe_labels(self._config, self._result.losses[-1].tokens, self._was_cached)

    def _describe(self, path: Path) -> DistillCheckpointMetadata:
        loss = self._result.losses[-1]
        return describe_checkpoint(self._runner, self._result, self._last_batch, loss, path, path)

    def _evaluate(self) -> None:
        record_evaluation(self._runner, self._result)
