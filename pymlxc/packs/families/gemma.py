"""Gemma 2 and 3, whose layers have four norms and mostly a sliding window."""

from functools import partial

from pymlxc.packs.families.family import SLIDING_KEYS, Family, GGUFForm, LayerNorms

FEATURES = SLIDING_KEYS | {"attention_bias", "final_logit_softcapping"}
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "query_pre_attn_scalar": 256,
}
NORMS = LayerNorms(
    after_mixer="post_attention_layernorm",
    before_feed="pre_feedforward_layernorm",
    after_feed="post_feedforward_layernorm",
)
_GEMMA2 = {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "sliding_window_pattern": 2,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_NORM_NAMES = (
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
)
_family = partial(Family, norms=NORMS, norm_offset=1.0, scaled_embeddings=True)
_gguf = partial(GGUFForm, norm_names=_NORM_NAMES, activation="gelu_tanh", sliding_window=True)

# llama.cpp takes a Gemma of 46 or 62 layers for the 27B model.
FAMILIES = {
    "gemma2": _family(
        DEFAULTS | _GEMMA2,
        FEATURES | {"query_pre_attn_scalar", "attn_logit_softcapping"},
        gguf=_gguf("gemma2", assumes=("soft-capping", "tie_word_embeddings"), rescaled_depth=46),
    ),
    "gemma3": _family(
        DEFAULTS | {"vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        FEATURES | {"query_pre_attn_scalar", "rope_local_base_freq"},
        aliases=("gemma3_text",),
        gguf=_gguf("gemma3", plain_sliding_rope=True, rescaled_depth=62),
        qk_norm=True,
    ),
}
