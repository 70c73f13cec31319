"""The entry point of supervised fine-tuning."""

import os
import threading
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pymlxc.api.config import checked
from pymlxc.api.models import training_model
from pymlxc.api.run_record import recorder
from pymlxc.api.sft.config import SFTConfig, warn_of_idle_sampling
from pymlxc.api.sft.results import (
    METADATA_FILE,
    SFTEvalResult,
    SFTResult,
    SFTValLoss,
    new_sft_artifact_metadata,
)
from pymlxc.api.trainables import run_vocabulary
from pymlxc.api.training import adapter_trainer
from pymlxc.common.progress import say
from pymlxc.common.records import StrPath
from pymlxc.common.settings import without_zeros
from pymlxc.generation.generate import GenerateConfig, sample_batch
from pymlxc.generation.text import encode_plain
from pymlxc.models.decoder import Decoder
from pymlxc.packs.adapters.files import check_adapter_target
from pymlxc.packs.output import check_output
from pymlxc.train.data.dataset import Data, open_data
from pymlxc.train.data.feed import make_feed
from pymlxc.train.data.sources import validation_source
from pymlxc.train.loop.events import Handlers, TrainingEvent
from pymlxc.train.loop.objective import function_name
from pymlxc.train.loop.process import Hooks
from pymlxc.train.loop.randomness import VALIDATE, derive_key
from pymlxc.train.loop.report import RunReport
from pymlxc.train.methods.sft import NextTokenObjective

_GO_VALID_SAMPLES = 32


def train_sft(
    model: Any,
    dataset: Data,
    cfg: SFTConfig | None = None,
    *,
    valid: Data | float | None = None,
    events: Handlers | None = None,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **settings: Any,
) -> SFTResult:
    """Fine-tune a model on a dataset's replies.

    It trains the model's adapter, or a new one, which stays on the model. With `method="full"` it
    trains the model's own weights.

    Args:
        model: A model from `load_model`.
        dataset: A file, a folder of splits, a data set's name on the Hub, or a list of rows.
        cfg: The settings. Without it, `SFTConfig`'s defaults apply.
        valid: Held-out data in any of those forms, or a share of `dataset` such as 0.05. Without
            it, the valid split of a folder or of a Hub data set is used.
        events: Functions to call, by event name, such as `{"batchEnd": print}`.
        cancel: Setting it ends the run after the current step, and raises `Cancelled`.
        progress: Whether to show progress on stderr.
        **settings: Fields of `SFTConfig`, which override those of `cfg`.

    Example:
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> result = mlx.train_sft(model, "train.jsonl", valid="valid.jsonl", max_steps=2)
        >>> result.steps, result.run.validations[-1].step
        (2, 2)
    """
    cfg = without_zeros(checked(SFTConfig, cfg, settings))
    decoder, batching = training_model(model), cfg.batching()
    if cfg.save_path:
        _check_save_path(decoder, cfg)
    record = recorder(decoder, cfg, dataset, valid if cfg.valid_data is None else [])
    valid = _validation_data(dataset, valid, cfg)
    with run_vocabulary(decoder, cfg):
        feed = make_feed(
            decoder,
            dataset,
            valid,
            batching,
            cfg,
            train_on=cfg.train_on,
            cancel=cancel,
            progress=progress,
        )
        prompts = [encode_plain(decoder, prompt) for prompt in cfg.eval_prompts]
    if cfg.loss is not None:
        feed.data.identity["loss"] = function_name(cfg.loss)
    result = SFTResult(data=feed.report, valid_data=feed.valid_report)

    def summarise(report: RunReport) -> None:
        result.steps, result.optimizer_steps = report.steps, report.updates
        result.epochs, result.samples = report.epochs, report.samples
        result.last_loss = report.last_loss
        first = [report.baseline] if report.baseline and cfg.valid_data is not None else []
        curve = [*first, *report.validations]
        result.val_losses = [SFTValLoss(each.step, each.metrics["loss"]) for each in curve]
        result.last_val_loss = result.val_losses[-1].loss if result.val_losses else 0.0

    # Saving is a handler, because Ctrl-C, SIGTERM and `cancel` take their course within the run.
    save = partial(_save, cfg, result)
    own: Handlers = {"end": save, "stop": save}
    continue_prompts = partial(_continue_prompts, decoder, cfg, result, prompts, progress)
    trainer = adapter_trainer(
        decoder,
        lambda _: NextTokenObjective(decoder, cfg, batching, cfg.loss),
        feed.data,
        replace(cfg, eval_every=cfg.val_every) if cfg.val_every else cfg,
        Hooks([record, own, events, {"batchEnd": continue_prompts}], cancel, progress),
        result,
        summarise,
        METADATA_FILE,
        lambda _, path: new_sft_artifact_metadata(path, decoder.model_type(), cfg, result),
    )
    warn_of_idle_sampling(cfg)
    if prompts and not 0 < cfg.eval_every <= trainer.total_steps:
        warnings.warn(
            f"eval_prompts has no effect, as eval_every is {cfg.eval_every}; set that to the steps "
            f"between continuations, from 1 to the run's {trainer.total_steps}",
            stacklevel=2,
        )
    trainer.run()
    result.losses = [record.loss for record in result.run.history]
    if cfg.merge and result.adapter is not None and not (result.stopped or cfg.dry_run):
        result.adapter.merge()
    return result


