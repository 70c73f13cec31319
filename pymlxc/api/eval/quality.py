"""go-mlx's built-in quality checks, and the caller's probes."""

import math
from dataclasses import replace

from pymlxc.api.eval.report import (
    EvalQualityCheck,
    EvalQualityContext,
    EvalQualityProbe,
    EvalQualityReport,
)
from pymlxc.train.data.messages import is_reply
from pymlxc.train.data.sample import SFTSample


def check_quality(context: EvalQualityContext) -> EvalQualityReport:
    """Run the five built-in checks, then each of the config's probes."""
    metrics, count = context.metrics, len(context.samples)
    answered = sum(map(_has_response, context.samples))
    checks = [
        _yes_or_no("samples_present", count > 0, str(count)),
        _yes_or_no("token_coverage", metrics.tokens > 0, str(metrics.tokens)),
        _yes_or_no("loss_finite", 0 <= metrics.loss < math.inf, f"{metrics.loss:.6f}"),
        _yes_or_no(
            "perplexity_finite", 1 <= metrics.perplexity < math.inf, f"{metrics.perplexity:.6f}"
        ),
        EvalQualityCheck(
            "response_coverage", answered == count, answered / count, f"{answered}/{count}"
        ),
    ]
    checks += [_run_probe(probe, context) for probe in context.config.quality_probes]
    return EvalQualityReport(checks)


def _yes_or_no(name: str, passed: bool, detail: str) -> EvalQualityCheck:
    return EvalQualityCheck(name, passed, float(passed), detail)


def _has_response(sample: SFTSample) -> bool:
    if sample.origin and sample.messages:
        return any(map(is_reply, sample.messages))
    return bool(
        sample.text.strip() or sample.response.strip() or sample.messages or len(sample.ids)
    )


def _run_probe(probe: EvalQualityProbe, context: EvalQualityContext) -> EvalQualityCheck:
    if probe.check is None:
        return EvalQualityCheck(probe.name, detail="the probe has no check function")
    outcome = probe.check(context)
    if not isinstance(outcome, EvalQualityCheck):
        raise TypeError(
            f"probe {probe.name!r} must return an EvalQualityCheck, got {outcome!r:.60}"
        )
    return replace(outcome, name=outcome.name or probe.name)
