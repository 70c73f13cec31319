"""GGUF files of tiny models, and changed copies of them."""

import gguf
import numpy as np

import pymlxc
from support import packs, tiny

_LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
CASES = {
    "llama": ("llama", {}),
    "llama 3 rope": ("llama", {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 32}}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 256}),
    "qwen2": ("qwen2", {"vocab_size": 320, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3 yarn": ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3", {"query_pre_attn_scalar": 8, "rope_local_base_freq": 100}),
    "gemma3 linear rope": ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8}}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "ministral3": ("ministral3", {}),
    "granite": ("granite", {}),
    "olmo3": ("olmo3", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}),
    "phi3": ("phi3", {}),
    "phi3 longrope": (
        "phi3",
        {"rope_scaling": tiny.LONGROPE, "original_max_position_embeddings": 256},
    ),
    "qwen3_next": ("qwen3_next", {"mlp_only_layers": []}),
    "lfm2": ("lfm2", {}),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0}),
}


def make_model(folder, architecture, config, dtype="bfloat16"):
    """A pack with its family's kind of vocabulary."""
    model = tiny.make_model(folder, architecture, dtype, **config)
    if architecture in ("mistral", "gemma2", "gemma3"):
        packs.write_piece_tokenizer(model, add_space=architecture == "mistral")
    return model


def export(model, format="f16"):
    """The model's GGUF file, alone in a folder."""
    out = model.parent / f"{model.name}-{format}"
    pymlxc.quantize_model_pack_to_gguf(model_path=model, output_path=out, format=format)
    for path in out.iterdir():
        if path.is_file() and path.suffix != ".gguf":
            path.unlink()
    return out / "model.gguf"


def rewritten(source, target, keys=(), tensors=(), **splitting):
    """A copy by the gguf package, with other keys and (data, type) tensors. None removes one."""
    reader, keys = gguf.GGUFReader(source), dict(keys)
    own = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    architecture = keys.pop("general.architecture", own.pop("general.architecture").contents())
    target.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(target, architecture, **splitting)
    for name, field in own.items():
        if name not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType
            writer.add_key_value(
                name, value, kind.UINT32 if type(value) is int else kind.get_type(value)
            )
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, tensor in (stored | dict(tensors)).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def split_inputs(file, target, kinds=("F16", "F16")):
    """A Qwen3-Next file as llama.cpp's converter writes it: q, k and v, and then z apart."""
    reader, tensors = gguf.GGUFReader(file), {}
    heads, size = (
        reader.fields[f"qwen3next.ssm.{key}"].contents() for key in ("group_count", "state_size")
    )
    for tensor in (each for each in reader.tensors if each.name.endswith("ssm_in.weight")):
        width = tensor.data.shape[1]
        groups = tensor.data.astype(np.float32).reshape(heads, -1, width)
        parts = np.split(groups, [size, 2 * size, size + groups.shape[1] // 2], axis=1)
        q, k, v, z = (part.reshape(-1, width) for part in parts)
        tensors[tensor.name] = None
        halves = zip(("attn_qkv", "attn_gate"), (np.vstack([q, k, v]), z), kinds, strict=True)
        for name, values, kind in halves:
            kind = gguf.GGMLQuantizationType[kind]
            tensors[tensor.name.replace("ssm_in", name)] = gguf.quantize(values, kind), kind
    return rewritten(file, target, tensors=tensors)


def with_phi_tokens(model):
    """Give a pack Phi-3's kind of tokenizer, whose added tokens drop the white space after them."""
    packs.write_piece_tokenizer(model, add_space=False, more=["<|endoftext|>"])
    added = packs.read_json(model / "tokenizer.json")["added_tokens"]
    added = [each | {"rstrip": each["content"] in ("</s>", "<end_of_turn>")} for each in added]
    tiny.edit_json(model / "tokenizer.json", added_tokens=added)
    return model


def gemma4(folder, case):
    """A pack and its file, which we cannot export: the gguf package's names on a Gemma 3 file."""
    pack = packs.write_piece_tokenizer(tiny.make_model(folder / "m", case), add_space=False)
    base = export(make_model(folder / "base", "gemma3", {}))
    config, weights = packs.read_json(pack / "config.json"), packs.load_pack(pack)
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    layers, sizes = range(len(slides)), {"": config["global_head_dim"], "_swa": config["head_dim"]}
    keys = {
        "block_count": len(slides),
        "context_length": 2048,
        "embedding_length": config["hidden_size"],
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "feed_forward_length": [
            len(weights[f"model.layers.{i}.mlp.up_proj.weight"]) for i in layers
        ],
        "final_logit_softcapping": float(config["final_logit_softcapping"]),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": [
            2 if s or not config.get("attention_k_eq_v") else 1 for s in slides
        ],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.shared_kv_layers": config.get("num_kv_shared_layers", 0),
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key + end: size for end, size in sizes.items()}
    if "num_experts" in config:
        keys |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
    keys = {f"gemma4.{key}": value for key, value in keys.items()}
    merges = packs.read_json(pack / "tokenizer.json")["model"]["merges"]
    keys |= {"general.architecture": "gemma4", "tokenizer.ggml.model": "gemma4"}
    keys |= {
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.pre": None,
    }

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, len(slides))
    scales = {"scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}
    tensors = {tensor.name: None for tensor in gguf.GGUFReader(base).tensors}
    turning = sizes[""] // 8
    factors = np.array([1] * turning + [1e30] * 3 * turning, np.float32)
    tensors["rope_freqs.weight"] = factors, gguf.GGMLQuantizationType.F32
    for name, values in weights.items():
        if scale := scales.get(name.rpartition(".")[2]):
            theirs = f"blk.{name.split('.')[2]}.{scale}"
        else:
            theirs = names.get_name(name.removesuffix(".weight")) + ".weight"
        tensors[theirs] = values, gguf.GGMLQuantizationType.F32
    return pack, rewritten(base, folder / "gemma4.gguf", keys, tensors)


def logits(model, ids=tuple(range(5, 45)), **options):
    """The logits at every position."""
    net = pymlxc.training_model(pymlxc.load_model(model, dtype="float32", **options))
    return np.asarray(net.forward(pymlxc.from_values(ids, 1, len(ids))).numpy()[0])
