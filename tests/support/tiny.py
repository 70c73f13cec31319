"""Tiny random model packs, written without pymlxc so that they can judge it."""

import json
from pathlib import Path

import numpy as np
import safetensors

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
# Those in which some layers keep a running state in place of keys and values.
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2")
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
    weights = (_HybridWeights if architecture in HYBRIDS else _RandomWeights)(config, seed).tensors
    save_weights(folder / "model.safetensors", weights, dtype)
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


class _RandomWeights:
    """Weights scaled so that every part of the model moves the logits."""

    def __init__(self, config, seed):
        self.config, self.rng, self.tensors = config, np.random.default_rng(seed), {}
        self.family = config["model_type"].removesuffix("_text").removesuffix("_unified")
        self.hidden = config["hidden_size"]
        self.per_layer = config.get("hidden_size_per_layer_input", 0)
        vocab, layers = config["vocab_size"], config["num_hidden_layers"]
        self.linear("model.embed_tokens", vocab, self.hidden)
        self.norm("model.norm", self.hidden)
        if not config["tie_word_embeddings"]:
            self.linear("lm_head", vocab, self.hidden)
        if self.per_layer:
            self.linear("model.embed_tokens_per_layer", vocab, layers * self.per_layer)
            self.linear("model.per_layer_model_projection", layers * self.per_layer, self.hidden)
            self.norm("model.per_layer_projection_norm", self.per_layer)
        for index in range(layers):
            shared = index >= layers - config.get("num_kv_shared_layers", 0)
            self.attention(f"model.layers.{index}.self_attn", index, shared)
            self.feed_forward(f"model.layers.{index}.mlp", index, shared)
            self.rest_of_layer(f"model.layers.{index}")

    def draw(self, name, shape, deviation, mean=0.0):
        self.tensors[name] = mean + deviation * self.rng.standard_normal(shape, np.float32)

    def linear(self, name, outputs, inputs, bias=False):
        self.draw(f"{name}.weight", (outputs, inputs), inputs**-0.5)
        if bias:
            self.draw(f"{name}.bias", (outputs,), 0.1)

    def norm(self, name, size, gain=1.0):
        stored_less_one = self.family in ("gemma2", "gemma3", *HYBRIDS[:3])
        self.draw(f"{name}.weight", (size,), 0.1, gain - stored_less_one)

    def attention(self, name, index, shared):
        config = self.config
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        size, keys_are_values = config.get("head_dim") or self.hidden // heads, False
        if self.family == "gemma4" and config["layer_types"][index] == "full_attention":
            size, keys_are_values = config["global_head_dim"], config.get("attention_k_eq_v")
            kv_heads = config["num_global_key_value_heads"] if keys_are_values else kv_heads
        output_bias = config.get("attention_bias", False)
        bias = output_bias or self.family == "qwen2"
        if self.family == "phi3":
            self.linear(f"{name}.qkv_proj", (heads + 2 * kv_heads) * size, self.hidden)
            self.linear(f"{name}.o_proj", self.hidden, heads * size)
            return
        if self.family == "gpt_oss":
            self.draw(f"{name}.sinks", (heads,), 2.0)
        if self.family == "olmo3":
            self.norm(f"{name}.q_norm", heads * size)
            self.norm(f"{name}.k_norm", kv_heads * size)
        self.linear(f"{name}.q_proj", heads * size, self.hidden, bias)
        self.linear(f"{name}.o_proj", self.hidden, heads * size, output_bias)
        if not shared:
            for part in "k" if keys_are_values else "kv":
                self.linear(f"{name}.{part}_proj", kv_heads * size, self.hidden, bias)
        if self.family in ("qwen3", "qwen3_moe", "gemma3", "gemma4"):
            for part in "q" if shared else "qk":
                # Gemma 4 leaves the scaling of scores to these norms.
                self.norm(f"{name}.{part}_norm", size, 0.5 if self.family == "gemma4" else 1.0)

    def feed_forward(self, name, index, shared):
        config, hidden = self.config, self.hidden
        inner = config["intermediate_size"] * (2 if shared and config["use_double_wide_mlp"] else 1)
        bias, mlps = config.get("mlp_bias", False), [name]
        if (
            self.family.startswith("qwen")
            and "num_experts" in config
            and index not in config.get("mlp_only_layers", ())
        ):
            self.linear(f"{name}.gate", config["num_experts"], hidden)
            inner = config["moe_intermediate_size"]
            mlps = [f"{name}.experts.{expert}" for expert in range(config["num_experts"])]
            if config.get("shared_expert_intermediate_size"):
                self.linear(f"{name}.shared_expert_gate", 1, hidden)
                mlps.append(f"{name}.shared_expert")
        if self.family == "gpt_oss":
            count, mlps = config["num_local_experts"], []
            self.linear(f"{name}.router", count, hidden, bias=True)
            for part, shape in {"gate_up": (hidden, 2 * inner), "down": (inner, hidden)}.items():
                self.draw(f"{name}.experts.{part}_proj", (count, *shape), shape[0] ** -0.5)
                self.draw(f"{name}.experts.{part}_proj_bias", (count, shape[1]), 0.1)
        for mlp in mlps:
            if self.family == "phi3":
                self.linear(f"{mlp}.gate_up_proj", 2 * inner, hidden)
            else:
                self.linear(f"{mlp}.gate_proj", inner, hidden, bias)
                self.linear(f"{mlp}.up_proj", inner, hidden, bias)
            self.linear(f"{mlp}.down_proj", hidden, inner, bias)

    def rest_of_layer(self, name):
        config, hidden = self.config, self.hidden
        norms = ["input_layernorm", "post_attention_layernorm"]
        if self.family == "olmo3":
            norms[0] = "post_feedforward_layernorm"
        if self.family.startswith("gemma"):
            norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        if self.family == "gemma4":
            self.draw(f"{name}.layer_scalar", (1,), 0.1, 0.8)
        if self.per_layer:
            self.linear(f"{name}.per_layer_input_gate", self.per_layer, hidden)
            self.linear(f"{name}.per_layer_projection", hidden, self.per_layer)
            norms.append("post_per_layer_input_norm")
        if config.get("enable_moe_block"):
            count, inner = config["num_experts"], config["moe_intermediate_size"]
            self.linear(f"{name}.router.proj", count, hidden)
            self.draw(f"{name}.router.scale", (hidden,), 1.0, hidden**0.5)
            self.draw(f"{name}.router.per_expert_scale", (count,), 0.2, 1.0)
            self.draw(f"{name}.experts.gate_up_proj", (count, 2 * inner, hidden), hidden**-0.5)
            self.draw(f"{name}.experts.down_proj", (count, hidden, inner), inner**-0.5)
            norms += [f"post_feedforward_layernorm_{branch}" for branch in (1, 2)]
            norms.append("pre_feedforward_layernorm_2")
        for norm in norms:
            self.norm(f"{name}.{norm}", hidden)


