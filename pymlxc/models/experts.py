"""Feed-forward blocks in which a router sends each token to a few of many MLPs."""

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.feed_forward import MLP
from pymlxc.models.weights import Norm, WeightReader
from pymlxc.nn.activation import clamped_gated, gated
from pymlxc.nn.routing import mix, route
from pymlxc.packs.config import DecoderConfig


class ExpertMLPs:
    """A stack of gated MLPs."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        assert config.experts is not None
        name, experts = f"model.layers.{index}.{config.family.experts.stacks}", config.experts
        widening = experts.intermediate_size, config.hidden_size
        self.activation, self.clamp = config.activation, experts.clamp
        self.gate, self.up, self.down = (
            weights.experts(f"{name}.{part}_proj", experts.count, *shape, experts.bias)
            for part, shape in {"gate": widening, "up": widening, "down": widening[::-1]}.items()
        )

    def forward(self, x: Array, chosen: Array, sorted: bool) -> Array:
        """As `SwitchLinear.forward`."""
        both = self.gate.forward(x, chosen, sorted), self.up.forward(x, chosen, sorted)
        inner = clamped_gated(*both, *self.clamp) if self.clamp else gated(*both, self.activation)
        return self.down.forward(inner, chosen, sorted)


class Experts:
    """A mixture of experts in place of the MLP, perhaps with one that every token shares."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        assert config.experts is not None
        name, hidden, self.config = f"model.layers.{index}.mlp", config.hidden_size, config.experts
        router = f"model.layers.{index}.{config.family.experts.router}"
        self.router = weights.linear(router, self.config.count, hidden, self.config.bias)
        self.mlps = ExpertMLPs(weights, config, index)
        if self.config.shared_size:
            self.shared = MLP(weights, config, index, "mlp.shared_expert", self.config.shared_size)
            self.shared_gate = weights.linear(f"{name}.shared_expert_gate", 1, hidden)

    def forward(self, x: Array, residual: Array) -> Array:
        chosen, shares = route(self.router.forward(x), self.config.top_k, self.config.normalised)
        mixed = mix(x, chosen, shares.astype(x.dtype), self.mlps.forward)
        if not self.config.shared_size:
            return mixed
        return mixed + mx.sigmoid(self.shared_gate.forward(x)) * self.shared.forward(x, residual)


class MLPAndExperts:
    """Gemma 4's mixture of experts, and the MLP that runs beside it."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        assert config.experts is not None
        name, hidden, dtype = f"model.layers.{index}", config.hidden_size, weights.dtype
        count, self.top_k = config.experts.count, config.experts.top_k
        self.mlp = MLP(weights, config, index)
        self.router = weights.linear(f"{name}.router.proj", count, hidden)
        gain = weights.vector(
            f"{name}.router.scale", hidden, lambda scale: scale.astype(dtype) * hidden**-0.5
        )
        self.router_norm = Norm(gain, config.rms_norm_eps)
        self.expert_gains = weights.vector(f"{name}.router.per_expert_scale", count)
        self.dense_norm = weights.norm(f"{name}.post_feedforward_layernorm_1", hidden)
        self.input_norm = weights.norm(f"{name}.pre_feedforward_layernorm_2", hidden)
        self.output_norm = weights.norm(f"{name}.post_feedforward_layernorm_2", hidden)
        self.mlps = ExpertMLPs(weights, config, index)

    def forward(self, x: Array, residual: Array) -> Array:
        dense = self.mlp.forward(x, residual)
        chosen, shares = route(self.router.forward(self.router_norm.forward(residual)), self.top_k)
        shares = shares.astype(residual.dtype) * mx.take(self.expert_gains.value, chosen, 0)
        mixed = mix(self.input_norm.forward(residual), chosen, shares, self.mlps.forward)
        return self.dense_norm.forward(dense) + self.output_norm.forward(mixed)
