"""A decoding step: one new token of each row through all the layers, which a backend may fuse."""

import operator
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from pymlxc.core import Array, kernels
from pymlxc.core.arrays import identity
from pymlxc.models.attention import Attention
from pymlxc.models.decoder import Decoder
from pymlxc.models.feed_forward import MLP
from pymlxc.models.layer import Layer
from pymlxc.models.mixer import State
from pymlxc.models.span import Span
from pymlxc.models.weights import Norm
from pymlxc.nn import Linear
from pymlxc.nn.cache import is_writable
from pymlxc.nn.lora import LoRALinear, kept_share
from pymlxc.nn.projection import Factors, plain_factors
from pymlxc.nn.rotary import Rotary, Rotation

_PARTS = operator.attrgetter("weight", "scales", "biases", "bias", "lora")
_FACTORS = operator.attrgetter("a", "b", "scale", "dropout", "base")
# The attributes that a `StepLayer` accounts for, and those that it can do without if they are off.
# A block with any other goes layer by layer, so a new trait is never left out by mistake.
_KNOWN: dict[type, tuple[str, str]] = {
    Layer: (
        "index has_state mixer feed_forward before_mixer after_mixer before_feed after_feed "
        "residual_scale",
        "input_gate scalar",
    ),
    Attention: (
        "index window head_dim heads kv_heads scale softcap eps rotates norm_spans_heads widths "
        "inputs o_proj q_norm k_norm kv_source fuses",
        "value_norm is_gated lends query_growth sinks",
    ),
    MLP: ("activation inputs down_proj _width", ""),
    Norm: ("gain eps", ""),
    Rotary: ("inverse dims magnitude periods", ""),
}


class StepLayer(NamedTuple):
    """All that a kernel needs to know of a layer of attention and a gated MLP."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    activation: str
    eps: float
    scale: float
    softcap: float
    residual_scale: float
    gains: list[Array | None]  # Around the mixer, around the MLP, of queries, and of keys.
    projections: list[list[Factors]]  # Into attention, out of it, into the MLP, and out of it.


class TokenStep:
    """The layers of one generation. It keeps what a kernel made of them until a weight changes."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.layers = decoder, decoder.layers
        self.prepared: object = None
        self._are_usual = all(map(_is_usual, self.layers))  # Whether `StepLayer`s describe them.
        usual = self.layers if self._are_usual else []
        self.linears = [each for layer in usual for group in _groups(layer) for each in group]
        self._gains = [norm.gain for layer in usual for norm in _norms(layer) if norm]
        self._loras: list[LoRALinear] = []
        self._held: list[object] = []
        self._arrays: list[Array] = []
        self._identities: list[int] = []

    def next_logits(self, tokens: Array, caches: Sequence[State], first: Array | None) -> Array:
        """The decoder's `next_logits`, which for tokens [B, 1] may take fewer ops."""
        if not self._are_usual or tokens.shape[1] > 1:
            return self._decoder.next_logits(tokens, caches, first)
        return self._decoder.next_logits(
            tokens, caches, first, layers=lambda x, span: _through(x, span, caches, self)
        )

    def fits(self, span: Span, caches: Sequence[object]) -> bool:
        """Whether the caches and positions are those that a kernel can take."""
        return type(span.rotations[0]) is Rotation and all(map(is_writable, caches))

    def windows(self, span: Span) -> list[int]:
        """How many positions each layer sees, or 0 for all."""
        layers: Sequence[Any] = self.layers
        return [layer.mixer._window(span.max_window) for layer in layers]

    def prepare(
        self, span: Span, make: Callable[[list[StepLayer]], object], setting: str
    ) -> object:
        """`make(layers)` under `setting`, kept as `prepared`. None if an update is not LoRA."""
        turns: Sequence[Any] = span.rotations
        others = sys.intern(setting), turns[0].rotary
        held = self._holdings(*others)
        is_same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        if is_same and list(map(identity, self._arrays)) == self._identities:
            return self.prepared
        self._held, self.prepared = [], None
        layers = list(map(_described, self.layers, (turn.rotary for turn in turns)))
        if all(layers):
            self.prepared = make([layer for layer in layers if layer])
        self._loras = [each.lora for each in self.linears if type(each.lora) is LoRALinear]
        self._held = self._holdings(*others)
        self._arrays = [each for each in self._held if isinstance(each, Array)]
        self._identities = list(map(identity, self._arrays))
        return self.prepared

    def _holdings(self, *others: object) -> list[object]:
        """Whatever a caller may replace between two tokens."""
        parts = chain(map(_PARTS, self.linears), map(_FACTORS, self._loras))
        drops = any(kept_share(lora) < 1 for lora in self._loras if lora.dropout)
        return [*others, drops, *chain.from_iterable(parts), *(g.value for g in self._gains)]


@kernels.op("token_step")
def _through(x: Array, span: Span, caches: Sequence[object], step: TokenStep, /) -> Array:
    for layer, cache in zip(step.layers, caches, strict=True):
        x = layer.forward(x, span, cache, None)
    return x


def _is_known(block: object, kind: type) -> bool:
    if type(block) is not kind:
        return False
    traits = block._asdict() if isinstance(block, Norm) else vars(block)
    stated, off = map(str.split, _KNOWN[kind])
    return traits.keys() == {*stated, *off} and not any(traits[name] for name in off)


def _is_usual(layer: Any) -> bool:
    mixer, feed = layer.mixer, layer.feed_forward
    if not all(map(_is_known, (layer, mixer, feed), (Layer, Attention, MLP))):
        return False
    if len(mixer.widths) != 3 or feed.activation not in ("silu", "gelu_tanh"):
        return False
    return all(_is_known(norm, Norm) and norm.eps == mixer.eps for norm in _norms(layer) if norm)


def _groups(layer: Any) -> list[Sequence[Linear]]:
    mixer, feed = layer.mixer, layer.feed_forward
    return [mixer.inputs.layers, [mixer.o_proj], feed.inputs.layers, [feed.down_proj]]


def _norms(layer: Any) -> list[Norm | None]:
    around = [layer.before_mixer, layer.after_mixer, layer.before_feed, layer.after_feed]
    return [*around, layer.mixer.q_norm, layer.mixer.k_norm]


def _described(layer: Any, rotary: Rotary) -> StepLayer | None:
    groups = [[plain_factors(each) for each in group] for group in _groups(layer)]
    is_plain = all(each and each.keep == 1 for group in groups for each in group)
    if not (is_plain and _is_known(rotary, Rotary)):
        return None
    mixer = layer.mixer
    return StepLayer(
        mixer.o_proj.out_features,
        mixer.heads,
        mixer.kv_heads,
        mixer.head_dim,
        rotary if mixer.rotates else None,
        layer.feed_forward.activation,
        mixer.eps,
        mixer.scale,
        mixer.softcap,
        layer.residual_scale,
        [norm and norm.gain.value for norm in _norms(layer)],
        [[each for each in group if each] for group in groups],
    )
