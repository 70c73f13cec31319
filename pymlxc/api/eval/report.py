"""The settings and the report of an evaluation, with go-mlx's JSON keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pymlxc.api.config import batch_shortcuts
from pymlxc.api.eval.predictions import EvalPrediction
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.common.atomic import write_json
from pymlxc.common.records import DURATION, OMITEMPTY, SKIP, StrPath, read_json
from pymlxc.common.writable import check_replaceable
from pymlxc.packs.adapters.files import LoRAAdapterInfo
from pymlxc.train.data.rows import DataReport
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.methods.grpo.types import GRPORewardFunc

EVAL_REPORT_VERSION = 1
Metrics = Sequence[str | GRPORewardFunc] | Mapping[str, str | GRPORewardFunc]


@batch_shortcuts
@dataclass
class EvalConfig:
    """What to evaluate. The adapter at `adapter_path` is loaded, and stays on the model.

    With `metrics`, the model also answers each row in up to `max_tokens` tokens, and they score
    the answers. Each is a name such as "exact_match", "file.py:function" or a reward function.
    `predictions_path` is a JSONL file for the answers. `compare_base` measures all of it again with
    the adapter off.
    """

    batch: DatasetBatchConfig = field(default_factory=DatasetBatchConfig)
    adapter_path: StrPath = field(default="", metadata=OMITEMPTY)
    max_samples: int = field(default=0, metadata=OMITEMPTY)  # 0 reads them all
    quality_probes: list[EvalQualityProbe] = field(default_factory=list, metadata=SKIP)
    metrics: Metrics = field(default_factory=list, metadata=SKIP)
    max_tokens: int = field(default=256, metadata=SKIP)
    generation_batch_size: int = field(default=16, metadata=SKIP)
    predictions_path: StrPath = field(default="", metadata=SKIP)
    compare_base: bool = field(default=False, metadata=OMITEMPTY)


@dataclass
class EvalBatchMetrics:
    """One batch's mean loss over its `tokens` targets."""

    samples: int = field(default=0, metadata=OMITEMPTY)
    tokens: int = field(default=0, metadata=OMITEMPTY)
    loss: float = field(default=0.0, metadata=OMITEMPTY)


@dataclass
class EvalMetrics:
    """The mean loss over all `tokens` targets, in nats, and its exponential."""

    samples: int = field(default=0, metadata=OMITEMPTY)
    batches: int = field(default=0, metadata=OMITEMPTY)
    tokens: int = field(default=0, metadata=OMITEMPTY)
    loss: float = field(default=0.0, metadata=OMITEMPTY)
    perplexity: float = field(default=0.0, metadata=OMITEMPTY)


@dataclass
class EvalQualityCheck:
    """The outcome of one check. A failed check does not fail the evaluation."""

    name: str = ""
    pass_: bool = False
    score: float = 0.0
    detail: str = field(default="", metadata=OMITEMPTY)


@dataclass
class EvalQualityContext:
    """What a probe is given."""

    config: EvalConfig = field(default_factory=EvalConfig)
    samples: list[SFTSample] = field(default_factory=list)
    metrics: EvalMetrics = field(default_factory=EvalMetrics)
    model_info: ModelInfo = field(default_factory=ModelInfo)
    adapter: LoRAAdapterInfo = field(default_factory=LoRAAdapterInfo)


@dataclass
class EvalQualityProbe:
    """A check of the caller's own, which runs once after the loss is known."""

    name: str = ""
    check: Callable[[EvalQualityContext], EvalQualityCheck] | None = field(
        default=None, metadata=SKIP
    )


@dataclass
class EvalQualityReport:
    """The built-in checks, then the probes'."""

    checks: list[EvalQualityCheck] = field(default_factory=list, metadata=OMITEMPTY)


@dataclass
class EvalAnswers:
    """Each metric's mean over the `scored` rows, of which `cut_short` ran into `max_tokens`.

    `predictions` has one entry for each row, in order, the `unscored` ones included.
    """

    scores: dict[str, float] = field(default_factory=dict)
    scored: int = 0
    unscored: int = 0
    cut_short: int = 0
    max_tokens: int = 0
    predictions: list[EvalPrediction] = field(default_factory=list, repr=False, metadata=SKIP)


@dataclass
class EvalReport:
    """An evaluation's result. `data` is None if the caller built the batches.

    `answers` comes with the config's `metrics`, and `base` with `compare_base`.
    """

    version: int = EVAL_REPORT_VERSION
    model_info: ModelInfo = field(default_factory=ModelInfo)
    adapter: LoRAAdapterInfo = field(default_factory=LoRAAdapterInfo, metadata=OMITEMPTY)
    config: EvalConfig = field(default_factory=EvalConfig)
    metrics: EvalMetrics = field(default_factory=EvalMetrics)
    quality: EvalQualityReport = field(default_factory=EvalQualityReport)
    duration: float = field(default=0.0, metadata=DURATION | OMITEMPTY)
    data: DataReport | None = field(default=None, metadata=OMITEMPTY)
    answers: EvalAnswers | None = field(default=None, metadata=OMITEMPTY)
    base: EvalReport | None = field(default=None, metadata=OMITEMPTY)

    def save(self, path: StrPath) -> None:
        """Write the report as JSON, under go-mlx's keys."""
        write_json(Path(path).expanduser(), self)


def check_report_path(path: Path) -> None:
    """Raise unless a report could be saved there, and would replace none but an earlier one."""
    check_replaceable("--report", path, "an earlier report", _is_report)


def _is_report(path: Path) -> bool:
    try:
        return {"model_info", "metrics"} <= read_json(path).keys()
    except ValueError:
        return False
