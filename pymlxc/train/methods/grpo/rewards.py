"""Reward functions, and the advantages that their scores give within a group."""

import copy
import importlib.util
import math
import numbers
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path

from pymlxc.generation.thoughts import split_thought
from pymlxc.train.data.record import DataError
from pymlxc.train.loop.objective import function_name
from pymlxc.train.methods.grpo.samples import split_answer
from pymlxc.train.methods.grpo.settings import GRPOSettings
from pymlxc.train.methods.grpo.types import (
    GRPOReward,
    GRPORewardContext,
    GRPORewardFunc,
    GRPORollout,
    GRPOSample,
    GRPOUpdate,
)


def _exact_match(sample: GRPOSample, rollout: GRPORollout) -> bool:
    return _reply(rollout) == _reference(sample) != ""


def _contains(sample: GRPOSample, rollout: GRPORollout) -> bool:
    reference = _reference(sample)
    return bool(reference) and reference in _reply(rollout)


def _exact_answer(sample: GRPOSample, rollout: GRPORollout) -> bool:
    # The end of a thought, or the reply's header, may share the last line of the whole text.
    answers = (rollout.answer, split_answer(rollout.reply or "")[1])
    return sample.expected_answer.strip().lower() in (each.strip().lower() for each in answers)


def _contains_answer(sample: GRPOSample, rollout: GRPORollout) -> bool:
    expected = sample.expected_answer.strip().lower()
    return any(
        expected in each.lower() for each in (rollout.answer, rollout.text, rollout.reasoning)
    )


def _reference(sample: GRPOSample) -> str:
    return split_thought(sample.reference_answer or sample.expected_answer)[1]


def _reply(rollout: GRPORollout) -> str:
    return split_thought(rollout.text)[1] if rollout.reply is None else rollout.reply


#: The rewards that have names, which are evaluation's metrics too.
BUILT_IN = {
    "exact_match": _exact_match,
    "contains": _contains,
    "exact_answer": _exact_answer,
    "contains_answer": _contains_answer,
}


class GRPORewardError(ValueError):
    """A reward function raised, or returned something other than a finite score."""


@dataclass(frozen=True)
class AnswerReward:
    """Scores `weight` when a rollout passes the test of that name in `BUILT_IN`."""

    name: str
    weight: float

    def __call__(self, context: GRPORewardContext) -> GRPOReward:
        if not context.sample.expected_answer.strip():
            return GRPOReward(self.name, 0.0, self.weight, "no expected answer")
        matched = BUILT_IN[self.name](context.sample, context.rollout)
        detail = "matched" if matched else "missing"
        return GRPOReward(self.name, self.weight if matched else 0.0, self.weight, detail)


def grpo_reward_contains_answer(weight: float = 1.0) -> GRPORewardFunc:
    """Scores `weight` (0 means 1) if the expected answer appears anywhere in the rollout."""
    return AnswerReward("contains_answer", weight or 1.0)


def grpo_reward_exact_answer(weight: float = 1.0) -> GRPORewardFunc:
    """Scores `weight` (0 means 1) if the rollout's `answer` is the expected one."""
    return AnswerReward("exact_answer", weight or 1.0)


def load_reward(name: str, kind: str = "reward") -> GRPORewardFunc:
    """A built-in reward by name, or `file.py:function`, which runs that file.

    `kind` is what messages call it.
    """
    if name in BUILT_IN:
        return AnswerReward(name, 1.0)
    file, _, member = name.rpartition(":")
    if not file.lower().endswith(".py"):
        raise ValueError(
            f"unknown {kind} {name!r}; choose from {', '.join(BUILT_IN)} or file.py:function"
        )
    path = Path(file).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"the {kind} file {path} does not exist")
    members = _run_file(path)
    function = members.get(member)
    if not callable(function):
        defined = [key for key, value in members.items() if callable(value) and key[0] != "_"]
        raise ValueError(
            f"{path} has no function {member!r}; it has {', '.join(defined) or 'none'}"
        )
    return function


