"""Evaluation: loss, perplexity and quality checks."""

from pymlxc.api.eval.report import (
    EVAL_REPORT_VERSION,
    EvalBatchMetrics,
    EvalConfig,
    EvalMetrics,
    EvalQualityCheck,
    EvalQualityContext,
    EvalQualityProbe,
    EvalQualityReport,
    EvalReport,
)
from pymlxc.api.eval.run import (
    EvalRunner,
    new_model_eval_runner,
    run_dataset_eval,
    run_model_eval,
)

__all__ = [
    "EVAL_REPORT_VERSION",
    "EvalBatchMetrics",
    "EvalConfig",
    "EvalMetrics",
    "EvalQualityCheck",
    "EvalQualityContext",
    "EvalQualityProbe",
    "EvalQualityReport",
    "EvalReport",
    "EvalRunner",
    "new_model_eval_runner",
    "run_dataset_eval",
    "run_model_eval",
]
