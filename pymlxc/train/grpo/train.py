"""GRPO that trains a model's LoRA adapter on the shared trainer."""

import hashlib
import json
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pymlxc.api.models import training_model
from pymlxc.common.records import plain
from pymlxc.models.decoder import Decoder
from pymlxc.train.data.feed import tokenizer_identity
from pymlxc.train.data.order import Ordering, select
from pymlxc.train.grpo.callbacks import call_rollout
from pymlxc.train.grpo.objective import GRPOObjective
from pymlxc.train.grpo.results import (
    METADATA_FILE,
    GRPOCheckpointContext,
    GRPOCheckpointMetadata,
    GRPOEvalResult,
    GRPOResult,
    GRPORunner,
    new_grpo_checkpoint_metadata,
    record_evaluation,
    save_grpo_checkpoint_metadata,
)
from pymlxc.train.grpo.rewards import check_answers, reward_name, score_group, weighted_rewards
from pymlxc.train.grpo.sampler import Prompt, Sampler
from pymlxc.train.grpo.types import GRPOConfig, GRPORolloutRequest, GRPOSample, GRPOUpdate
from pymlxc.train.loop.events import Handlers, TrainingEvent
from pymlxc.train.loop.metadata import resumed_metadata
from pymlxc.train.loop.objective import TrainingData
from pymlxc.train.loop.trainer import LoRATrainer

_SHAPING_SETTINGS = (
    "batch_size",
    "group_size",
    "max_tokens",
    "temperature",
    "clip_epsilon",
    "kl_coefficient",
    "advantage_epsilon",
    "updates_per_step",
    "chat",
)


