"""The random tensors of each tiny model, under the names that transformers gives them."""

import numpy as np

# Those in which some layers keep a running state in place of keys and values.
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2")


def random_weights(architecture, config, seed):
    return (_HybridWeights if architecture in HYBRIDS else _RandomWeights)(config, seed).tensors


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
