"""Tiny random model packs, written without pymlxc so that they can judge it."""

import json
from pathlib import Path

import numpy as np
import safetensors

from support.tiny_weights import HYBRIDS as HYBRIDS, random_weights

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gemma4", "gemma4_moe")
# Those that differ from one above in a few facts, which fewer tests need to go through.
KIN = (
    "qwen3_moe",
    "gemma4_unified",
    "ministral3",
    "phi3",
    "smollm3",
    "olmo3",
    "granite",
    "gpt_oss",
)
LONGROPE = {"type": "longrope", "short_factor": [1, 1.5, 2] * 2, "long_factor": [3, 5, 9] * 2}
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
END_OF_TURN = 2
VOCAB_SIZE = 288
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# 29 merges, which fill the vocabulary after the special tokens and the 256 bytes.
_MERGES = (
    "Ġ t,h e,Ġt he,i n,e r,a n,o n,r e,Ġ a,e n,a t,e s,o r,i s,i t,Ġ s,Ġ w,Ġ o,Ġ b,Ġ c,a l,a r,"
    "o u,u s,us er,s s,an t,Ġ is,Ġo f"
)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": END_OF_TURN,
    "pad_token_id": 0,
}
_UNTIED = {"hidden_act": "silu", "rope_theta": 10000.0, "tie_word_embeddings": False}
_GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 32,
    "sliding_window": 4,
    "tie_word_embeddings": True,
}
_GEMMA4 = {
    **_GEMMA,
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}
_DELTA = {
    **_UNTIED,
    "head_dim": 32,
    "num_hidden_layers": 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
}
_DELTA_MOE = {
    **_DELTA,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_CONFIGS = {
    "qwen3_5": {**_DELTA, "model_type": "qwen3_5_text"},
    "qwen3_5_moe": {**_DELTA_MOE, "model_type": "qwen3_5_moe_text"},
    "qwen3_next": {
        **_DELTA_MOE,
        "mlp_only_layers": [0],
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.25,
    },
    "lfm2": {
        "tie_word_embeddings": True,
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "norm_eps": 1e-4,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 64,
    },
    "llama": {**_UNTIED, "architectures": ["LlamaForCausalLM"]},
    "mistral": {**_UNTIED, "architectures": ["MistralForCausalLM"], "sliding_window": 4},
    "qwen2": {**_UNTIED, "architectures": ["Qwen2ForCausalLM"]},
    "qwen3": {**_UNTIED, "architectures": ["Qwen3ForCausalLM"], "head_dim": 32},
    "gemma2": {
        **_GEMMA,
        "architectures": ["Gemma2ForCausalLM"],
        "rope_theta": 10000.0,
        "query_pre_attn_scalar": 32,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "gemma3": {
        **_GEMMA,
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 32,
        "sliding_window_pattern": 2,
    },
    # As the small released models: per-layer inputs, and final layers that share keys and values.
    "gemma4": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "hidden_size_per_layer_input": 64,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    # As the large ones: experts, and global layers whose keys serve as their values.
    "gemma4_moe": {
        **_GEMMA4,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gemma4_unified": {
        **_GEMMA4,
        "model_type": "gemma4_unified_text",
        "architectures": ["Gemma4UnifiedForCausalLM"],
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "qwen3_moe": {
        **_UNTIED,
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    "ministral3": {
        **_UNTIED,
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 256.0,
            "original_max_position_embeddings": 8,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "gpt_oss": {
        **_UNTIED,
        "head_dim": 32,
        "attention_bias": True,
        "sliding_window": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "phi3": {**_UNTIED, "partial_rotary_factor": 0.75},
    "smollm3": {**_UNTIED, "no_rope_layer_interval": 2},
    "olmo3": {
        **_UNTIED,
        "rope_theta": 5e5,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "granite": {
        **_UNTIED,
        "attention_bias": False,
        "mlp_bias": False,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 0.7,
    },
}


def make_config(architecture="llama", **overrides):
    """The config.json of a tiny model, as a dict."""
    return {"model_type": architecture, **_COMMON, **_CONFIGS[architecture], **overrides}


def make_model(folder, architecture="llama", dtype="float32", seed=0, tokenizer=True, **overrides):
    """Write a random pack that transformers and mlx-lm load too, and return its folder.

    `architecture` is in ARCHITECTURES, KIN or HYBRIDS, and `overrides` are keys of config.json.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = make_config(architecture, torch_dtype=dtype, **overrides)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_weights(folder / "model.safetensors", random_weights(architecture, config, seed), dtype)
    if tokenizer:
        write_tokenizer(folder)
    return folder


def edit_json(path, remove=(), **changes):
    """Change keys of a JSON file in place."""
    content = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: content[key] for key in content if key not in remove}))


def save_weights(path, tensors, dtype="float32"):
    """Write NumPy arrays as safetensors, the floating ones rounded to `dtype`."""
    codes = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint32": "U32"}
    codes["uint8"] = "U8"
    header, blocks, offset = {"__metadata__": {"format": "pt"}}, [], 0
    for name, values in tensors.items():
        stored = dtype if values.dtype.kind == "f" else values.dtype.name
        block = (
            _bfloat16_bits(values) if stored == "bfloat16" else values.astype(stored)
        ).tobytes()
        span = [offset, offset + len(block)]
        header[name] = {"dtype": codes[stored], "shape": values.shape, "data_offsets": span}
        blocks.append(block)
        offset += len(block)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *blocks]))


def load_weights(path):
    """Read a safetensors file as NumPy arrays, the 16-bit floats widened to float32."""
    tensors = {}
    # The library's order differs from run to run, and so would seeded draws that follow it.
    for name, entry in sorted(safetensors.deserialize(Path(path).read_bytes())):
        if entry["dtype"] == "BF16":
            values = (np.frombuffer(entry["data"], np.uint16).astype(np.uint32) << 16).view("f4")
        elif entry["dtype"] == "F16":
            values = np.frombuffer(entry["data"], np.float16).astype(np.float32)
        else:
            values = np.frombuffer(
                entry["data"], {"F32": "f4", "U32": "u4", "U8": "u1"}[entry["dtype"]]
            )
        tensors[name] = values.reshape(entry["shape"]).copy()
    return tensors


def write_tokenizer(folder):
    """Write a byte-level BPE tokenizer of VOCAB_SIZE tokens with a ChatML template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [tuple(pair.split()) for pair in _MERGES.split(",")]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*SPECIAL_TOKENS, *alphabet, *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _bfloat16_bits(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
