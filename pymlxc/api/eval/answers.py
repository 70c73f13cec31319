"""Generating an answer to each question, and scoring it with GRPO's reward functions."""

import statistics
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pymlxc.api.eval.predictions import EvalPrediction
from pymlxc.api.eval.questions import Question
from pymlxc.api.eval.report import EvalAnswers, EvalConfig, Metrics
from pymlxc.common.progress import ProgressBar
from pymlxc.generation.batching import completions
from pymlxc.generation.generate_config import GenerateConfig
from pymlxc.generation.text import Meter, decode_reply
from pymlxc.models.decoder import Decoder
from pymlxc.train.data.notices import Tally, warn_of
from pymlxc.train.data.record import DataError
from pymlxc.train.methods.grpo.rewards import AnswerReward, judge, load_reward, reward_name
from pymlxc.train.methods.grpo.sampler import rollout_of
from pymlxc.train.methods.grpo.types import GRPORewardContext, GRPORewardFunc


def named_metrics(metrics: Metrics) -> dict[str, GRPORewardFunc]:
    """Each metric's function by the name that it is reported under. Files are run here."""
    if isinstance(metrics, str) or not isinstance(metrics, Sequence | Mapping):
        raise TypeError(f"metrics must be a list, such as ['exact_match'], got {metrics!r:.60}")
    pairs = metrics.items() if isinstance(metrics, Mapping) else (("", each) for each in metrics)
    named: dict[str, GRPORewardFunc] = {}
    for name, metric in pairs:
        function = load_reward(metric, "metric") if isinstance(metric, str) else metric
        if not callable(function):
            raise TypeError(f"a metric must be a name or a function, got {metric!r:.60}")
        own = metric.rpartition(":")[2] if isinstance(metric, str) else reward_name(function)
        if (name := name or own) in named:
            raise ValueError(f"two metrics are called {name}; each needs a name of its own")
        named[name] = function
    return named


def needs_replies(metrics: Mapping[str, GRPORewardFunc]) -> bool:
    """Whether rows need a reply. Only the user's own functions can score without one."""
    return not metrics or any(isinstance(each, AnswerReward) for each in metrics.values())


def check_questions(questions: Sequence[Question], max_tokens: int) -> None:
    """Tell of rows that cannot be scored or cannot be matched. Raise if none can be scored."""
    events = Tally()
    for question in questions:
        if question.skipped:
            events.add(f"are not scored, {question.skipped}", question.sample.origin)
        elif not question.reply_tokens:
            what = "have no reply, so they have no loss and the metrics see an empty reference"
            events.add(what, question.sample.origin)
        elif question.reply_tokens > max_tokens:
            what = f"have a reply longer than the {max_tokens:,} tokens of an answer"
            events.add(f"{what}; raise --max-tokens", question.sample.origin)
    notices = events.as_events(len(questions))
    if all(question.skipped for question in questions):
        raise DataError("no sample can be scored: " + "; ".join(notices))
    warn_of(notices)


def unanswered(questions: Sequence[Question]) -> list[EvalPrediction]:
    """A prediction for each question, which `answer` fills in."""
    return [
        EvalPrediction(
            origin=each.sample.origin,
            question=each.sample.prompt,
            prompt=each.text,
            reference=each.sample.reference_answer,
            skipped=each.skipped or "not reached",
        )
        for each in questions
    ]


def answer(
    decoder: Decoder,
    questions: Sequence[Question],
    predictions: list[EvalPrediction],
    metrics: Mapping[str, GRPORewardFunc],
    config: EvalConfig,
    cancel: threading.Event | None,
    bar: ProgressBar,
) -> EvalAnswers:
    """Answer greedily. Each is scored as it ends, so a faulty metric fails in the first batch."""
    prompts = {at: each.ids for at, each in enumerate(questions) if not each.skipped}
    greedy, size = GenerateConfig(config.max_tokens), config.generation_batch_size
    first, total = next(iter(metrics)), 0.0
    finished = completions(decoder, prompts, greedy, size, Meter(), cancel)
    for count, (at, ids) in enumerate(finished, 1):
        question = questions[at]
        thought, text, words = decode_reply(decoder, question.ids, ids)
        ending = "stop" if len(words) < len(ids) else "length"
        row = predictions[at] = replace(
            predictions[at], prediction=text, thought=thought, finish_reason=ending, skipped=""
        )
        context = GRPORewardContext(question.sample, rollout_of(decoder, question.ids, ids))
        for name, metric in metrics.items():
            row.scores[name] = judge(metric, context, kind="metric").score
        total += row.scores[first]
        bar.update(1, **{first: f"{total / count:.3g}"})
    scored = [predictions[at] for at in prompts]
    return EvalAnswers(
        scores={name: statistics.fmean(each.scores[name] for each in scored) for name in metrics},
        scored=len(scored),
        unscored=len(questions) - len(scored),
        cut_short=sum(each.finish_reason == "length" for each in scored),
        max_tokens=config.max_tokens,
        predictions=predictions,
    )


def warn_of_cuts(answers: EvalAnswers) -> None:
    """Tell of the answers that the token limit ended, as they are scored unfinished."""
    events = Tally()
    for each in answers.predictions:
        if each.finish_reason == "length":
            events.add(f"got an answer that --max-tokens {answers.max_tokens} cut", each.origin)
    warn_of(events.as_events(len(answers.predictions)))
