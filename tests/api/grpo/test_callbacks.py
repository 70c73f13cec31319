import json
import math
from pathlib import Path

import pytest

from pymlxc.api.data import SFTSample, new_sft_slice_dataset
from pymlxc.api.grpo import (
    GRPOConfig,
    GRPOEvalResult,
    GRPOReward,
    GRPORewardContext,
    GRPORollout,
    GRPORunner,
    GRPOSample,
    grpo_reward_contains_answer,
    grpo_reward_exact_answer,
    load_grpo_checkpoint_metadata,
    run_grpo_reasoning_training,
)
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.common.probe import ProbeRecorder


def dataset(count=3):
    return new_sft_slice_dataset([SFTSample(f"q{n}", "Answer: 4") for n in range(count)])


def rollout(request):
    """One right answer, then wrong ones."""
    answers = ["4"] + ["5"] * (request.group_size - 1)
    return [GRPORollout(answer=a, log_prob=-1.0 - n) for n, a in enumerate(answers)]


def run(runner=None, count=3, **settings):
    return run_grpo_reasoning_training(
        runner or GRPORunner(rollout=rollout), dataset(count), GRPOConfig(**settings)
    )


def test_go_mlx_formulas():
    applied = []
    runner = GRPORunner(
        rollout=rollout, reference_log_prob=lambda *_: -2.0, apply_update=applied.append
    )
    result = run(runner, kl_coefficient=0.1)
    update, root = applied[0], math.sqrt(3)
    assert (update.reward_mean, update.reward_std) == pytest.approx((0.25, root / 4))
    assert [r.advantage for r in update.rollouts] == pytest.approx([root] + [-1 / root] * 3)
    assert [r.kl for r in update.rollouts] == [1, 0, -1, -2]
    assert update.loss == pytest.approx((root - 9 / root) / 4 - 0.05)
    metrics = result.metrics
    assert (metrics.steps, metrics.rollouts, metrics.kl_mean, metrics.tied_share) == (
        3,
        12,
        -0.5,
        0,
    )
    assert result.updates == applied and result.experimental


def test_equal_rewards_give_no_advantage_and_count_as_tied():
    result = run(
        group_size=3, reward_funcs=[lambda c: 1e9 + 0.1 if c.sample.prompt != "q0" else c.index]
    )
    assert [r.advantage for r in result.updates[1].rollouts] == [0, 0, 0]
    assert result.metrics.tied_share == pytest.approx(2 / 3)


def test_rewards_are_weighted_and_added():
    functions = [
        grpo_reward_exact_answer(2),
        lambda c: GRPOReward(score=1, weight=9),
        lambda c: True,
    ]
    first = run(reward_funcs=functions, reward_weights=[1, 0.5, -1]).updates[0].rollouts[0]
    assert [(p.name, p.score) for p in first.reward_parts] == [
        ("exact_answer", 2),
        ("reward", 0.5),
        ("reward", -1),
    ]
    assert first.reward == 1.5


@pytest.mark.parametrize(
    ("expected", "given", "contains", "exact"),
    [
        ("Paris", GRPORollout(answer=" paris"), 1, 1),
        ("Paris", GRPORollout(text="It is PARIS."), 1, 0),
        ("Paris", GRPORollout(answer="Rome"), 0, 0),
        ("", GRPORollout(), 0, 0),
    ],
)
def test_built_in_rewards(expected, given, contains, exact):
    context = GRPORewardContext(GRPOSample(expected_answer=expected), given)
    assert grpo_reward_contains_answer(0)(context).score == contains
    assert grpo_reward_exact_answer(3)(context).score == 3 * exact


def test_checkpoints_evaluations_and_probes_follow_their_cadence(tmp_path):
    probes, saved = ProbeRecorder(), []
    runner = GRPORunner(
        policy_info=lambda: ModelInfo("llama"),
        rollout=rollout,
        evaluate=lambda context: GRPOEvalResult(reward_mean=context.metrics.reward_mean),
        save_checkpoint=lambda context: saved.append(context.path),
    )
    cadence = {"checkpoint_every": 2, "eval_every": 3, "probe_sink": probes}
    result = run(runner, epochs=2, max_samples=2, checkpoint_dir=tmp_path, **cadence)
    assert saved == result.checkpoints == [str(tmp_path / f"step-00000{n}") for n in (2, 4)]
    assert result.evaluations == [GRPOEvalResult(3, 2, reward_mean=0.25)]
    assert [(e.step, e.training.epoch) for e in probes.events()] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    file = Path(saved[1]) / "grpo_checkpoint.json"
    written = json.loads(file.read_text())
    assert (written["version"], written["rollouts"]) == (1, 16)
    assert written["policy"]["Architecture"] == "llama"
    assert load_grpo_checkpoint_metadata(saved[1]) == result.checkpoint_metadata[1]


def test_a_resume_goes_on_from_the_next_sample(tmp_path):
    settings = {"epochs": 2, "checkpoint_dir": tmp_path, "checkpoint_every": 4}
    run(**settings)
    with pytest.raises(FileExistsError, match="already holds a run"):
        run(**settings)
    with pytest.raises(ValueError, match="group_size was 4"):
        run(resume=True, group_size=2, **settings)
    (tmp_path / "step-000005").mkdir()  # as a kill in save_checkpoint would leave it
    for source in ({"resume_path": tmp_path / "step-000004"}, {"resume": True}):
        result = run(**source, **settings)
        assert [(u.step, u.epoch, u.sample.prompt) for u in result.updates] == [
            (5, 2, "q1"),
            (6, 2, "q2"),
        ]
        assert (result.resumed_from.step, result.metrics.samples) == (4, 6)


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        (GRPORunner(), "needs rollout"),
        (GRPORunner(rollout=lambda request: [GRPORollout()]), "1 rollouts.*group size is 4"),
        (GRPORunner(rollout=lambda request: [GRPORollout(log_prob=math.nan)] * 4), "not finite"),
    ],
)
def test_a_broken_runner_is_refused(runner, message):
    with pytest.raises(ValueError, match=message):
        run(runner)


def test_a_run_killed_in_its_first_checkpoint_starts_again(tmp_path):
    (tmp_path / "step-000001").mkdir()
    assert run(checkpoint_dir=tmp_path, checkpoint_every=1, resume=True).updates[0].step == 1


def test_a_resume_goes_neither_into_another_run_nor_from_a_mistyped_folder(tmp_path):
    for name in "ab":
        run(checkpoint_dir=tmp_path / name, checkpoint_every=1)
    with pytest.raises(FileExistsError, match="already holds a run"):
        run(checkpoint_dir=tmp_path / "b", resume_path=tmp_path / "a" / "step-000001")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        run(checkpoint_dir=tmp_path / "c", resume=True)
