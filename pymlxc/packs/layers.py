"""A decoder's layers, and how most families state them in config.json."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pymlxc.packs.recurrence import RecurrenceConfig
from pymlxc.packs.rope import ORIGINAL_LENGTH, PARTIAL, RopeConfig, parse_rope
from pymlxc.packs.settings import Settings

MAX_LAYERS = 4096
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class ExpertsConfig:
    """A mixture of `count` gated MLPs, of which each token uses `top_k`."""

    count: int
    top_k: int
    intermediate_size: int
    normalised: bool = True  # the chosen experts' shares add up to 1
    shared_size: int = 0  # the width of a gated MLP that every token uses as well
    bias: bool = False  # in the router and the experts
    clamp: tuple[float, float] | None = None  # the limit and sharpness of gpt-oss's activation


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from one decoder layer to the next."""

    head_dim: int
    num_kv_heads: int
    intermediate_size: int
    window: int  # positions that a query sees, itself included; 0 for all
    rope: RopeConfig
    rotates: bool = True  # without, only the order of attention tells positions apart
    query_growth: tuple[float, int] | None = None  # (b, n): times 1 + b ln(1 + position // n)
    keys_are_values: bool = False  # no v_proj: k_proj's output serves as both
    kv_source: int | None = None  # an earlier layer whose keys and values this one reads
    mixer: str = "attention"  # the kind of block that passes information between positions
    recurrence: RecurrenceConfig | None = None  # that block's sizes, unless it is attention
    feed_forward: str = "mlp"  # or "experts", or "mlp_and_experts" for the two side by side


def read_experts(
    text: Settings,
    count: str = "num_experts",
    top_k: str = "num_experts_per_tok",
    width: str = "moe_intermediate_size",
) -> ExpertsConfig:
    """A mixture, given the keys that hold its sizes."""
    experts = ExpertsConfig(text.integer(count), text.integer(top_k), text.integer(width))
    if experts.top_k > experts.count:
        raise text.unsupported(top_k, f"there are only {experts.count} experts")
    return experts


def attention_layers(text: Settings) -> list[LayerConfig]:
    """Layers that differ only in whether they slide."""
    return [attention_layer(text, kind) for kind in layer_kinds(text)]


def alike_layers(text: Settings) -> list[LayerConfig]:
    """Layers that all slide if there is a window."""
    alike = text.changed(layer_types=None, max_window_layers=None, sliding_window_pattern=None)
    if text.get("layer_types") not in (None, layer_kinds(alike)):
        raise text.unsupported("layer_types", "all of this family's layers have the same window")
    return attention_layers(alike)


def hybrid_layers(
    text: Settings, mixer: str, sizes: RecurrenceConfig, attends: Callable[[int], bool]
) -> list[LayerConfig]:
    """Layers of full attention or a recurrent `mixer`, by `layer_types` or else by `attends`."""
    if text.get("hidden_act", "silu") not in ("silu", "swish"):
        raise text.unsupported("hidden_act", "this family's blocks use silu")
    usual = [FULL if attends(index) else mixer for index in range(_layer_count(text))]
    full = attention_layer(text, FULL)
    other = replace(full, mixer=mixer, recurrence=sizes)
    kinds = _checked_kinds(text, text.get("layer_types", usual), (FULL, mixer))
    return [full if kind == FULL else other for kind in kinds]


def attention_layer(text: Settings, kind: str) -> LayerConfig:
    """A layer of attention and an MLP, of the kind FULL or SLIDING."""
    heads = text.integer("num_attention_heads")
    kv_heads = text.integer("num_key_value_heads", heads)
    head_dim = text.integer("head_dim", text.integer("hidden_size") // heads)
    if heads % kv_heads:
        raise text.unsupported("num_key_value_heads", f"it must divide the {heads} query heads")
    rope = _rope(text, kind)
    if (rotated := int(head_dim * rope.part)) % 2 or not rotated:
        part = "" if rope.part == 1 else f" times {PARTIAL}"
        raise ValueError(f"head_dim{part} must be even for rotary positions, got {rotated}")
    if rope.kind == "longrope" and {len(rope.factors), len(rope.long_factors)} != {rotated // 2}:
        raise ValueError(f"short_factor and long_factor must each hold {rotated // 2} numbers")
    width = text.integer("intermediate_size")
    window = text.integer("sliding_window") if kind == SLIDING else 0
    return LayerConfig(head_dim, kv_heads, width, window, rope)


def layer_kinds(text: Settings) -> list[str]:
    """FULL or SLIDING for each layer, from `layer_types` or the older keys."""
    count = _layer_count(text)
    slides, kinds = text.get("sliding_window"), text.get("layer_types")
    if kinds is None:
        period = text.integer("sliding_window_pattern", count + 1)
        start = text.integer("max_window_layers", 0, minimum=0)
        return [
            SLIDING if slides and i >= start and (i + 1) % period else FULL for i in range(count)
        ]
    return _checked_kinds(text, kinds, (FULL, SLIDING) if slides else (FULL,))


def period_of(marks: list[bool]) -> int:
    """n if every n-th layer is unmarked and the others are marked, else 0."""
    period = [*marks, False].index(False) + 1
    return period if marks == [(i + 1) % period > 0 for i in range(len(marks))] else 0


def _layer_count(text: Settings) -> int:
    count = text.integer("num_hidden_layers")
    if count > MAX_LAYERS:
        raise text.unsupported("num_hidden_layers", f"the limit is {MAX_LAYERS}")
    return count


def _checked_kinds(text: Settings, kinds: object, allowed: tuple[str, ...]) -> list[str]:
    count = _layer_count(text)
    if not isinstance(kinds, list) or len(kinds) != count or any(k not in allowed for k in kinds):
        raise text.unsupported("layer_types", f"give {' or '.join(allowed)} for {count} layers")
    return kinds


def _rope(text: Settings, kind: str) -> RopeConfig:
    current = text.section("rope_parameters")
    by_kind = FULL in current.values or SLIDING in current.values
    if by_kind:
        current = current.section(kind)
    if by_kind or text.get("rope_local_base_freq"):  # then transformers passes over this key
        text = text.changed(**{ORIGINAL_LENGTH: None})
    theta = text.positive("rope_theta", 1e4)
    # Gemma's sliding layers have their own base, and the old scaling key does not reach them.
    if kind == SLIDING and (by_kind or text.get("rope_local_base_freq")):
        local = current if by_kind else Settings({})
        return parse_rope(local, text.positive("rope_local_base_freq", theta), text)
    if text.get("rope_scaling"):
        theta = current.positive("rope_theta", theta)
        return parse_rope(text.section("rope_scaling"), theta, text)
    return parse_rope(current, theta, text)
