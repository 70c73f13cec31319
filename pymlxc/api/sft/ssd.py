"""Simple self-distillation (SSD): sample replies from a model, then fine-tune it on them."""

import math
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pymlxc.api.config import checked
from pymlxc.api.models.model_info import ModelInfo
from pymlxc.api.sft.config import SFTConfig, warn_of_idle_sampling
from pymlxc.api.sft.results import SFTResult
from pymlxc.common.cancel import check_cancel
from pymlxc.common.checks import FRACTION, check_type
from pymlxc.common.options import configured
from pymlxc.common.records import SKIP
from pymlxc.common.settings import Setting, without_zeros
from pymlxc.generation.generate_config import GenerateConfig
from pymlxc.train.data.dataset import Data, SFTSliceDataset, read_samples
from pymlxc.train.data.edits import last_reply, normal_sample
from pymlxc.train.data.notices import Tally, warn_of
from pymlxc.train.data.sample import ChatTemplateConfig, SFTSample, fixed_chat
from pymlxc.train.data.shapes import as_context

_AS_TEXT = (
    "are asked as plain text, without their tools, their template variables and any turns after "
    "their last reply; those need a runner with chat, and no kernel_prefix"
)


@dataclass(kw_only=True)
class _Sampling:
    sample_max_tokens: int = Setting(256, zero_is_default=True).means("the longest reply")
    sample_temperature: float = Setting(0.7, zero_is_default=True).means(
        "of the sampling; it may not be 1"
    )
    sample_top_k: int = Setting(64, zero_is_default=True).means("sample from this many tokens")
    sample_top_p: float = Setting(0.95, FRACTION, zero_is_default=True).means(
        "generation's `top_p`"
    )
    sample_min_p: float = Setting(0.0, FRACTION).means("generation's `min_p`")
    repetition_penalty: float = Setting(0.0).means("generation's `repeat_penalty`")
    filter_shortest_percent: float = Setting(0.0).means(
        "leave this percentage of the replies, the shortest, out of training"
    )
    decode_temperature: float = Setting(0.0).means(
        "for the tuned model, and for `sft.eval_prompts` if they have none"
    )

    def sample_generate_config(self) -> GenerateConfig:
        """The settings that the replies are sampled with."""
        return GenerateConfig(
            max_tokens=self.sample_max_tokens,
            temperature=self.sample_temperature,
            top_k=self.sample_top_k,
            top_p=self.sample_top_p,
            min_p=self.sample_min_p,
            repeat_penalty=self.repetition_penalty or 1.0,
        )

    def decode_generate_config(self, max_tokens: int) -> GenerateConfig:
        """The settings to generate with afterwards."""
        return GenerateConfig(max_tokens=max_tokens, temperature=self.decode_temperature)


@dataclass(kw_only=True)
class SSDConfig(_Sampling):
    """How self-distillation samples, and in `sft`, how it then trains."""

    kernel_prefix: str = Setting("").means("text before each prompt in sampling, but not training")
    sft: SFTConfig = field(default_factory=SFTConfig)


@dataclass
class SSDRunner:
    """`generate(prompt, config)` gives a reply, and `train_sft(dataset, config)` trains.

    With `chat(messages, config)`, a chat is answered and trained as a chat, and not as its
    `prompt`. Any tools and template variables come as `template={...}`, as `Model.chat` takes them.
    `warm_prefix` gets `kernel_prefix` once, first. `model_info` is never called.
    """

    model_info: Callable[[], ModelInfo] | None = None
    generate: Callable[[str, GenerateConfig], str] | None = None
    train_sft: Callable[[SFTSliceDataset, SFTConfig], SFTResult] | None = None
    warm_prefix: Callable[[str], object] | None = None
    chat: Callable[..., str] | None = None


@dataclass(kw_only=True)
class ModelRunner(SSDRunner):
    """A model's runner. `generate_as_is` adds no BOS, as training adds none to a fixed format."""

    generate_as_is: Callable[[str, GenerateConfig], str]


@dataclass
class SSDSample:
    """A prompt and the reply that was sampled for it."""

    prompt: str = ""
    response: str = ""
    meta: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class SSDResult(_Sampling):
    """Every sampled reply, filtered out or not, with the settings and the training's result."""

    samples: list[SSDSample] = field(default_factory=list)
    sft: SFTResult | None = field(default=None, metadata=SKIP)
    kernel_applied: bool = False


def default_ssd_config() -> SSDConfig:
    """go-mlx's recipe: long replies at temperature 1.5, without the shortest tenth."""
    return SSDConfig(
        sample_max_tokens=65536,
        sample_temperature=1.5,
        sample_top_k=20,
        sample_top_p=0.8,
        repetition_penalty=1.0,
        filter_shortest_percent=10,
    )


