"""The facts that describe a family."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pymlxc.packs.layers import ExpertsConfig, LayerConfig, attention_layers
from pymlxc.packs.settings import Settings

SLIDING_KEYS = frozenset({"sliding_window", "layer_types"})
BALANCING_KEYS = frozenset({"output_router_logits"})  # adds a loss that balances the experts
_LAYER = re.compile(r"(model\.layers\.\d+\.)?")


class LayerNorms(NamedTuple):
    """The names of the norms around a layer's two blocks; "" for one that it lacks."""

    before_mixer: str = "input_layernorm"
    after_mixer: str = ""
    before_feed: str = "post_attention_layernorm"
    after_feed: str = ""


class ExpertsForm(NamedTuple):
    """What a layer's experts are called, and how transformers saves them.

    The layouts are "apart", with a module for each expert; "joined", with one `gate_up_proj`
    [experts, gate then up, in]; and "interleaved", with one [experts, in, gate and up by turns].
    """

    module: str = "mlp.experts"
    stacks: str = "mlp.switch_mlp"  # mlx-lm's name for the module, which adapters use too
    router: str = "mlp.gate"
    layout: str = "joined"


@dataclass(frozen=True)
class GGUFForm:
    """llama.cpp's version of a family. Export refuses a model that it would run differently."""

    architecture: str
    norm_names: tuple[tuple[str, str], ...] = (("post_attention_layernorm", "ffn_norm"),)
    last_norm: str = "output_norm"
    activation: str = "silu"
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    assumes: tuple[str, ...] = ()  # the optional checks of `check_exportable` that apply
    attention_bias: bool = False
    multipliers: bool = False  # it reads the scales of embeddings, scores, residuals and logits
    sliding_window: bool = False
    plain_sliding_rope: bool = False  # rope scaling does not reach the sliding layers
    rotates_neighbours: bool = False  # where transformers pairs a head's two halves
    tiles_value_heads: bool = False  # the first of each key head, then the second of each
    tunes_yarn: bool = False  # it reads YaRN's magnitude
    rounds_yarn: bool = False  # it passes over `truncate`, also for the family's released models
    rescaled_depth: int = 0  # at this depth it scales queries by hidden_size / heads


@dataclass(frozen=True)
class Family:
    """The facts that a family's config.json leaves unsaid."""

    defaults: Mapping[str, Any]  # transformers' values for absent keys
    features: frozenset[str]  # the optional keys that it acts on; the others are refused
    refused: frozenset[str] = frozenset()  # keys that transformers acts on for it, and we do not
    aliases: tuple[str, ...] = ()  # other values of model_type
    # Where it calls a config key or a module something else than Llama does, by Llama's name.
    own_keys: Mapping[str, str] = field(default_factory=dict)
    own_modules: Mapping[str, str] = field(default_factory=dict)
    read_layers: Callable[[Settings], Sequence[LayerConfig]] = attention_layers
    read_experts: Callable[[Settings], ExpertsConfig | None] = lambda _: None
    experts: ExpertsForm = ExpertsForm()  # noqa: RUF009
    default_targets: tuple[str, ...] = ("q_proj", "v_proj")  # of an adapter that names none
    gguf: GGUFForm | None = None
    renamed_by_mlx_lm: bool = False  # fusing and merging restore transformers' tensor names
    nested_types: tuple[str, ...] = ()  # model types that mlx-lm treats as multimodal even if flat
    qkv_bias: bool = False
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False  # one norm over all heads, where others have one for each
    value_norm: bool = False
    joined_projections: bool = False  # qkv_proj and gate_up_proj
    attention_sinks: bool = False
    partial_rotary: bool = False  # it acts on partial_rotary_factor
    output_gate: bool = False  # each head of q_proj has a second half, which gates its output
    norms: LayerNorms = LayerNorms()  # noqa: RUF009
    norm_offset: float = 0.0  # added to stored norm weights
    scaled_embeddings: bool = False  # multiplied by the square root of their width
    layer_scalars: bool = False

    def module(self, usual: str) -> str:
        """Its name for a module such as `model.norm` or `model.layers.0.mlp.up_proj`."""
        part = _LAYER.sub("", usual, 1)
        return usual.removesuffix(part) + self.own_modules.get(part, part)

    def is_nested(self, raw: Mapping[str, Any]) -> bool:
        """Whether other libraries put the layers of this config under `language_model`."""
        return bool(raw.get("text_config")) or raw.get("model_type") in self.nested_types

    def respelled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A config, in which its own keys override the usual ones."""
        own = {usual: values.get(key) for usual, key in self.own_keys.items()}
        return {**values, **{key: value for key, value in own.items() if value is not None}}
