"""Fourier transforms, which compute in float32 and complex64.

`n` and `s` are the lengths of the signal: the input is cut, or padded with zeros, to fit them.
`norm` says which direction divides by them: "backward", "forward", or "ortho" for the root in both.
"""

from collections.abc import Sequence

from pymlxc.core import trace
from pymlxc.core.arrays import Array, Axes, live, ops
from pymlxc.core.creation import arange
from pymlxc.core.dtype import DType
from pymlxc.core.elementwise import where
from pymlxc.core.indexing import slice_axis
from pymlxc.core.native import ints
from pymlxc.core.shaping import checked_shape, normal_axes, unless_empty

_NORMS = ("backward", "ortho", "forward")  # In the order of mlx_fft_norm.


def _call(name: str, *arguments: object) -> Array:
    return unless_empty(getattr(ops, f"mlx_fft_{name}")(*arguments))


def _lengths(
    name: str, a: Array, s: Sequence[int] | None, axes: Axes, norm: str
) -> tuple[Sequence[int], list[int]]:
    """The checked lengths and axes."""
    if norm not in _NORMS:
        raise ValueError(f"norm must be one of {', '.join(_NORMS)}, got {norm!r}")
    if live(a).dtype is DType.COMPLEX64 and name.startswith("r"):
        raise TypeError(f"{name} takes real numbers, and would drop the imaginary parts")
    places = normal_axes(range(-len(s), 0) if s is not None and axes is None else axes, a.ndim)
    if s is None:
        s = [a.shape[axis] for axis in places]
        if s and name.startswith("ir"):
            s[-1] = 2 * (s[-1] - 1)
    if not places or len(s) != len(places) or min(s) < 1 or not all(map(a.dim, places)):
        raise ValueError(f"cannot transform axes {places} of shape {a.shape} to lengths {s}")
    return checked_shape(s), places


def _through_complex(name: str, a: Array, s: Sequence[int], axes: list[int], norm: str) -> Array:
    """A real transform by way of a complex one. MLX's jvp and vmap rules lose an odd length."""
    axis, kept = axes[-1], s[-1] // 2 + 1
    if name.startswith("r"):
        return slice_axis(fftn(a, s, axes, norm), axis, 0, kept)
    half = slice_axis(a, axis, 0, kept)
    bins = arange(half.dim(axis)).reshape(-1, *[1] * (a.ndim - 1 - axis))
    # Every bin but the first and the middle one stands for its conjugate too.
    return ops.mlx_real(ifftn(where(2 * bins % s[-1] == 0, half, 2.0 * half), s, axes, norm))


def _many(name: str, a: Array, s: Sequence[int] | None, axes: Axes, norm: str) -> Array:
    lengths, places = _lengths(name, a, s, axes, norm)
    if "r" in name and not trace.is_first_order():
        return _through_complex(name, a, lengths, places, norm)
    given = (*lengths, *places) if name.endswith("fft") else (*ints(lengths), *ints(places))
    return _call(name, a, *given, _NORMS.index(norm))


def _one(name: str, a: Array, n: int | None, axis: int, norm: str) -> Array:
    return _many(name, a, None if n is None else [n], [axis], norm)


def fft(a: Array, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The discrete Fourier transform along one axis."""
    return _one("fft", a, n, axis, norm)


def fft2(
    a: Array, s: Sequence[int] | None = None, axes: Axes = (-2, -1), norm: str = "backward"
) -> Array:
    """`fft` along two axes."""
    return _many("fft2", a, s, axes, norm)


def fftn(
    a: Array, s: Sequence[int] | None = None, axes: Axes = None, norm: str = "backward"
) -> Array:
    """`fft` along several axes, by default all."""
    return _many("fftn", a, s, axes, norm)


def ifft(a: Array, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The inverse of `fft`."""
    return _one("ifft", a, n, axis, norm)


def ifft2(
    a: Array, s: Sequence[int] | None = None, axes: Axes = (-2, -1), norm: str = "backward"
) -> Array:
    """`ifft` along two axes."""
    return _many("ifft2", a, s, axes, norm)


def ifftn(
    a: Array, s: Sequence[int] | None = None, axes: Axes = None, norm: str = "backward"
) -> Array:
    """`ifft` along several axes, by default all."""
    return _many("ifftn", a, s, axes, norm)


def rfft(a: Array, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """`fft` of real numbers, without the negative frequencies."""
    return _one("rfft", a, n, axis, norm)


def rfft2(
    a: Array, s: Sequence[int] | None = None, axes: Axes = (-2, -1), norm: str = "backward"
) -> Array:
    """`rfft` along two axes."""
    return _many("rfft2", a, s, axes, norm)


def rfftn(
    a: Array, s: Sequence[int] | None = None, axes: Axes = None, norm: str = "backward"
) -> Array:
    """`rfft` along several axes, by default all."""
    return _many("rfftn", a, s, axes, norm)


def irfft(a: Array, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The inverse of `rfft`. An odd length must be given as `n`."""
    return _one("irfft", a, n, axis, norm)


def irfft2(
    a: Array, s: Sequence[int] | None = None, axes: Axes = (-2, -1), norm: str = "backward"
) -> Array:
    """`irfft` along two axes."""
    return _many("irfft2", a, s, axes, norm)


def irfftn(
    a: Array, s: Sequence[int] | None = None, axes: Axes = None, norm: str = "backward"
) -> Array:
    """`irfft` along several axes, by default all."""
    return _many("irfftn", a, s, axes, norm)


def fftfreq(n: int, d: float = 1.0) -> Array:
    """The frequency of each result of `fft`, for `n` samples that lie `d` apart."""
    return _call("fftfreq", *checked_shape([n]), d)


def rfftfreq(n: int, d: float = 1.0) -> Array:
    """The frequency of each result of `rfft`, for `n` samples that lie `d` apart."""
    return _call("rfftfreq", *checked_shape([n]), d)


def fftshift(a: Array, axes: Axes = None) -> Array:
    """Move the zero frequency to the middle."""
    return unless_empty(ops.mlx_fft_fftshift(a, *ints(normal_axes(axes, live(a).ndim))))


def ifftshift(a: Array, axes: Axes = None) -> Array:
    """The inverse of `fftshift`."""
    return unless_empty(ops.mlx_fft_ifftshift(a, *ints(normal_axes(axes, live(a).ndim))))
