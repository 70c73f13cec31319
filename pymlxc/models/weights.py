"""Layers made from a pack's tensors, each checked against the shape that the config implies."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from pymlxc import core as mx
from pymlxc.core import Array, DType, kernels
from pymlxc.core.quantized import MODES, mode_of
from pymlxc.nn import Embedding, Linear, SwitchLinear
from pymlxc.nn.site import Site
from pymlxc.packs.config import DecoderConfig
from pymlxc.packs.hybrid_layouts import is_converted
from pymlxc.packs.layout import canonical_name, is_other_modality, is_rotary_table, listed
from pymlxc.packs.model_weights import ModelWeights
from pymlxc.packs.weights import PackWeights

_Site = TypeVar("_Site", bound=Site)


class Vector:
    """A small `weight` as checkpoints hold it, and the `value` derived from it for computing."""

    def __init__(self, weight: Array, derive: Callable[[Array], Array]) -> None:
        self._derive = derive
        self.weight = weight
        mx.eval(self.value)

    @property
    def weight(self) -> Array:
        return self._weight

    @weight.setter
    def weight(self, weight: Array) -> None:
        self._weight, self.value = weight, self._derive(weight)


class Norm(NamedTuple):
    """An RMS norm."""

    gain: Vector
    eps: float

    def forward(self, x: Array) -> Array:
        return mx.rms_norm(x, self.gain.value, self.eps)


class WeightReader:
    """Hands out each tensor once, by canonical name, so that those left over can be refused."""

    def __init__(self, pack: PackWeights, config: DecoderConfig, dtype: DType | None) -> None:
        self._pack, self._config = ModelWeights(pack, config.family, config.raw), config
        self._unread = {
            canonical_name(name): name
            for name in self._pack.specs
            if not is_other_modality(name) and not is_rotary_table(name)
        }
        self._module = config.family.module
        self._norm_offset = 0.0 if is_converted(pack.specs) else config.family.norm_offset
        self.dtype = dtype or self._activation_dtype(pack.gguf is not None)
        self.sites: dict[str, Site] = {}
        self.places: dict[str, tuple[Site | Vector, str]] = {}  # each tensor's owner and attribute

    def has(self, name: str) -> bool:
        """Whether the tensor is in the pack and has not been read."""
        return name in self._unread

    def tensor(self, name: str, *shape: int) -> Array:
        """A floating tensor of exactly this shape, in its stored dtype."""
        stored = self._stored_name(name)
        spec = self._pack.specs[stored]
        if not spec.dtype.is_floating:
            raise ValueError(f"{stored} has dtype {spec.dtype} and no scales; it must be floating")
        return self._read(name, shape)

    def vector(
        self, name: str, size: int, derive: Callable[[Array], Array] | None = None
    ) -> Vector:
        """A small tensor. Its value is by default the same in the activations' dtype."""
        dtype = self.dtype
        vector = Vector(self.tensor(name, size), derive or (lambda weight: weight.astype(dtype)))
        self.places[name] = vector, "weight"
        return vector

    def norm(self, name: str, size: int, scale: float = 1.0) -> Norm:
        """An RMS norm times `scale`, whose gain in some families is 1 more than its weight."""
        name, offset = self._module(name), self._norm_offset

        def gain(weight: Array) -> Array:
            # In 16 bits the sum would lose most of a small stored weight.
            value = (weight.astype(mx.DTYPE_FLOAT32) + offset) * scale
            return value if offset else value.astype(dtype)

        dtype, derive = self.dtype, gain if offset or scale != 1 else None
        return Norm(self.vector(f"{name}.weight", size, derive), self._config.rms_norm_eps)

    def taps(self, name: str, channels: int, count: int) -> Vector:
        """A convolution of each channel alone. Its value is float32 [count, channels]."""
        by_mlx_lm = self._pack.specs[self._stored_name(name)].shape[-1:] == (1,)
        weight = self.tensor(name, channels, *((count, 1) if by_mlx_lm else (1, count)))
        taps = Vector(
            weight, lambda x: mx.contiguous(x.reshape(channels, count).T.astype(mx.DTYPE_FLOAT32))
        )
        self.places[name] = taps, "weight"
        return taps

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        """A dense or quantised layer."""
        name = self._module(name)
        layer = self._matrix(Linear, name, (outputs,), inputs)
        layer.bias = self.vector(f"{name}.bias", outputs).value if bias else None
        return self._listed(name, layer)

    def embedding(self, name: str, count: int, size: int) -> Embedding:
        """A dense or quantised table."""
        return self._listed(name, self._matrix(Embedding, name, (count,), size))

    def experts(self, name: str, count: int, outputs: int, inputs: int, bias: bool) -> SwitchLinear:
        """A dense or quantised stack of layers."""
        stack = self._matrix(SwitchLinear, name, (count, outputs), inputs)
        stack.bias = (
            self.tensor(f"{name}.bias", count, outputs).astype(self.dtype) if bias else None
        )
        return self._listed(name, stack)

    def skip(self, *modules: str) -> None:
        """Pass over the tensors of modules that the model is known not to use."""
        for module in modules:
            for part in ("weight", "bias", "scales", "biases"):
                self._unread.pop(f"{module}.{part}", None)

    def check_all_read(self) -> None:
        """Refuse a pack with tensors that the decoder would ignore."""
        if self._unread:
            raise ValueError(
                f"a {self._config.architecture} model with this config has no use for the "
                f"tensors {listed(sorted(self._unread.values()))}"
            )

    def _listed(self, name: str, site: _Site) -> _Site:
        self.sites[name] = site
        self.places |= {f"{name}.{part}": (site, part) for part in site.parameters()}
        return site

    def _matrix(
        self, kind: Callable[..., _Site], name: str, leading: tuple[int, ...], inputs: int
    ) -> _Site:
        weight, scales = f"{name}.weight", f"{name}.scales"
        if not self.has(scales):
            return kind(self.tensor(weight, *leading, inputs))
        # The shapes settle each layer's bits and group size, whatever the config's default is.
        packed, groups = (self._pack.specs[self._stored_name(part)] for part in (weight, scales))
        bits = 32 * sum(packed.shape[-1:]) // inputs
        group_size = inputs // max(sum(groups.shape[-1:]), 1)
        mode = mode_of(groups.dtype, group_size, bits)
        known = group_size in MODES[mode][0] and bits in MODES[mode][1]
        if not known or packed.dtype != mx.DTYPE_UINT32:
            raise ValueError(
                f"{name} is not in MLX's {mode} format for {inputs} inputs: its weight is "
                f"{packed.dtype} {list(packed.shape)} and its scales are {list(groups.shape)}"
            )
        shape, is_affine = (*leading, inputs // group_size), mode == "affine"
        return kind(
            self._read(weight, (*leading, inputs * bits // 32)),
            scales=self.tensor(scales, *shape) if is_affine else self._read(scales, shape),
            biases=self.tensor(f"{name}.biases", *shape) if is_affine else None,
            group_size=group_size,
            bits=bits,
        )

    def _read(self, name: str, shape: tuple[int, ...]) -> Array:
        stored = self._unread.pop(name)
        found = tuple(self._pack.specs[stored].shape)
        if found != shape:
            raise ValueError(
                f"{stored} has shape {list(found)}, but config.json implies {list(shape)}"
            )
        return self._pack.read(stored)

    def _stored_name(self, name: str) -> str:
        if name not in self._unread:
            raise ValueError(f"the weights have no tensor {name}")
        return self._unread[name]

    def _activation_dtype(self, is_gguf: bool) -> DType:
        """float32 where 16-bit arithmetic is slow, as on a CPU; otherwise as it is stored."""
        if kernels.choices().widens:
            return mx.DTYPE_FLOAT32
        stored = self._pack.specs[self._stored_name(f"{self._module('model.norm')}.weight")].dtype
        if is_gguf:  # whose norms are float32 in a model of any dtype
            table = self._pack.specs[self._stored_name("model.embed_tokens.weight")].dtype
            stored = table if table.is_floating else stored
        # Gemma's residual stream passes 65,504, the largest float16.
        if stored == mx.DTYPE_FLOAT16 and self._config.family.scaled_embeddings:
            return mx.DTYPE_BFLOAT16
        return stored
