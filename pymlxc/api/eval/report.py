"""The settings and the report of an evaluation, with go-mlx's JSON keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pymlxc.api.config import batch_shortcuts
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.common.atomic import write_json
from pymlxc.common.records import DURATION, OMITEMPTY, SKIP, StrPath
from pymlxc.packs.adapter_files import LoRAAdapterInfo
from pymlxc.train.data.rows import DataReport
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.settings import DatasetBatchConfig

EVAL_REPORT_VERSION = 1


@batch_shortcuts
@dataclass
class EvalConfig:
    """What to evaluate. The adapter at `adapter_path` is loaded, and stays on the model."""

    batch: DatasetBatchConfig = field(default_factory=DatasetBatchConfig)
    adapter_path: StrPath = field(default="", metadata=OMITEMPTY)
    max_samples: int = field(default=0, metadata=OMITEMPTY)  # 0 reads them all
    quality_probes: list[EvalQualityProbe] = field(default_factory=list, metadata=SKIP)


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
class EvalReport:
    """An evaluation's result. `data` is None if the caller built the batches."""

    version: int = EVAL_REPORT_VERSION
    model_info: ModelInfo = field(default_factory=ModelInfo)
    adapter: LoRAAdapterInfo = field(default_factory=LoRAAdapterInfo, metadata=OMITEMPTY)
    config: EvalConfig = field(default_factory=EvalConfig)
    metrics: EvalMetrics = field(default_factory=EvalMetrics)
    quality: EvalQualityReport = field(default_factory=EvalQualityReport)
    duration: float = field(default=0.0, metadata=DURATION | OMITEMPTY)
    data: DataReport | None = field(default=None, metadata=OMITEMPTY)

    def save(self, path: StrPath) -> None:
        """Write the report as JSON, under go-mlx's keys."""
        write_json(Path(path).expanduser(), self)
