"""Adapters, shards and tokenizers for tests of files on disk, written without pymlxc."""

import json
import re

import numpy as np

from support import tiny

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def load_pack(folder):
    """All of a folder's tensors as NumPy arrays."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: values for file in files for name, values in tiny.load_weights(file).items()}


def stored_dtypes(folder):
    """Each tensor's dtype as safetensors names it."""
    dtypes = {}
    for file in folder.glob("*.safetensors"):
        data = file.read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        dtypes |= {name: entry["dtype"] for name, entry in header.items() if "dtype" in entry}
    return dtypes


def read_json(path):
    return json.loads(path.read_text())


def dequantized(tensors, layer, bits=4):
    """A layer in MLX's affine format as float32: scale * code + bias, lowest bits first."""
    words, scales = tensors[f"{layer}.weight"], tensors[f"{layer}.scales"]
    codes = (words[..., None] >> np.arange(0, 32, bits, dtype=np.uint32)) & (2**bits - 1)
    groups = codes.reshape(*scales.shape, -1).astype(np.float32)
    values = groups * scales[..., None] + tensors[f"{layer}.biases"][..., None]
    return values.reshape(*scales.shape[:-1], -1)


def shard(folder, count=3, dtype="float32"):
    """Split a model's one weight file into shards with an index."""
    tensors = load_pack(folder)
    (folder / "model.safetensors").unlink()
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    weight_map = {name: names[i % count] for i, name in enumerate(tensors)}
    for file in names:
        mine = {name: tensors[name] for name in tensors if weight_map[name] == file}
        tiny.save_weights(folder / file, mine, dtype)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def random_pairs(model, targets=("q_proj", "v_proj"), rank=4, deviation=0.1, seed=1):
    """A [rank, in] and a non-zero B [out, rank] for the matching layers of a dense model."""
    rng, pairs = np.random.default_rng(seed), {}
    for name, weight in sorted(load_pack(model).items()):
        key = name.removesuffix(".weight")
        if re.match(r"model\.layers\.", key) and key.endswith(tuple(targets)) and weight.ndim == 2:
            outputs, inputs = weight.shape
            a = rng.standard_normal((rank, inputs), np.float32)
            b = rng.standard_normal((outputs, rank), np.float32)
            pairs[key] = deviation * a, deviation * b
    return pairs


def save_adapter(folder, pairs, format="go-mlx", alpha=8, dtype="float32", **config):
    """Write pairs in a format's own layout; `config` adds to or replaces its config's keys."""
    rank = next(iter(pairs.values()))[0].shape[0]
    file, pattern, settings = {
        "go-mlx": ("adapter", "{}.lora_{}", {"rank": rank, "alpha": alpha}),
        "mlx-lm": (
            "adapters",
            "{}.lora_{}",
            {"num_layers": 2, "lora_parameters": {"rank": rank, "scale": alpha / rank}},
        ),
        "peft": (
            "adapter_model",
            "base_model.model.{}.lora_{}.weight",
            {"peft_type": "LORA", "r": rank, "lora_alpha": alpha},
        ),
    }[format]
    tensors = {
        pattern.format(key, half): np.ascontiguousarray(m.T if format == "mlx-lm" else m)
        for key, pair in pairs.items()
        for half, m in zip("AB" if format == "peft" else "ab", pair, strict=True)
    }
    folder.mkdir(parents=True, exist_ok=True)
    tiny.save_weights(folder / f"{file}.safetensors", tensors, dtype)
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))
    return folder


def updates(weights):
    """scale * B @ A for each layer of an AdapterWeights."""
    return {
        key: weights.scales[key] * (b.numpy() @ a.numpy()) for key, (a, b) in weights.pairs.items()
    }


def write_piece_tokenizer(folder, add_space, more=()):
    """A SentencePiece-style BPE with byte fallback: Mistral's kind if `add_space`, else Gemma's."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    merges = [("▁", "a"), ("▁", "b"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("a", "t")]
    specials = ["<unk>", "<s>", "</s>", "<end_of_turn>"]
    pieces = [*"▁abthe", *("".join(pair) for pair in merges)]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens([*specials, *more])
    reading = [normalizers.Prepend("▁")] * add_space + [normalizers.Replace(" ", "▁")]
    writing = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Sequence(reading)
    tokenizer.decoder = decoders.Sequence(writing + [decoders.Strip(" ", 1, 0)] * add_space)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": "{{ bos_token }}{% for m in messages %}"
        "{{ m.role }}: {{ m.content }}<end_of_turn>\n{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
