"""Token-weighted loss and perplexity over a dataset."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pymlxc import core as mx
from pymlxc.api.batches import (
    BatchBuilder,
    BatchList,
    SFTBatch,
    runner_batches,
    to_batches,
    to_rows,
)
from pymlxc.api.eval.quality import check_quality
from pymlxc.api.eval.report import (
    EvalBatchMetrics,
    EvalConfig,
    EvalMetrics,
    EvalQualityContext,
    EvalQualityProbe,
    EvalReport,
)
from pymlxc.api.models import training_model
from pymlxc.api.models.adapter import load_adapter
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.common.cancel import check_cancel
from pymlxc.common.checks import check_count, check_type
from pymlxc.common.progress import progress_bar
from pymlxc.common.records import StrPath
from pymlxc.common.settings import check_settings
from pymlxc.models.decoder import Decoder
from pymlxc.packs.adapters.files import LoRAAdapterInfo
from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data.dataset import Data, SFTDataset, read_samples
from pymlxc.train.data.feed import encode_for
from pymlxc.train.data.settings import DatasetBatchConfig

_LARGEST_EXPONENT = 709.0  # the exponential of more than this is not a float


@dataclass
class EvalRunner:
    """The functions that evaluate one kind of model. `build_batches` wins over `tokenizer`."""

    info: Callable[[], ModelInfo] | None = None
    tokenizer: Callable[[], Tokenizer] | None = None
    load_adapter: Callable[[StrPath], LoRAAdapterInfo] | None = None
    build_batches: BatchBuilder | None = None
    evaluate_batch: Callable[[SFTBatch], EvalBatchMetrics] | None = None


def new_model_eval_runner(model: Any) -> EvalRunner:
    """The runner for a loaded model."""
    decoder = training_model(model)
    return EvalRunner(
        info=decoder.info,
        tokenizer=decoder.tokenizer,
        load_adapter=lambda path: load_adapter(decoder, path).info(),
        build_batches=partial(_build_batches, decoder),
        evaluate_batch=partial(_evaluate_batch, decoder),
    )


def run_dataset_eval(
    runner: EvalRunner,
    dataset: Data,
    cfg: EvalConfig | None = None,
    *,
    cancel: threading.Event | None = None,
    progress: bool = False,
) -> EvalReport:
    """Evaluate through a runner. Each batch weighs as its tokens, so batch size has no effect."""
    began = time.perf_counter()
    cfg = cfg or EvalConfig()
    check_type("runner", runner, EvalRunner, "run_model_eval takes a model")
    check_type("the config", cfg, EvalConfig)
    check_type("batch", cfg.batch, DatasetBatchConfig)
    check_count("max_samples", cfg.max_samples)
    check_settings(cfg)
    for probe in cfg.quality_probes:
        if not isinstance(probe, EvalQualityProbe):
            raise TypeError(f"a probe must be an EvalQualityProbe(name, check), got {probe!r:.60}")
    if cfg.metrics or cfg.predictions_path or cfg.compare_base:
        raise ValueError("metrics, predictions_path and compare_base need run_model_eval")
    if runner.evaluate_batch is None:
        raise ValueError("the eval runner needs evaluate_batch")
    if cfg.adapter_path and runner.load_adapter is None:
        raise ValueError("the eval runner needs load_adapter to use adapter_path")
    samples = read_samples(dataset, split="valid", limit=cfg.max_samples)

    loaded = None
    if cfg.adapter_path and runner.load_adapter is not None:
        loaded = runner.load_adapter(cfg.adapter_path)
    info = runner.info() if runner.info else ModelInfo()
    info = replace(info, adapter=loaded or info.adapter)
    # Only now, since an adapter may bring tokens and a chat template.
    batches = runner_batches(runner.build_batches, runner.tokenizer, samples, cfg.batch)

    loss, tokens = _mean_loss(runner.evaluate_batch, batches, cancel, progress)
    perplexity = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
    data = batches.report if isinstance(batches, BatchList) else None
    scored = data.samples - data.left_out if data else len(samples)
    metrics = EvalMetrics(scored, len(batches), tokens, loss, perplexity)
    return EvalReport(
        model_info=info,
        adapter=info.adapter,
        config=cfg,
        metrics=metrics,
        quality=check_quality(EvalQualityContext(cfg, samples, metrics, info, info.adapter)),
        duration=time.perf_counter() - began,
        data=data,
    )


def _mean_loss(
    evaluate: Callable[[SFTBatch], EvalBatchMetrics],
    batches: Sequence[SFTBatch],
    cancel: threading.Event | None,
    progress: bool,
) -> tuple[float, int]:
    total, tokens = 0.0, 0
    with progress_bar(len(batches), "eval", "batch", progress) as bar:
        for number, batch in enumerate(batches, 1):
            check_cancel(cancel)
            measured = evaluate(batch)
            count = measured.tokens if measured.tokens > 0 else _count_targets(batch)
            if count and not math.isfinite(measured.loss):
                raise FloatingPointError(f"the loss of batch {number} is {measured.loss}")
            if count:
                total, tokens = total + measured.loss * count, tokens + count
            bar.update(loss=f"{total / max(tokens, 1):.4g}")
    if not tokens:
        raise ValueError("no batch has a token in the loss")
    return total / tokens, tokens


def _count_targets(batch: SFTBatch) -> int:
    rows = batch.batch
    if len(rows.loss_mask):
        return sum(int(weight > 0) for mask in rows.loss_mask for weight in mask)
    return sum(length for length in rows.length if length > 0) or sum(map(len, rows.tokens))


def _build_batches(
    decoder: Decoder, dataset: SFTDataset, config: DatasetBatchConfig
) -> list[SFTBatch]:
    ordering = config.ordering(pads=decoder.layout.pads)
    return to_batches(
        encode_for([decoder], dataset, config), ordering, decoder.layout.pads_each_row
    )


def _evaluate_batch(decoder: Decoder, batch: SFTBatch) -> EvalBatchMetrics:
    rows = to_rows(batch)
    if not (rows and all(np.size(row.inputs) for row in rows)):
        raise ValueError("the batch to evaluate is empty, or has an empty row")
    weights = np.concatenate([np.zeros(0), *(np.asarray(row.weights) for row in rows)])
    if not weights.any():
        return EvalBatchMetrics(samples=len(rows))
    pack_length = max(map(sum, batch.segments), default=0)
    with mx.using_device(decoder.device):
        arrays = decoder.make_shifted_batch(rows, pack_length)
        total = float(decoder.loss_sum(arrays).item())
    return EvalBatchMetrics(len(rows), int(np.count_nonzero(weights)), total / float(weights.sum()))
