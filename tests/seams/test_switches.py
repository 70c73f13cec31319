"""A switch refuses text wherever users hand one over, and not only in `check_settings`."""

import numpy as np
import pytest

import pymlxc as mlx

ROWS = [{"prompt": "a", "response": "b"}]


def job_shuffle():
    job = mlx.Job(params=[np.zeros(1)], plans={"plan": lambda data: 0.0})
    specs = {"plan_inputs": [{"type": "data"}], "plan_outputs": [{"type": "loss"}]}
    job.train("plan", data=np.zeros((2, 1)), shuffle="false", **specs)


def nested_template():
    template = mlx.ChatTemplateConfig(no_generation_prompt="false")
    mlx.load_dataset(ROWS, mlx.DatasetConfig(template))


def eval_with_own_batches():
    runner = mlx.EvalRunner(
        build_batches=lambda *_: [mlx.SFTBatch()],
        evaluate_batch=lambda _: mlx.EvalBatchMetrics(1, 1, 1.0),
    )
    mlx.run_dataset_eval(runner, ROWS, mlx.EvalConfig(no_eos="false"))


def greedy_reward():
    mlx.mean_grpo_reward(None, ROWS, greedy="false")


@pytest.mark.parametrize(
    "use", [job_shuffle, nested_template, eval_with_own_batches, greedy_reward]
)
def test_text_is_refused(use):
    with pytest.raises(TypeError, match="must be True or False, got 'false'"):
        use()
