"""The recurrent mixers as llama.cpp expects them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymlxc.packs.config import DecoderConfig
from pymlxc.packs.gguf_model.names import DELTA_INPUTS
from pymlxc.packs.hybrid_layouts import is_convolution
from pymlxc.packs.layers import period_of
from pymlxc.packs.recurrence import RecurrenceConfig
from pymlxc.packs.source import Floats


def refusals(config: DecoderConfig) -> dict[str, bool]:
    """For each setting of the recurrent layers, whether llama.cpp would run it differently."""
    if (own := _sizes(config)) is None:
        return {}
    return {
        "conv_bias": own.bias,
        "linear_value_head_dim": own.value_dim != own.key_dim,
        "full_attention_interval": bool(own.key_heads) and not _attention_period(config),
    }


def write_settings(writer: Any, config: DecoderConfig) -> None:
    """Add which layers attend and with how many key heads, and the sizes of the others."""
    own, layer = _sizes(config), config.layers[0]
    if own and not own.key_heads:
        writer.add_head_count_kv([0 if x.recurrence else x.num_kv_heads for x in config.layers])
        writer.add_shortconv_l_cache(own.taps)
        return
    writer.add_head_count_kv(layer.num_kv_heads)
    if own is None:
        return
    writer.add_full_attention_interval(_attention_period(config))
    writer.add_ssm_conv_kernel(own.taps)
    writer.add_ssm_group_count(own.key_heads)
    writer.add_ssm_state_size(own.key_dim)
    writer.add_ssm_time_step_rank(own.value_heads)
    writer.add_ssm_inner_size(own.value_heads * own.value_dim)
    # The rotary pairs go to an image's three axes by turns. For text those are all the same.
    pairs = int(layer.head_dim * layer.rope.part) // 2
    writer.add_rope_dimension_sections([*(len(range(axis, pairs, 3)) for axis in range(3)), 0])


def entries(hidden: int, own: RecurrenceConfig) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The canonical name, llama.cpp's name and the exported shape of each tensor of a mixer."""
    if not own.key_heads:
        yield "conv.in_proj.weight", "shortconv.in_proj.weight", (3 * hidden, hidden)
        yield "conv.conv.weight", "shortconv.conv.weight", (hidden, own.taps)
        yield "conv.out_proj.weight", "shortconv.out_proj.weight", (hidden, hidden)
        return
    for part, width in own.projections():
        yield f"linear_attn.{part}.weight", f"{DELTA_INPUTS[part]}.weight", (width, hidden)
    yield "linear_attn.conv1d.weight", "ssm_conv1d.weight", (own.channels, own.taps)
    yield "linear_attn.A_log", "ssm_a", (own.value_heads,)
    yield "linear_attn.dt_bias", "ssm_dt.bias", (own.value_heads,)
    yield "linear_attn.norm.weight", "ssm_norm.weight", (own.value_dim,)
    yield "linear_attn.out_proj.weight", "ssm_out.weight", (hidden, own.value_heads * own.value_dim)


def is_rearranged(name: str) -> bool:
    """Whether a tensor must go through `rearranged`."""
    return is_convolution(name) or (".linear_attn." in name and not name.endswith("norm.weight"))


def rearranged(config: DecoderConfig, name: str, values: Floats) -> Floats:
    """A mixer's tensor, as rows. llama.cpp holds each decay's rate, and not its logarithm."""
    own = _sizes(config)
    assert own is not None
    values = values.reshape(len(values), -1)
    if name.endswith("A_log"):
        values = -np.exp(values)
    if not (config.family.gguf and config.family.gguf.tiles_value_heads):
        return values
    if name.endswith("out_proj.weight"):
        return np.take(values, _tiled(own, values.shape[1]), 1)
    # Where rows hold q and k as well, those come first.
    start = len(values) - min(len(values), own.value_heads * own.value_dim)
    return np.concatenate([values[:start], values[start:][_tiled(own, len(values) - start)]])


def _tiled(own: RecurrenceConfig, count: int) -> NDArray[np.intp]:
    """Its order for Qwen3.5's value heads: the first of each key head, then the second of each."""
    grouped = np.arange(count).reshape(own.key_heads, own.value_heads // own.key_heads, -1)
    return grouped.swapaxes(0, 1).ravel()


def _sizes(config: DecoderConfig) -> RecurrenceConfig | None:
    return next((layer.recurrence for layer in config.layers if layer.recurrence), None)


def _attention_period(config: DecoderConfig) -> int:
    return period_of([bool(layer.recurrence) for layer in config.layers])
