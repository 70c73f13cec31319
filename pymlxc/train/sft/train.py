"""Supervised fine-tuning: next-token cross-entropy on the shared LoRA trainer."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pymlxc.api.models import training_model
from pymlxc.common.options import configured
from pymlxc.common.records import StrPath
from pymlxc.core import Array
from pymlxc.generation.generate import GenerateConfig, checked_prompt, sample_batch
from pymlxc.models.batch import TokenBatch, TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.packs.adapter_files import check_adapter_target
from pymlxc.train.data.dataset import Data
from pymlxc.train.data.encoding import with_bos
from pymlxc.train.data.feed import Feed, make_feed, micro_batch
from pymlxc.train.loop.events import Handlers, TrainingEvent
from pymlxc.train.loop.objective import MicroBatch, Objective
from pymlxc.train.loop.trainer import LoRATrainer
from pymlxc.train.sft.config import DEFAULT_EVAL_TOKENS, SFTConfig
from pymlxc.train.sft.results import (
    SFTCheckpointMetadata,
    SFTEvalResult,
    SFTResult,
    new_sft_artifact_metadata,
    note_resume,
    save_sft_checkpoint_metadata,
)


def train_sft(
    model: Any,
    dataset: Data,
    cfg: SFTConfig | None = None,
    *,
    valid: Data | None = None,
    events: Handlers | None = None,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **settings: Any,
) -> SFTResult:
    """Train the model's LoRA adapter, or a new one, on a dataset's replies.

    `dataset` and `valid` are anything that `load_dataset` reads, and a folder gives both.
    Other keywords override the fields of `cfg`. The adapter stays on the model.
    """
    cfg = configured(SFTConfig, cfg, settings)
    cfg.check()
    if cfg.save_path:
        check_adapter_target(Path(cfg.save_path))
    decoder = training_model(model)
    feed = make_feed(decoder, dataset, valid, cfg.batching(), cfg, cancel=cancel, progress=progress)
    return _Run(decoder, cfg, feed, events, cancel, progress).finish()


class NextTokenObjective(Objective[TokenRow]):
    """The summed cross-entropy of each row's targets."""

    def __init__(self, decoder: Decoder, config: SFTConfig) -> None:
        self._decoder = decoder
        self._checkpoint = config.gradient_checkpointing
        self._pack_length = config.batching().pack_length()

    def prepare(self, items: Sequence[TokenRow], training: bool) -> MicroBatch:
        return micro_batch(self._decoder, items, self._pack_length)

    def loss(self, batch: TokenBatch, extras: list[Array]) -> list[Array]:
        return [self._decoder.loss_sum(batch, self._checkpoint)]


class _Run:
    """One call of `train_sft`: the trainer, and the result that follows its progress."""

    def __init__(
        self,
        decoder: Decoder,
        config: SFTConfig,
        feed: Feed,
        events: Handlers | None,
        cancel: threading.Event | None,
        progress: bool,
    ) -> None:
        self._decoder, self._config = decoder, config
        self._prompts = [_prompt_ids(decoder, prompt) for prompt in config.eval_prompts]
        self._saved: dict[Path, SFTCheckpointMetadata] = {}
        self._trainer = LoRATrainer(
            decoder,
            NextTokenObjective(decoder, config),
            feed.data,
            config,
            cancel=cancel,
            progress=progress,
            on_checkpoint=self._add_metadata,
        )
        self._result = SFTResult(
            self._trainer.adapter, data=feed.report, valid_data=feed.valid_report
        )
        if self._trainer.resumed_from is not None:
            note_resume(self._result, self._trainer.resumed_from)
        # Handlers, because Ctrl-C, SIGTERM and `cancel` take their course before `run` returns.
        self._trainer.on_all({"end": self._save, "stop": self._save}).on_all(events)
        if self._prompts and config.eval_every:
            self._trainer.on("batchEnd", self._continue_prompts)

    def finish(self) -> SFTResult:
        trainer, config, result = self._trainer, self._config, self._result
        trainer.run()
        self._catch_up()
        result.stopped = trainer.stopped
        result.losses = [record.loss for record in trainer.report.history]
        result.checkpoints = [str(path) for path in trainer.report.checkpoints]
        result.checkpoint_metadata = [self._saved[path] for path in trainer.report.checkpoints]
        if config.merge and not trainer.stopped:
            trainer.adapter.merge()
        return result

    def _save(self, event: TrainingEvent) -> None:
        trainer, config = self._trainer, self._config
        if not (trainer.is_leader and trainer.step):
            return
        if config.checkpoint_dir:
            self._record_adapter(config.checkpoint_dir)
        # An interrupted run must not replace an adapter that another run finished.
        spare = trainer.stopped and trainer.interrupted and _holds_weights(config.save_path)
        if config.save_path and not spare:
            trainer.adapter.save(config.save_path)
            self._record_adapter(config.save_path)

    def _catch_up(self) -> None:
        result, report = self._result, self._trainer.report
        result.run = report
        result.steps, result.optimizer_steps = report.steps, report.updates
        result.epochs, result.samples = report.epochs, report.samples
        result.last_loss = report.last_loss

    def _metadata(self, path: StrPath) -> SFTCheckpointMetadata:
        self._catch_up()
        model = self._decoder.model_type()
        return new_sft_artifact_metadata(path, model, self._config, self._result)

    def _add_metadata(self, staging: Path, final: Path) -> None:
        self._saved[final] = self._metadata(final)
        save_sft_checkpoint_metadata(staging, self._saved[final])

    def _record_adapter(self, path: StrPath) -> None:
        self._result.adapter_path = os.fspath(path)
        self._result.adapter_metadata = self._metadata(path)
        save_sft_checkpoint_metadata(path, self._result.adapter_metadata)

    def _continue_prompts(self, event: TrainingEvent) -> None:
        step, config = self._trainer.step, self._config
        if step % config.eval_every:
            return
        greedy = GenerateConfig(max_tokens=config.eval_max_tokens or DEFAULT_EVAL_TOKENS)
        completions = sample_batch(self._decoder, self._prompts, greedy)
        for prompt, ids in zip(config.eval_prompts, completions, strict=True):
            text = self._decoder.tokenizer().decode(
                i for i in ids if i not in self._decoder.stop_ids
            )
            self._result.evaluations.append(SFTEvalResult(step, prompt, text))


def _holds_weights(path: StrPath) -> bool:
    return Path(path).is_file() or any(Path(path).glob("*.safetensors"))


def _prompt_ids(decoder: Decoder, prompt: str) -> list[int]:
    """The prompt's ids, with one BOS even if it was written by a chat template."""
    tokenizer = decoder.tokenizer()
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    return checked_prompt(decoder, with_bos(tokenizer, ids))