def _run_file(path: Path) -> dict[str, object]:
    loader = SourceFileLoader(f"_pymlxc_reward_{path.stem}", str(path))  # also for `.PY`
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None and spec.loader is not None
    # Registered because dataclasses and pickle look a class's module up by name.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As for a script, the file may import its neighbours.
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # A script may exit, and with 0 that would pass.
        raise ValueError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    return vars(module)


def weighted_rewards(config: GRPOSettings) -> list[tuple[GRPORewardFunc, float]]:
    """The run's reward functions, each with the factor for its score."""
    functions = config.reward_funcs or [grpo_reward_contains_answer()]
    return list(zip(functions, config.reward_weights or [1.0] * len(functions), strict=True))


def check_answers(samples: Sequence[GRPOSample], config: GRPOSettings) -> None:
    """Refuse samples on which a built-in reward could only ever score 0.

    Beside a function of the user's, it is enough that some sample has an answer.
    """
    built_in = [isinstance(function, AnswerReward) for function, _ in weighted_rewards(config)]
    unanswered = [sample for sample in samples if not sample.expected_answer.strip()]
    if unanswered and (all(built_in) or (any(built_in) and len(unanswered) == len(samples))):
        raise DataError(
            f"{unanswered[0].origin} has no expected answer for the built-in rewards to check; "
            "give it an 'answer', or use a reward function of your own"
        )


def reward_name(function: GRPORewardFunc) -> str:
    """What messages and checkpoints call a reward function."""
    if isinstance(function, AnswerReward):
        return function.name if function.weight == 1 else f"{function.weight:g} x {function.name}"
    return function_name(function)


def score_group(
    sample: GRPOSample, rollouts: Sequence[GRPORollout], config: GRPOSettings
) -> GRPOUpdate:
    """Copies of the rollouts with their rewards, and advantages of `(reward - mean) / std`."""
    scored = [copy.copy(rollout) for rollout in rollouts]
    for index, rollout in enumerate(scored):
        context = GRPORewardContext(sample, rollout, index)
        parts = [judge(function, context, factor) for function, factor in weighted_rewards(config)]
        rollout.reward_parts, rollout.reward = parts, sum(part.score for part in parts)
    rewards = [rollout.reward for rollout in scored]
    # Exact arithmetic, so that equal rewards have no spread whatever their size.
    mean, spread = statistics.mean(rewards), statistics.pstdev(rewards)
    for rollout in scored:
        tied = spread <= config.advantage_epsilon
        rollout.advantage = 0.0 if tied else (rollout.reward - mean) / spread
    return GRPOUpdate(
        sample=sample,
        rollouts=scored,
        reward_mean=mean,
        reward_std=spread,
        kl_coefficient=config.kl_coefficient,
    )


def describe(sample: GRPOSample) -> str:
    """A sample's place and the start of its prompt."""
    prompt = sample.prompt if len(sample.prompt) <= 80 else sample.prompt[:77] + "..."
    return f"{sample.origin or 'a sample'} ({prompt!r})" if prompt else sample.origin


def judge(
    function: GRPORewardFunc, context: GRPORewardContext, factor: float = 1.0, kind: str = "reward"
) -> GRPOReward:
    """The function's checked verdict, times `factor`. `kind` is what messages call it."""

    def failure(what: str) -> GRPORewardError:
        where = f"completion {context.index + 1} of {describe(context.sample)}"
        return GRPORewardError(f"the {kind} {reward_name(function)} failed on {where}: {what}")

    try:
        returned: object = function(context)
    except Exception as error:
        raise failure(f"{type(error).__name__}: {error}") from error
    part = returned if isinstance(returned, GRPOReward) else GRPOReward(weight=1.0)
    score = part.score if returned is part else returned
    if getattr(score, "size", None) == 1:
        score = score.item()  # type: ignore[attr-defined]
    if not isinstance(score, numbers.Real) or not math.isfinite(score):
        raise failure(f"it returned {score!r:.60}, not a finite number")
    name = part.name or "reward"
    return replace(part, name=name, score=float(score) * factor, weight=part.weight * factor)