class PolicyRun:
    """One run of a runner that has a `policy`: the trainer, and the result that follows it."""

    def __init__(
        self,
        runner: GRPORunner,
        samples: Sequence[GRPOSample],
        valid: Sequence[GRPOSample],
        config: GRPOConfig,
        events: Handlers | None,
        cancel: threading.Event | None,
        progress: bool,
    ) -> None:
        if config.group_size < 2:
            raise ValueError(
                "group_size must be at least 2: advantages compare a group's completions"
            )
        check_answers(samples, config)
        check_answers(valid, config)
        decoder = training_model(runner.policy)
        self._runner, self._config = runner, config
        self._sampler = Sampler(decoder, config)
        self._step_groups: list[GRPOUpdate] = []
        self._saved: dict[Path, GRPOCheckpointMetadata] = {}
        self._trainer = trainer = LoRATrainer(
            decoder,
            GRPOObjective(decoder, config, self._groups),
            self._data(decoder, samples, valid),
            config,
            cancel=cancel,
            progress=progress,
            on_checkpoint=self._add_metadata,
        )
        # The result is brought up to date before the caller's handlers run.
        trainer.on("batchStart", lambda event: self._step_groups.clear())
        trainer.on("batchEnd", self._after_step).on_all(events)
        policy = runner.policy_info() if runner.policy_info else decoder.info()
        self._result = GRPOResult(policy=policy, config=config, adapter=trainer.adapter)
        self._validations_seen = len(trainer.report.validations)
        if trainer.resumed_from is not None:
            self._result.resume_path = os.fspath(trainer.resumed_from)
            self._result.resumed_from = resumed_metadata(
                trainer.resumed_from if trainer.is_leader else None,
                METADATA_FILE,
                GRPOCheckpointMetadata,
            )

    def finish(self) -> GRPOResult:
        """Train until the end or a stop."""
        self._trainer.run()
        self._catch_up()
        self._result.stopped = self._trainer.stopped
        if self._result.metrics.tied_share == 1:
            warnings.warn(
                "the rewards were equal within every group, so they taught nothing; try a larger "
                "group, easier prompts or a reward that gives partial credit",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._result

    def _data(
        self, decoder: Decoder, samples: Sequence[GRPOSample], valid: Sequence[GRPOSample]
    ) -> TrainingData[Prompt]:
        config = self._config
        prompts, held_out = ([self._sampler.encode(s) for s in part] for part in (samples, valid))
        ordering = Ordering(config.batch_size, shuffle=config.shuffle, seed=config.seed)
        lengths = [len(prompt.ids) for prompt in prompts]
        identity = {name: getattr(config, name) for name in _SHAPING_SETTINGS} | {
            "the training data": _fingerprint(samples),
            **tokenizer_identity(decoder.tokenizer() if decoder.has_tokenizer else None),
            "rewards": [[reward_name(f), factor] for f, factor in weighted_rewards(config)],
        }
        if config.keep_best or config.patience:  # only then does it shape the result
            identity["the validation data"] = _fingerprint(valid)
        # Validation decodes one completion for each prompt, so a batch has room for more.
        size = config.batch_size * config.group_size
        return TrainingData(
            lambda epoch: select(ordering.plan(lengths, epoch), prompts),
            identity,
            [held_out[start : start + size] for start in range(0, len(held_out), size)],
            epochs_alike=True,
        )

    def _groups(self, prompts: Sequence[Prompt], training: bool) -> list[GRPOUpdate]:
        config, trainer = self._config, self._trainer
        count, temperature = (config.group_size, config.temperature) if training else (1, 0.0)
        step = trainer.step + 1 if training else trainer.step
        requests = [
            GRPORolloutRequest(step, trainer.epoch + 1, count, prompt.sample, config)
            for prompt in prompts
        ]
        if training and self._runner.rollout is not None:
            rollouts = [call_rollout(self._runner, request) for request in requests]
        else:
            rollouts = self._sampler.sample(prompts, count, temperature)
        groups = [score_group(*pair) for pair in zip(requests, rollouts, strict=True)]
        if training:
            self._step_groups += groups
        return groups

    def _after_step(self, event: TrainingEvent) -> None:
        self._result.updates += self._step_groups
        self._catch_up()
        if self._runner.apply_update is not None:
            for group in self._step_groups:
                self._runner.apply_update(group)
        if self._config.eval_every and self._trainer.step % self._config.eval_every == 0:
            record_evaluation(self._runner, self._result)

    def _catch_up(self) -> None:
        result, report = self._result, self._trainer.report
        result.run = report
        result.checkpoints = [os.fspath(path) for path in report.checkpoints]
        result.checkpoint_metadata = [self._saved[path] for path in report.checkpoints]
        for validation in report.validations[self._validations_seen :]:
            reward = validation.metrics["reward"]
            result.evaluations.append(
                GRPOEvalResult(validation.step, validation.epoch, "validation", reward)
            )
        self._validations_seen = len(report.validations)
        means = report.means
        result.metrics = replace(
            result.metrics,
            steps=report.steps,
            epochs=report.epochs,
            samples=report.samples,
            rollouts=report.samples * self._config.group_size,
            reward_mean=means.get("reward", 0.0),
            reward_std=means.get("reward_std", 0.0),
            kl_mean=means.get("kl", 0.0),
            loss=means.get("loss", 0.0),
            last_loss=report.last_loss,
            kl_coefficient=self._config.kl_coefficient,
            checkpoint_count=len(result.checkpoints),
            evaluation_count=len(result.evaluations),
            completion_length=means.get("completion_length", 0.0),
            tied_share=means.get("tied_share", 0.0),
        )

    def _add_metadata(self, staging: Path, final: Path) -> None:
        self._catch_up()
        report = self._trainer.report
        whole_step = GRPOUpdate(
            step=report.steps,
            epoch=report.epochs,
            reward_mean=report.last_metrics.get("reward", 0.0),
            reward_std=report.last_metrics.get("reward_std", 0.0),
            kl_mean=report.last_metrics.get("kl", 0.0),
            loss=report.last_loss,
        )
        metadata = new_grpo_checkpoint_metadata(final, self._config, self._result, whole_step)
        if self._runner.save_checkpoint is not None:
            last = (self._step_groups or [whole_step])[-1]
            self._runner.save_checkpoint(GRPOCheckpointContext(os.fspath(staging), last, metadata))
        save_grpo_checkpoint_metadata(staging, metadata)
        self._saved[final] = metadata


def _fingerprint(samples: Sequence[GRPOSample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(json.dumps(plain(sample), sort_keys=True, default=str).encode())
    return digest.hexdigest()