def _validation_data(
    dataset: Data, valid: Data | float | None, config: SFTConfig
) -> Data | float | None:
    limit = config.valid_samples
    if config.valid_data is not None:
        if valid is not None:
            raise ValueError("give valid or valid_data, but not both")
        valid, limit = config.valid_data, limit or _GO_VALID_SAMPLES
    valid = validation_source(dataset, valid)
    if valid is None and (limit or config.val_every):
        raise ValueError("valid_samples and val_every need validation data")
    if not limit or valid is None:
        return valid
    if isinstance(valid, float):
        raise ValueError("valid_samples limits validation data, but valid is a share")
    return open_data(valid, split="valid", limit=limit)


def _check_save_path(decoder: Decoder, config: SFTConfig) -> None:
    path = Path(config.save_path)
    is_resumed = config.resume or config.resume_path  # the stopped run saved its model there
    if config.lora.method == "full" and (
        not is_resumed or path.resolve() == decoder.root.resolve()
    ):
        check_output(path, decoder.root)
    check_adapter_target(path)


def _save(config: SFTConfig, result: SFTResult, event: TrainingEvent) -> None:
    trainer = event.process
    if not (trainer.is_leader and trainer.step):
        return
    # An interrupted run must not replace an adapter that another run finished.
    spare = trainer.stopped and trainer.interrupted and _holds_weights(config.save_path)
    save_path = "" if spare else config.save_path
    if save_path:
        trainer.trainable.save(save_path)
    model = trainer.trainable.model.model_type()
    for path in filter(None, (config.checkpoint_dir, save_path)):
        result.adapter_path = os.fspath(path)
        result.adapter_metadata = new_sft_artifact_metadata(path, model, config, result)
        METADATA_FILE.save(path, result.adapter_metadata)


def _continue_prompts(
    decoder: Decoder,
    config: SFTConfig,
    result: SFTResult,
    prompts: list[list[int]],
    progress: bool,
    event: TrainingEvent,
) -> None:
    if not (prompts and config.eval_every) or result.steps % config.eval_every:
        return
    sampling = GenerateConfig(config.eval_max_tokens, config.eval_temperature)
    key = derive_key(config.seed, VALIDATE, result.steps)
    replies = sample_batch(decoder, prompts, sampling, key)
    for prompt, ids in zip(config.eval_prompts, replies, strict=True):
        text = decoder.tokenizer().decode(i for i in ids if i not in decoder.stop_ids)
        result.evaluations.append(SFTEvalResult(result.steps, prompt, text))
        if progress and event.process.is_leader:
            say(f"step {result.steps}: {prompt!r} -> {text!r}")


def _holds_weights(path: StrPath) -> bool:
    return Path(path).is_file() or any(Path(path).glob("*.safetensors"))
