"""The entry points of DPO and KTO, with their configs and their result."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pymlxc.api.config import RunConfig, batch_shortcuts, checked, lora_shortcuts
from pymlxc.api.models import LoRAAdapter, training_model
from pymlxc.api.run_record import recorder
from pymlxc.api.trainables import run_vocabulary
from pymlxc.api.training import new_trainer
from pymlxc.train.data.dataset import Data
from pymlxc.train.data.reading import Reading
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.data.shapes import DatasetConfig
from pymlxc.train.data.sources import validation_source
from pymlxc.train.loop.events import Handlers
from pymlxc.train.loop.process import Hooks
from pymlxc.train.loop.report import RunReport
from pymlxc.train.methods.preference.dpo import DPOObjective
from pymlxc.train.methods.preference.feed import PreferenceDataReport, preference_feed
from pymlxc.train.methods.preference.kto import KTOObjective
from pymlxc.train.methods.preference.scoring import PreferenceObjective
from pymlxc.train.methods.preference.settings import DPOSettings, KTOSettings


@lora_shortcuts
@batch_shortcuts
@dataclass(kw_only=True)
class DPOConfig(DPOSettings, RunConfig):
    """The settings of a run and of its batches of pairs, and the loss.

    `loss` may also be a function from the chosen and the rejected `Replies` to each pair's loss.
    """

    command = "dpo"


@lora_shortcuts
@batch_shortcuts
@dataclass(kw_only=True)
class KTOConfig(KTOSettings, RunConfig):
    """The settings of a run and of its batches, which hold 4 replies unless you say otherwise."""

    command = "kto"
    batch: DatasetBatchConfig = field(default_factory=partial(DatasetBatchConfig, batch_size=4))


@dataclass
class PreferenceResult:
    """A finished or `stopped` run.

    `metrics` has the last step's figures under TRL's names, and with `eval_` before them, the
    held-out ones of the weights that were kept. `adapter` is None after full fine-tuning.
    """

    adapter: LoRAAdapter | None
    steps: int
    last_loss: float
    losses: list[float]
    metrics: dict[str, float]
    stopped: bool
    data: PreferenceDataReport
    run: RunReport = field(repr=False)


def train_dpo(
    model: Any,
    dataset: Data,
    cfg: DPOConfig | None = None,
    *,
    valid: Data | float | None = None,
    dataset_config: DatasetConfig | None = None,
    events: Handlers | None = None,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **settings: Any,
) -> PreferenceResult:
    """Train a model to prefer each row's `chosen` reply to its `rejected` one.

    The reference that the loss compares with is the model as it is at the start.

    Args:
        model: A model from `load_model`. The adapter that is trained stays on it.
        dataset: A file, a folder or a list of rows, each with `prompt`, `chosen` and `rejected`.
        cfg: The settings, such as `beta` and `loss`.
        dataset_config: How rows are read, such as `DatasetConfig(as_chat=True)`.
        valid, events, cancel, progress: As for `train_sft`.
        **settings: Fields of `DPOConfig`, which override those of `cfg`.

    Example:
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> asked = [{"role": "user", "content": "1 + 1?"}]
        >>> pairs = [{"prompt": asked, "chosen": "2", "rejected": "3"}]
        >>> result = mlx.train_dpo(model, pairs, learning_rate=5e-5)
        >>> round(result.losses[0], 2)  # log 2, since the model starts as its reference
        0.69
    """
    config, hooks = checked(DPOConfig, cfg, settings), Hooks([events], cancel, progress)
    return _train(DPOObjective, model, dataset, valid, dataset_config, config, hooks)


def train_kto(
    model: Any,
    dataset: Data,
    cfg: KTOConfig | None = None,
    *,
    valid: Data | float | None = None,
    dataset_config: DatasetConfig | None = None,
    events: Handlers | None = None,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **settings: Any,
) -> PreferenceResult:
    """Train a model on replies whose `label` says good or bad. A pair counts as one of each.

    The arguments are those of `train_dpo`. A batch needs at least two replies.

    Example:
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> asked = [{"role": "user", "content": "1 + 1?"}]
        >>> rows = [{"prompt": asked, "completion": n, "label": n == 2} for n in (2, 3)]
        >>> mlx.train_kto(model, rows, learning_rate=5e-5).steps
        1
    """
    config, hooks = checked(KTOConfig, cfg, settings), Hooks([events], cancel, progress)
    return _train(KTOObjective, model, dataset, valid, dataset_config, config, hooks)


def _train(
    objective: Callable[..., PreferenceObjective],
    model: Any,
    dataset: Data,
    valid: Data | float | None,
    reading: DatasetConfig | None,
    config: DPOConfig | KTOConfig,
    hooks: Hooks,
) -> PreferenceResult:
    decoder, source = training_model(model), validation_source(dataset, valid)
    record = recorder(decoder, config, dataset, valid, reading)
    held_out = (
        source if source is None or isinstance(source, float) else Reading(source, reading, "valid")
    )
    with run_vocabulary(decoder, config):
        data, account = preference_feed(
            decoder, Reading(dataset, reading), held_out, config, hooks.cancel
        )
    hooks = replace(hooks, events=[record, *hooks.events])
    run = (
        new_trainer(decoder, lambda it: objective(it, config, data), data, config, hooks)
        .run()
        .report
    )
    metrics = {"loss": run.last_loss, **run.last_metrics, "num_tokens": run.tokens}
    if kept := run.kept_validation(config.keep_best):
        metrics |= {f"eval_{name}": value for name, value in kept.metrics.items()}
    losses = [record.loss for record in run.history]
    return PreferenceResult(
        decoder.adapter, run.steps, run.last_loss, losses, metrics, run.stopped, account, run
    )
