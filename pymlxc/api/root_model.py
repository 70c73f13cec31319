"""The root package's `Model`, and the other root names that differ from their metal twins."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from pymlxc import core as mx
from pymlxc.api.models import loading
from pymlxc.api.models.adapter import LoRAAdapter, concrete_adapter, load_adapter
from pymlxc.api.models.base_model import BaseModel, training_model
from pymlxc.api.models.lora_config import LoRAConfig
from pymlxc.api.root_tokenizer import Tokenizer
from pymlxc.common.options import apply_options, option
from pymlxc.common.records import StrPath
from pymlxc.core import Array, DType
from pymlxc.generation.generate_config import GenerateOption
from pymlxc.generation.results import Messages, Prompt
from pymlxc.generation.session import ModelSession
from pymlxc.generation.snapshot import KVSnapshot
from pymlxc.generation.text import encode_plain, encode_prompt
from pymlxc.models.decoder import Decoder
from pymlxc.packs.adapters.files import LoRAAdapterInfo
from pymlxc.packs.base_model import adapter_base

if TYPE_CHECKING:
    from pymlxc.api.sft import SFTConfig, SFTResult, SSDConfig, SSDResult


@dataclass
class LoadConfig:
    """How `load_model` loads a model."""

    context_length: int = 0  # above 0, generation attends to only the last so many positions
    quantization: int = 0  # above 0, a quantised model of another width is refused
    device: str = ""  # "cpu" or "gpu"; empty for the GPU if there is one
    adapter_path: StrPath = ""
    dtype: DType | str | None = None  # of activations; weights stay as they are stored


LoadOption = Callable[[LoadConfig], None]


class Model(BaseModel):
    """A loaded model: generate with it, adapt it, train it, or keep its state in sessions.

    A prompt is text or token ids. Settings are `with_...` options, a `GenerateConfig`, or its
    fields as keywords, and `cancel=` takes a `threading.Event`.
    """

    def generate(self, prompt: Prompt, *opts: GenerateOption, **settings: Any) -> str:
        """The text that continues a prompt. No chat template is applied; `chat` does that.

        Args:
            prompt: Text, or a list of token ids.
            *opts: A `GenerateConfig`, or options such as `with_max_tokens(8)`.
            **settings: That config's fields, such as `max_tokens` (256), `temperature` (0, which
                takes the likeliest token), `top_p` and `seed`; and `cancel`, a `threading.Event`.

        Example:
            >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> text = model.generate("Once upon", max_tokens=8, temperature=0.8, seed=1)
        """
        self.tokenizer()  # without one, only `generate_stream` has anything to give
        return "".join(token.text for token in self.generate_stream(prompt, *opts, **settings))

    def chat(self, messages: Messages, *opts: GenerateOption, **settings: Any) -> str:
        """The assistant's reply to a conversation, through the model's own chat template.

        Args:
            messages: The turns so far, each a `Message` or a dict with `role` and `content`.
            *opts: As for `generate`.
            **settings: As for `generate`, and `template`: a dict of variables for the chat
                template, such as `tools` or `enable_thinking`.

        Example:
            >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> reply = model.chat([{"role": "user", "content": "Name a river."}], max_tokens=8)
        """
        return "".join(token.text for token in self.chat_stream(messages, *opts, **settings))

    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, whose `encode` adds no BOS."""
        return Tokenizer.sharing(self.internal().tokenizer())

    def adapter(self) -> LoRAAdapterInfo:
        """What is known of the current adapter; empty if there is none."""
        return self.info().adapter

    def load_lora(self, path: StrPath) -> LoRAAdapter:
        """Apply a saved adapter in place of the current one. A bad one changes nothing.

        Args:
            path: The adapter's folder or its weight file, from pymlxc, go-mlx, mlx-lm or PEFT.

        Example:
            >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> mlx.new_lora(model, mlx.LoRAConfig(rank=4)).save("adapter")
            >>> model.load_lora("adapter").config.rank
            4
        """
        return load_adapter(self.internal(), path)

    swap_lora = load_lora

    def unload_lora(self) -> None:
        """Take off the current adapter, if there is one."""
        adapter = self.internal().adapter
        if adapter is not None:
            adapter.unload()

    def merge_lora(self, adapter: LoRAAdapter | None = None) -> Model:
        """Add an adapter, by default the current one, to the weights in memory."""
        chosen = self.internal().adapter if adapter is None else concrete_adapter(adapter)
        if chosen is None:
            raise ValueError("the model has no adapter to merge")
        if chosen.model is not self.internal():
            raise ValueError("the adapter belongs to another model")
        chosen.merge()
        return self

    def new_session(self) -> ModelSession:
        """An empty session, which keeps what it has read in the KV cache between calls.

        Example:
            >>> session = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct").new_session()
            >>> session.prefill("Once upon")
            >>> first, second = session.generate(max_tokens=2), session.generate(max_tokens=2)
        """
        return ModelSession(self.internal())

    def new_session_from_kv(self, snapshot: KVSnapshot) -> ModelSession:
        """A session that goes on from a snapshot."""
        session = self.new_session()
        session.restore_kv(snapshot)
        return session

    def train_sft(self, dataset: Any, cfg: SFTConfig | None = None, **keywords: Any) -> SFTResult:
        """Fine-tune on a dataset's replies. The adapter that it trains stays on the model.

        Args:
            dataset: A file, a folder of splits, a data set's name on the Hub, or a list of rows.
            cfg: An `SFTConfig`. Without one, the defaults apply.
            **keywords: Any field of the config, such as `learning_rate` or `save_path`, and the
                `valid`, `events`, `cancel` and `progress` of `pymlxc.train_sft`.

        Example:
            >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> result = model.train_sft("train.jsonl", max_steps=2, save_path="adapter")
            >>> result.steps, len(result.losses)
            (2, 2)
        """
        from pymlxc.api.sft import train_sft

        return train_sft(self.internal(), dataset, cfg, **keywords)

    def run_ssd(self, dataset: Any, cfg: SSDConfig | None = None, **keywords: Any) -> SSDResult:
        """Sample a reply to each prompt, and fine-tune on those; see `pymlxc.run_ssd`."""
        from pymlxc.api.sft.ssd import ModelRunner, run_ssd

        decoder, cancel = self.internal(), keywords.get("cancel")

        def generate_as(encode: Callable[[Decoder, str], list[int]]) -> Callable[..., str]:
            return lambda text, config: self.generate(encode(decoder, text), config, cancel=cancel)

        def train(data: Any, sft: SFTConfig) -> SFTResult:
            # The decoding temperature is lent to the prompts even if there are none.
            temperature = sft.eval_temperature if sft.eval_prompts else 0.0
            return self.train_sft(data, sft, cancel=cancel, eval_temperature=temperature)

        runner = ModelRunner(
            generate=generate_as(encode_plain),
            generate_as_is=generate_as(partial(encode_prompt, add_special_tokens=False)),
            train_sft=train,
            chat=partial(self.chat, cancel=cancel),
        )
        return run_ssd(runner, dataset, cfg, **keywords)


