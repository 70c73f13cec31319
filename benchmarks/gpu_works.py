"""The five works of `gpu_table.py`, and their models. Each adapts every projection, at rank 16."""

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import workloads

import pymlxc as mlx
from pymlxc.common.atomic import atomic_folder
from pymlxc.core.tensorfile import TensorSpec, write_tensors

RANK = 16
_1B = workloads.LLAMA_1B | {
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}
_8B = _1B | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
CONFIGS = {"1b": _1B, "8b": _8B | {"tie_word_embeddings": False}}
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


class Work(NamedTuple):
    model: str
    batch_size: int
    steps: int  # In an epoch.
    length: int  # 0 is chats of 64 to 1,024 tokens.
    checkpointed: bool = False
    four_bit: bool = False

    def config(self, tiny: bool) -> dict[str, Any]:
        return CONFIGS[self.model] | (_TINY if tiny else {})

    def rows(self, tiny: bool) -> list[workloads.Row]:
        count, words = (
            self.batch_size * (1 if tiny else self.steps),
            self.config(tiny)["vocab_size"],
        )
        if not self.length:
            return workloads.mixed_chats(count, words)
        return workloads.random_rows([32 if tiny else self.length] * count, [1] * count, words)

    def pack(self, folder: Path, tiny: bool, four_bit: bool = False) -> Path:
        """The model, which is written unless an earlier run left it in `folder`."""
        dense = folder / (self.model + "-tiny" * tiny)
        if not dense.exists():
            _write_model(dense, self.config(tiny))
        codes = dense.with_name(f"{dense.name}-4bit")
        if four_bit and not codes.exists():
            mlx.quantize_model_pack(model_path=dense, output_path=codes, bits=4)
        return codes if four_bit else dense


WORKS = {
    "all": Work("1b", 4, 10, 1024),
    "chats": Work("1b", 4, 24, 0),
    "long": Work("1b", 1, 1, 32768, checkpointed=True),
    "8b": Work("8b", 2, 3, 2048, checkpointed=True),
    "qlora": Work("8b", 2, 3, 2048, checkpointed=True, four_bit=True),
}


@functools.cache
def adapter(model: Path, format: str, folder: Path) -> Path:
    return workloads.adapter(model, format, folder / f"{model.name}-{format}", ("_proj",), RANK)


def _write_model(pack: Path, config: dict[str, Any]) -> None:
    """Random weights, a tensor at a time, and the tokenizer that Unsloth insists on."""
    hidden, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer: workloads.Shapes = {"mlp.down_proj": (hidden, inner), "input_layernorm": (hidden,)}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    layer |= {f"self_attn.{n}_proj": (hidden if n in "qo" else keys, hidden) for n in "qkvo"}
    layer["post_attention_layernorm"] = (hidden,)
    shapes: workloads.Shapes = {"model.embed_tokens": (words, hidden), "model.norm": (hidden,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (words, hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    specs = {f"{name}.weight": TensorSpec(mlx.DTYPE_BFLOAT16, s) for name, s in shapes.items()}

    @functools.cache
    def drawn(name: str) -> mlx.Array:
        dtype, shape = specs[name].dtype, specs[name].shape
        return (mlx.random_normal(0, 0.02, shape) if shape[1:] else mlx.ones(shape)).astype(dtype)

    def produce(name: str) -> mlx.Array:
        """All layers get the first one's values, since fetching them from a GPU takes minutes."""
        return drawn(re.sub(r"\d+", "0", name))

    vocabulary = [*_SPECIAL.values(), *(f"w{index}" for index in range(len(_SPECIAL), words))]
    by_word = tokenizers.models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "<unk>")
    mlx.seed(0)
    with atomic_folder(pack) as staging:
        with (staging / "model.safetensors").open("wb") as stream:
            write_tensors(stream, specs, produce, {"format": "pt"})
        tokenizers.Tokenizer(by_word).save(str(staging / "tokenizer.json"))
        settings = _SPECIAL | {"tokenizer_class": "PreTrainedTokenizerFast"}
        (staging / "tokenizer_config.json").write_text(json.dumps(settings))
        (staging / "config.json").write_text(json.dumps(config))