class _HybridWeights(_RandomWeights):
    LFM2_NAMES = (
        "model.norm=model.embedding_norm input_layernorm=operator_norm o_proj=out_proj "
        "post_attention_layernorm=ffn_norm q_norm=q_layernorm k_norm=k_layernorm "
        "mlp.gate_proj=feed_forward.w1 mlp.down_proj=feed_forward.w2 mlp.up_proj=feed_forward.w3"
    )

    def draw(self, name, *how):
        for pair in self.LFM2_NAMES.split() if self.family == "lfm2" else ():
            name = name.replace(*pair.split("="))
        super().draw(name, *how)

    def attention(self, name, index, shared):
        config, layer = self.config, name.removesuffix(".self_attn")
        if "layer_types" in config:
            attends = config["layer_types"][index] == "full_attention"
        elif self.family == "lfm2":
            attends = index in config["full_attn_idxs"]
        else:
            attends = (index + 1) % config["full_attention_interval"] == 0
        if not attends:
            (self.short_conv if self.family == "lfm2" else self.delta_net)(layer)
            return
        super().attention(name, index, shared)
        size = config.get("head_dim") or self.hidden // config["num_attention_heads"]
        for part in "qk":
            self.norm(f"{name}.{part}_norm", size)
        if self.family != "lfm2":  # Each head has a gate too.
            width = 2 * size * config["num_attention_heads"]
            self.linear(f"{name}.q_proj", width, self.hidden, config.get("attention_bias"))

    def short_conv(self, layer):
        hidden, bias = self.hidden, self.config["conv_bias"]
        self.linear(f"{layer}.conv.in_proj", 3 * hidden, hidden, bias)
        self.linear(f"{layer}.conv.out_proj", hidden, hidden, bias)
        self.draw(f"{layer}.conv.conv.weight", (hidden, 1, self.config["conv_L_cache"]), 0.5)
        if bias:
            self.draw(f"{layer}.conv.conv.bias", (hidden,), 0.1)

    def delta_net(self, layer):
        config, name = self.config, f"{layer}.linear_attn"
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        widths = {"qkv": channels, "z": heads * size, "b": heads, "a": heads}
        if self.family == "qwen3_next":
            widths = {"qkvz": channels + heads * size, "ba": 2 * heads}
        for part, width in widths.items():
            self.linear(f"{name}.in_proj_{part}", width, self.hidden)
        self.linear(f"{name}.out_proj", self.hidden, heads * size)
        self.draw(f"{name}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"]), 0.5)
        # From a head that remembers hundreds of tokens to one that remembers about one.
        self.draw(f"{name}.A_log", (heads,), 0.1, np.linspace(-6, 0, heads, dtype=np.float32))
        self.draw(f"{name}.dt_bias", (heads,), 0.5)
        self.draw(f"{name}.norm.weight", (size,), 0.1, 1.0)
