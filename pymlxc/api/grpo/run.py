"""GRPO's entry points."""

import threading
import time
from statistics import fmean
from typing import Any

from pymlxc import core as mx
from pymlxc.api.config import checked
from pymlxc.api.grpo.config import GRPOConfig
from pymlxc.api.grpo.ported import CallbackRun
from pymlxc.api.grpo.results import GRPOMetrics, GRPOResult
from pymlxc.api.grpo.runner import GRPORunner
from pymlxc.api.grpo.training import train_policy
from pymlxc.api.models import training_model
from pymlxc.api.run_record import recorder, reward_names
from pymlxc.common.cancel import check_cancel
from pymlxc.common.checks import SWITCH, check_type
from pymlxc.common.progress import progress_bar
from pymlxc.train.data.dataset import Data
from pymlxc.train.loop.events import Handlers
from pymlxc.train.loop.process import Hooks
from pymlxc.train.loop.randomness import derive_key
from pymlxc.train.methods.grpo.rewards import check_answers
from pymlxc.train.methods.grpo.sampler import Sampler
from pymlxc.train.methods.grpo.samples import is_prompt_list, read_prompts, split_prompts


def new_grpo_runner(model: Any) -> GRPORunner:
    """A runner that samples from `model` and trains its LoRA adapter, or a new one."""
    decoder = training_model(model)
    return GRPORunner(policy_info=decoder.info, tokenizer=decoder.tokenizer, policy=model)


def run_grpo_reasoning_training(
    runner: GRPORunner,
    dataset: Data,
    cfg: GRPOConfig | None = None,
    *,
    valid: Data | float | None = None,
    events: Handlers | None = None,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **settings: Any,
) -> GRPOResult:
    """Run GRPO with a runner from `new_grpo_runner`, or with one of your own callbacks.

    `dataset` and `valid` are files, folders, datasets or iterables of rows. Other keywords
    override the fields of `cfg`.
    """
    began = time.perf_counter()
    check_type("runner", runner, GRPORunner, "train_grpo takes a model")
    config = checked(GRPOConfig, cfg, settings)
    if runner.policy is None and runner.rollout is None:
        raise ValueError("the runner needs rollout; new_grpo_runner(model) makes one that trains")
    if runner.policy is None and valid is not None:
        raise ValueError("valid needs a runner from new_grpo_runner; yours can supply evaluate")
    samples = read_prompts(dataset, limit=config.max_samples)
    result = GRPOResult(config=config, metrics=GRPOMetrics(kl_coefficient=config.kl_coefficient))
    hooks = Hooks([events], cancel, progress)
    if runner.policy is None:
        result.stopped = CallbackRun(runner, samples, hooks, result).run().stopped
    else:
        train, held_out = split_prompts(samples, dataset, valid, config.seed)
        record = _recorder(runner, config, dataset, valid)
        train_policy(runner, train, held_out, Hooks([record, events], cancel, progress), result)
    result.duration = time.perf_counter() - began
    return result


def _recorder(runner: GRPORunner, config: GRPOConfig, *data: object) -> Handlers:
    decoder = training_model(runner.policy)
    # In a plain list, a string is a prompt and not a file.
    dataset, valid = ([] if is_prompt_list(each) else each for each in data)
    more: dict[str, Any] = {"reward": reward_names(config.reward_funcs)}
    more |= {"rollout": None} if runner.rollout else {}
    return recorder(decoder, config, dataset, valid, context_length=decoder.context_limit, **more)


def train_grpo(
    model: Any, dataset: Data, config: GRPOConfig | None = None, **keywords: Any
) -> GRPOResult:
    """Train a model's adapter by GRPO: sample replies, reward them, and favour the better ones.

    Args:
        model: A model from `load_model`. The adapter that is trained stays on it.
        dataset: A file, a folder or a list of rows, each with a prompt and perhaps an `answer`.
        config: The settings, such as `reward_funcs` and `group_size`, the replies to each prompt.
        **keywords: Fields of `GRPOConfig`, and the `valid`, `events`, `cancel` and `progress` of
            `train_sft`.

    Example:
        >>> def capitals(context):
        ...     return sum(map(str.isupper, context.rollout.text))
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> prompts = [{"prompt": "Name a river."}]
        >>> result = mlx.train_grpo(model, prompts, reward_funcs=[capitals], max_tokens=4)
        >>> result.metrics.steps
        1
    """
    return run_grpo_reasoning_training(new_grpo_runner(model), dataset, config, **keywords)


def mean_grpo_reward(
    model: Any,
    dataset: Data,
    config: GRPOConfig | None = None,
    *,
    greedy: bool = False,
    cancel: threading.Event | None = None,
    progress: bool = False,
    **settings: Any,
) -> float:
    """The mean reward of groups sampled as in training, or of one greedy completion a prompt."""
    config = checked(GRPOConfig, config, settings)
    SWITCH.check("greedy", greedy)
    sampler = Sampler(training_model(model), config)
    samples = read_prompts(dataset, split="valid")
    check_answers(samples, config)
    prompts = [sampler.encode(sample) for sample in samples]
    size = config.batch_size * (config.group_size if greedy else 1)
    rewards = []
    with progress_bar(len(prompts), "reward", "prompt", progress) as bar:
        for start in range(0, len(prompts), size):
            check_cancel(cancel)
            batch = prompts[start : start + size]
            with mx.random_stream(derive_key(config.seed, start)):
                rewards += [group.reward_mean for group in sampler.scored(batch, greedy)]
            bar.update(len(batch))
    return fmean(rewards)
