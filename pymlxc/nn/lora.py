"""Low-rank adaptation of one Linear layer (Hu and others, 2021)."""

import contextlib
import contextvars
import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence

from pymlxc import core as mx
from pymlxc.core import Array, DType, kernels, trace
from pymlxc.core.dropout import kept
from pymlxc.nn.linear import Linear

Factored = tuple[Linear, Array | None, Array | None]  # A base, and its adapter's A and B if any.
_training = contextvars.ContextVar("training", default=False)


@contextlib.contextmanager
def training() -> Iterator[None]:
    """Apply dropout within the block. It always applies under a gradient."""
    token = _training.set(True)
    try:
        yield
    finally:
        _training.reset(token)


def working_dtype(activations: DType) -> DType:
    """The dtype of LoRA's products."""
    return activations if activations in kernels.choices().lora_dtypes else DType.FLOAT32


def dropped(x: Array, keep: float) -> Array:
    """Dropout that keeps that share of the elements."""
    return mx.where(kept(keep, x.shape), x / keep, 0.0) if keep < 1 else x


def _adapted(x: Array, layers: Sequence[Factored], scale: float, keep: float, /) -> list[Array]:
    """Each layer's `base(x) + scale * (dropout(x) @ a.T) @ b.T`, where dropout keeps `keep`."""

    def output(base: Linear, a: Array | None, b: Array | None) -> Array:
        y = base.base_forward(x)
        if a is None or b is None:
            return y
        dtype = working_dtype(x.dtype)
        low = mx.matmul(dropped(x.astype(dtype), keep), a.astype(dtype).T)
        return mx.addmm(y.astype(dtype), low * scale, b.astype(dtype).T).astype(x.dtype)

    return [output(*layer) for layer in layers]


adapted = kernels.op("adapted")(_adapted)  # A kernel reads the bases' arrays, so takes no subclass.


def kept_share(lora: "LoRALinear") -> float:
    """The share of its input that a layer's dropout keeps now."""
    drops = lora.dropout and (_training.get() or trace.is_differentiating())
    return 1.0 - lora.dropout if drops else 1.0


@dataclasses.dataclass(eq=False, repr=False)
class LoRALinear:
    """`base(x) + scale * (x @ a.T) @ b.T`, with a [rank, in] and b [out, rank].

    `new_lora_linear` makes an untrained one, and its docstring has an example.

    Args:
        base: The frozen layer, which may be quantised.
        a, b: The two matrices that are trained.
        scale: The factor that `forward` applies, usually `alpha / rank`.
        rank, alpha: The adapter's settings, kept for saving.
        dropout: The share of the adapter's input that is dropped in training.
    """

    base: Linear
    a: Array
    b: Array
    scale: float
    rank: int
    alpha: float
    dropout: float = 0.0

    def forward(self, input: Array) -> Array:
        """[..., in] -> [..., out] in the input's dtype, whatever that of `a` and `b`."""
        layers = [(self.base, self.a, self.b)]
        run = adapted if type(self.base) is Linear else _adapted
        return run(input, layers, self.scale, kept_share(self))[0]

    def apply(self, site: Linear, /, *inputs: Array) -> Array:
        return self.forward(*inputs)

    @property
    def is_random(self) -> bool:
        return bool(self.dropout)

    def parameters(self) -> dict[str, Array]:
        return {"lora_a": self.a, "lora_b": self.b}

    def merged(self, weight: Array) -> Array:
        return weight + self.delta()

    def delta(self) -> Array:
        """What the layer adds to the base weight: `scale * b @ a`, in float32."""
        return mx.matmul(self.b.astype(DType.FLOAT32), self.a.astype(DType.FLOAT32)) * self.scale

    def trainable_params(self) -> list[Array]:
        """`[a, b]`."""
        return [self.a, self.b]

    def set_params(self, a_weights: Array, b_weights: Array) -> None:
        """Replace `a` and `b` with arrays of the same shapes."""
        if not (isinstance(a_weights, Array) and isinstance(b_weights, Array)):
            raise TypeError("LoRA weights must be Arrays")
        wanted = _shapes(self.base, self.rank) if self.base else (self.a.shape, self.b.shape)
        if (a_weights.shape, b_weights.shape) != wanted:
            raise ValueError(
                f"LoRA weights must have shapes {wanted[0]} and {wanted[1]}, "
                f"got {a_weights.shape} and {b_weights.shape}"
            )
        self.a, self.b = a_weights, b_weights

    def param_count(self) -> int:
        return self.a.size + self.b.size


def new_lora_linear(
    base: Linear, rank: int, alpha: float, dtype: DType = DType.FLOAT32, dropout: float = 0.0
) -> LoRALinear:
    """A layer that starts equal to `base`: A is normal with s.d. `1 / sqrt(in)`, and B is zero.

    Args:
        base: The layer to adapt, with a weight [out, in].
        rank: The inner size of A [rank, in] and B [out, rank].
        alpha: The update is scaled by `alpha / rank`.
        dtype: That of A and B.
        dropout: The share of the adapter's input that is dropped in training.

    Example:
        >>> layer = mlx.new_lora_linear(mlx.Linear(mlx.ones((3, 4))), rank=2, alpha=4.0)
        >>> layer.a.shape, layer.b.shape, layer.scale
        ((2, 4), (3, 2), 2.0)
        >>> layer.forward(mlx.ones((1, 4))).tolist()
        [[4.0, 4.0, 4.0]]
    """
    dtype = DType.parse(dtype)
    if operator.index(rank) < 1:
        raise ValueError(f"lora rank must be positive, got {rank}")
    if not (math.isfinite(alpha) and 0 <= dropout < 1 and dtype.is_floating):
        raise ValueError(
            "LoRA needs a finite alpha, a dropout from 0 to below 1 and a floating dtype; "
            f"got {alpha}, {dropout} and {dtype}"
        )
    of_a, of_b = _shapes(base, rank)
    a, b = mx.random_normal(0.0, base.in_features**-0.5, of_a).astype(dtype), mx.zeros(of_b, dtype)
    if not trace.is_tracing():
        mx.eval(a, b)
    return LoRALinear(base, a, b, alpha / rank, rank, alpha, dropout)


def _shapes(base: Linear, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of A and B. A stack of experts has a pair for each."""
    leading = base.weight.shape[:-2]
    return (*leading, rank, base.in_features), (*leading, base.out_features, rank)
