"""LFM2, in which most layers have a short convolution in place of attention."""

from pymlxc.packs.families.family import Family, GGUFForm, LayerNorms
from pymlxc.packs.layers import LayerConfig, hybrid_layers
from pymlxc.packs.recurrence import RecurrenceConfig
from pymlxc.packs.settings import Settings


def _layers(text: Settings) -> list[LayerConfig]:
    sizes = RecurrenceConfig(text.integer("conv_L_cache", minimum=2), text.flag("conv_bias"))
    full = None if text.get("full_attn_idxs") is None else text.integers("full_attn_idxs")
    text = text.changed(intermediate_size=_mlp_width(text))
    return hybrid_layers(text, "conv", sizes, lambda index: full is None or index in full)


def _mlp_width(text: Settings) -> int:
    width = text.integer("intermediate_size")
    if not text.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if text.get("block_ffn_dim_multiplier") is None:
        return width
    width = int(text.positive("block_ffn_dim_multiplier") * width)
    return width + -width % text.integer("block_multiple_of")


FAMILIES = {
    "lfm2": Family(
        {
            "vocab_size": 65536,
            "hidden_size": 2560,
            "intermediate_size": 12288,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 128000,
            "norm_eps": 1e-5,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
            "conv_L_cache": 3,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
        },
        frozenset(),
        read_layers=_layers,
        own_keys={
            "rms_norm_eps": "norm_eps",
            "tie_word_embeddings": "tie_embedding",
            "intermediate_size": "block_ff_dim",
        },
        own_modules={
            "model.norm": "model.embedding_norm",
            "self_attn.o_proj": "self_attn.out_proj",
            "self_attn.q_norm": "self_attn.q_layernorm",
            "self_attn.k_norm": "self_attn.k_layernorm",
            "mlp.gate_proj": "feed_forward.w1",
            "mlp.down_proj": "feed_forward.w2",
            "mlp.up_proj": "feed_forward.w3",
        },
        default_targets=("q_proj", "v_proj", "in_proj"),
        gguf=GGUFForm(
            "lfm2", (("ffn_norm", "ffn_norm"),), last_norm="token_embd_norm", assumes=("head_dim",)
        ),
        norms=LayerNorms(before_mixer="operator_norm", before_feed="ffn_norm"),
        qk_norm=True,
    )
}
