"""Evaluation: loss, perplexity, scored answers and quality checks."""

from pymlxc.api.eval.model import run_model_eval as run_model_eval
from pymlxc.api.eval.predictions import EvalPrediction as EvalPrediction
from pymlxc.api.eval.report import (
    EVAL_REPORT_VERSION as EVAL_REPORT_VERSION,
    EvalAnswers as EvalAnswers,
    EvalBatchMetrics as EvalBatchMetrics,
    EvalConfig as EvalConfig,
    EvalMetrics as EvalMetrics,
    EvalQualityCheck as EvalQualityCheck,
    EvalQualityContext as EvalQualityContext,
    EvalQualityProbe as EvalQualityProbe,
    EvalQualityReport as EvalQualityReport,
    EvalReport as EvalReport,
)
from pymlxc.api.eval.run import (
    EvalRunner as EvalRunner,
    new_model_eval_runner as new_model_eval_runner,
    run_dataset_eval as run_dataset_eval,
)
from pymlxc.common.exports import publish as _publish

_publish(globals())
