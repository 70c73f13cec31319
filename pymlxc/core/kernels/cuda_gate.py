"""The gated activation of two adapted projections, as one kernel each way (vendor/cuda/)."""

from typing import NamedTuple

from pymlxc.core.arrays import Array, ops
from pymlxc.core.dtype import DType
from pymlxc.core.kernels import cuda


class AdaptedGate(NamedTuple):
    """`gated_halves(both + scale * low @ b.T)`, where each half has half of the ranks."""

    low: Array
    b: Array
    scale: float
    activation: str

    @staticmethod
    def serves(dtype: DType, rank: int, activation: str) -> bool:
        fits = rank % 8 == 0 and rank <= 64 and activation in ("silu", "gelu_tanh")
        return fits and _multiplies(dtype)

    def forward(self, both: Array) -> Array:
        return _run([both, self.low, self.b], self.scale, self.activation == "gelu_tanh")

    def backward(self, both: Array, seed: Array) -> Array:
        """The gradient of the sum."""
        return _run([both, self.low, self.b, seed], self.scale, self.activation == "gelu_tanh")


def _multiplies(dtype: DType) -> bool:
    return dtype is DType.BFLOAT16 and cuda.has_tensor_cores()


def _run(matrices: list[Array], scale: float, gelu: bool) -> Array:
    return ops.pymlxc_cuda_adapted_gate(matrices, scale, gelu)
