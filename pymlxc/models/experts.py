"""Feed-forward blocks in which a router sends each token to a few of many MLPs."""

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.models.feed_forward import MLP
from pymlxc.models.weights import Norm, WeightReader
from pymlxc.nn.activation import gated
from pymlxc.nn.fused import gated_halves
from pymlxc.nn.routing import mix, route
from pymlxc.packs.config import DecoderConfig


class ExpertMLPs:
    """A stack of gated MLPs, under transformers' module `name` or mlx-lm's `mlx_name`."""

    def __init__(
        self, weights: WeightReader, config: DecoderConfig, name: str, mlx_name: str
    ) -> None:
        assert config.experts is not None
        count, inner = config.experts.count, config.experts.intermediate_size
        hidden, self.activation = config.hidden_size, config.activation
        joined, down = f"{name}.gate_up_proj", f"{name}.down_proj"
        if weights.has(f"{name}.0.down_proj.weight"):
            parts = [f"{name}.{{}}.{part}_proj" for part in ("gate", "up", "down")]
            self.inputs = [weights.gathered_experts(joined, parts[:2], count, inner, hidden)]
            self.down = weights.gathered_experts(down, parts[2:], count, hidden, inner)
        elif weights.has(joined) or weights.has(f"{joined}.weight"):
            self.inputs = [weights.experts(joined, count, 2 * inner, hidden)]
            self.down = weights.experts(down, count, hidden, inner)
        else:
            self.inputs = [
                weights.experts(f"{mlx_name}.{part}_proj", count, inner, hidden)
                for part in ("gate", "up")
            ]
            self.down = weights.experts(f"{mlx_name}.down_proj", count, hidden, inner)

    def forward(self, x: Array, chosen: Array, sorted: bool) -> Array:
        """As `SwitchLinear.forward`."""
        first, *up = (stack.forward(x, chosen, sorted) for stack in self.inputs)
        inner = gated(first, up[0], self.activation) if up else gated_halves(first, self.activation)
        return self.down.forward(inner, chosen, sorted)


class Experts:
    """A mixture of experts in place of the MLP, perhaps with one that every token shares."""

    def __init__(self, weights: WeightReader, config: DecoderConfig, index: int) -> None:
        assert config.experts is not None
        name, hidden, self.config = f"model.layers.{index}.mlp", config.hidden_size, config.experts
        self.router = weights.linear(f"{name}.gate", self.config.count, hidden)
        self.mlps = ExpertMLPs(weights, config, f"{name}.experts", f"{name}.switch_mlp")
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
        self.mlps = ExpertMLPs(weights, config, f"{name}.experts", f"{name}.experts.switch_glu")

    def forward(self, x: Array, residual: Array) -> Array:
        dense = self.mlp.forward(x, residual)
        chosen, shares = route(self.router.forward(self.router_norm.forward(residual)), self.top_k)
        shares = shares.astype(residual.dtype) * mx.take(self.expert_gains.value, chosen, 0)
        mixed = mix(self.input_norm.forward(residual), chosen, shares, self.mlps.forward)
        return self.dense_norm.forward(dense) + self.output_norm.forward(mixed)
