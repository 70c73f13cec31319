"""What a run's handlers may change, and when they are called."""

import pytest

import pymlxc as mlx
from support import tiny

ROWS = [{"input_ids": [3, 4, 5]}, {"input_ids": [6, 7, 8]}]


@pytest.fixture
def model(tmp_path):
    return mlx.load_model(tiny.make_model(tmp_path))


def test_a_handler_can_change_the_learning_rate(model):
    def lower(event):
        event.process.settings.learning_rate = 0.001

    result = model.train_sft(ROWS, learning_rate=0.01, events={"batchEnd": lower})
    assert [step.learning_rate for step in result.run.history] == [0.01, 0.001]


def test_prompts_are_continued_after_the_callers_handlers(model):
    def continuation(events):
        model.unload_lora()
        settings = {"max_steps": 1, "eval_every": 1, "eval_max_tokens": 4, "learning_rate": 1.0}
        result = model.train_sft(ROWS, eval_prompts=["a"], events=events, **settings)
        return result.evaluations[0].text

    # A handler that takes the adapter off first leaves the base model to continue.
    assert continuation({"batchEnd": lambda event: model.unload_lora()}) != continuation(None)


def test_a_policy_is_described_once_however_often_the_run_restarts(model):
    runner, calls = mlx.new_grpo_runner(model), []
    runner.policy_info = lambda: calls.append("info") or mlx.ModelInfo()
    events = {"batchEnd": lambda e: e.process.stop(), "stop": lambda e: e.process.resume()}
    rewards = [lambda context: context.index]
    result = mlx.run_grpo_reasoning_training(
        runner, ROWS, max_tokens=2, reward_funcs=rewards, events=events
    )
    assert result.metrics.steps == 2 and calls == ["info"]


def test_an_evaluation_context_keeps_the_metrics_of_its_step():
    contexts = []
    runner = mlx.GRPORunner(
        rollout=lambda request: [mlx.GRPORollout()] * request.group_size,
        evaluate=lambda context: contexts.append(context) or mlx.GRPOEvalResult(),
    )
    result = mlx.run_grpo_reasoning_training(runner, ROWS, eval_every=1)
    assert [context.metrics.steps for context in contexts] == [1, 2]
    assert result.metrics.evaluation_count == 2