def run_ssd(
    runner: SSDRunner,
    dataset: Data,
    cfg: SSDConfig | None = None,
    *,
    cancel: threading.Event | None = None,
    **settings: Any,
) -> SSDResult:
    """Sample one reply for each prompt, and train on those. Other keywords override `cfg`."""
    check_type("runner", runner, SSDRunner, "for a model, call model.run_ssd")
    if runner.generate is None or runner.train_sft is None:
        raise ValueError("the SSD runner needs generate and train_sft")
    cfg = without_zeros(configured(SSDConfig, cfg, settings))
    sft = checked(SFTConfig, cfg.sft, {})
    warn_of_idle_sampling(sft)
    sft.eval_temperature = sft.eval_temperature or cfg.decode_temperature
    if cfg.sample_temperature == 1:
        raise ValueError("sample_temperature must not be 1, as go-mlx's self-distillation requires")
    if cfg.filter_shortest_percent > 100:
        raise ValueError(f"filter_shortest_percent is over 100: {cfg.filter_shortest_percent}")
    samples, losses = read_samples(dataset, needs_replies=False), Tally()
    takes_chats = runner.chat is not None and not cfg.kernel_prefix
    questions = (_question(sample, takes_chats, losses) for sample in samples)
    asked = {at: row for at, row in enumerate(questions) if row.prompt}
    if not asked:
        raise ValueError("the dataset has no prompts")
    if skipped := len(samples) - len(asked):
        warnings.warn(f"{skipped} of {len(samples)} samples have no prompt; skipped", stacklevel=2)
    warn_of(losses.as_events(len(samples)))
    if cfg.kernel_prefix and runner.warm_prefix is not None:
        runner.warm_prefix(cfg.kernel_prefix)
    result = SSDResult(**{each.name: getattr(cfg, each.name) for each in fields(_Sampling)})
    result.kernel_applied, rows = bool(cfg.kernel_prefix), []
    for index, row in asked.items():
        check_cancel(cancel)
        # Seeded, so that a resumed run is given the same replies again.
        sampling = replace(cfg.sample_generate_config(), seed=sft.seed * len(samples) + index)
        row.meta = row.meta | _marks(cfg, index)
        if row.messages and runner.chat is not None and not row.template:
            variables = row.chat_template_kwargs | ({"tools": row.tools} if row.tools else {})
            keywords = {"template": variables} if variables else {}
            row.response = runner.chat(row.messages, sampling, **keywords)
        elif row.template and isinstance(runner, ModelRunner) and not cfg.kernel_prefix:
            row.response = runner.generate_as_is(row.prompt, sampling)
        else:
            row.response = runner.generate(cfg.kernel_prefix + row.prompt, sampling)
        if row.messages:
            reply = {"role": "assistant", "content": row.response}
            row.messages = [*map(as_context, row.messages), reply]
        rows.append(row)
        result.samples.append(SSDSample(row.prompt, row.response, dict(row.meta)))
    kept = _without_shortest(rows, cfg.filter_shortest_percent)
    result.sft = runner.train_sft(SFTSliceDataset(kept), sft)
    return result


def _question(given: SFTSample, takes_chats: bool, losses: Tally) -> SFTSample:
    """The sample without its reply. A chat has its text in `prompt`, and may be only that."""
    sample, shown = normal_sample(given, []), given.prompt or given.text
    if not (turns := sample.messages):
        return SFTSample(shown, meta=given.meta)
    if turns[-1]["role"] == "assistant":
        turns = turns[:-1]
    written = fixed_chat(turns, ChatTemplateConfig(template=sample.template), cue=True)
    # go-mlx's view of a chat ends at its last reply.
    is_partial = last_reply(sample.messages) not in (None, len(turns))
    if takes_chats or sample.template:
        prompt = written if sample.template or is_partial else shown or written
        return replace(sample, prompt=prompt, text="", ids=[], weights=[], messages=turns)
    if sample.tools or sample.chat_template_kwargs or (shown and is_partial):
        losses.add(_AS_TEXT, given.origin)
    return SFTSample(shown or written, meta=given.meta)


def _marks(config: SSDConfig, index: int) -> dict[str, str]:
    return {
        "ssd": "simple_self_distillation",
        "ssd_source_index": str(index),
        "ssd_sample_temperature": f"{config.sample_temperature:g}",
        **({"ssd_kernel": "1"} if config.kernel_prefix else {}),
    }


def _without_shortest(rows: list[SFTSample], percent: float) -> list[SFTSample]:
    count = min(math.ceil(len(rows) * percent / 100), len(rows) - 1)
    by_length = sorted(range(len(rows)), key=lambda at: len(rows[at].response.encode()))
    return [rows[at] for at in sorted(by_length[count:])]