def load_model(model_path: StrPath | None = None, *opts: LoadOption, **settings: Any) -> Model:
    """Load a model to generate with, evaluate or train.

    Args:
        model_path: A folder, a GGUF file, or a Hugging Face name, which is downloaded once.
            Without it, the model is the one that the adapter at `adapter_path` names.
        *opts: go-mlx's form of the settings, such as `with_adapter_path("adapter")`.
        **settings: The fields of `LoadConfig`. `adapter_path` applies a saved adapter, `device`
            is "cpu" or "gpu", and `dtype` is that of the activations.

    Example:
        >>> with mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        ...     model.model_type()
        'llama'
    """
    config = apply_options(LoadConfig(), opts, settings)
    if model_path is None:
        if not config.adapter_path:
            raise TypeError("load_model needs a model's path, or an adapter_path that names one")
        model_path = adapter_base(config.adapter_path)
    native = loading.LoadConfig(
        config.context_length, config.adapter_path, config.device, config.dtype
    )
    return Model(loading.load_internal(model_path, native, config.quantization))


def default_load_config() -> LoadConfig:
    """The whole context, on the default device, without an adapter."""
    return LoadConfig()


def with_context_length(n: int) -> LoadOption:
    """Let generation attend to only the last `n` positions, which bounds its memory."""
    return option(context_length=n)


def with_quantization(bits: int) -> LoadOption:
    """Refuse a model that is quantised to another width."""
    return option(quantization=bits)


def with_device(device: str) -> LoadOption:
    """Run on "cpu" or "gpu"."""
    return option(device=device)


def new_lora(model: BaseModel, cfg: LoRAConfig | None = None) -> LoRAAdapter:
    """Attach a new adapter, which changes nothing until it is trained.

    Args:
        model: A model from `load_model`. An adapter that it has is replaced, with a warning.
        cfg: The adapter's shape. Without it, `LoRAConfig`'s defaults apply.

    Example:
        >>> model = mlx.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> adapter = mlx.new_lora(model, mlx.LoRAConfig(rank=4))
        >>> loss = adapter.step(mlx.Batch([[5, 6, 7]]), [[6, 7, 8]], mlx.new_adamw(1e-4))
        >>> adapter.save("adapter")
    """
    return training_model(model).apply_lora(cfg)


def slice(a: Array, start: int, end: int, axis: int) -> Array:
    """The elements from `start` to `end` along one axis."""
    return mx.slice_axis(a, axis, start, end)
