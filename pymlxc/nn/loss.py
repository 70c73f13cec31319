"""Losses. All are computed and returned in float32, or in float64 for float64 input."""

from collections.abc import Callable
from dataclasses import replace

from pymlxc import core as mx
from pymlxc.core import Array, DType, indexing, kernels, trace
from pymlxc.core.arrays import live
from pymlxc.nn.chunked import chunked_rows, chunked_scalars
from pymlxc.nn.linear import Linear

TokenLoss = Callable[[Array, Array], Array]


def _wide(a: Array) -> Array:
    return mx.astype(a, DType.FLOAT64 if live(a).dtype is DType.FLOAT64 else DType.FLOAT32)


def _check_shape(array: Array, name: str, shape: tuple[int, ...], source: str) -> None:
    if live(array).shape != shape:
        raise ValueError(f"{name} must have shape {shape} to fit the {source}, got {array.shape}")


def token_cross_entropy(logits: Array, targets: Array) -> Array:
    """`logsumexp(logits) - logits[target]` at each position: [..., V], [...] -> [...].

    Every target must be a class, masked or not; there is no ignore index such as -100.

    Example:
        >>> mlx.token_cross_entropy(mlx.zeros((2, 5, 4)), mlx.zeros((2, 5), mlx.DTYPE_INT32)).shape
        (2, 5)
    """
    live(logits)
    classes = logits.dim(-1)
    _check_shape(targets, "targets", logits.shape[:-1], "logits")
    return _cross_entropy(logits, indexing.ids_in_range(targets, classes, "target"))


@kernels.op("cross_entropy")
def _cross_entropy(logits: Array, safe_targets: Array, /) -> Array:
    logits = _wide(logits)
    picked = mx.take_along_axis(logits, mx.expand_dims(safe_targets, -1), -1)
    return mx.logsumexp(logits, -1) - mx.squeeze(picked, -1)


def cross_entropy_loss(logits: Array, targets: Array) -> Array:
    """The mean of `token_cross_entropy`: [..., V], [...] -> scalar. Targets are not shifted.

    Args:
        logits: [..., V], a score for each of V classes, before the softmax.
        targets: [...], the right class at each position. For a language model, the next token.

    Example:
        >>> loss = mlx.cross_entropy_loss(mlx.zeros((1, 2, 4)), mlx.array([[0, 3]]))
        >>> round(loss.item(), 3)  # log(4)
        1.386
    """
    return mx.mean(token_cross_entropy(logits, targets))


def weighted_sum(losses: Array, weights: Array) -> Array:
    """`sum(losses * weights)`."""
    # A masked position may have an infinite loss, and 0 times that is NaN.
    return mx.sum(mx.where(weights != 0, losses, 0.0) * weights)


def masked_cross_entropy_loss(logits: Array, targets: Array, mask: Array) -> Array:
    """`sum(token_cross_entropy * mask) / sum(mask)`: [..., V], [...], [...] -> scalar.

    Fractions act as weights. An all-zero mask gives 0, and zero gradients.

    Example:
        >>> logits, targets = mlx.array([[0.0, 9.0], [0.0, 0.0]]), mlx.array([0, 1])
        >>> loss = mlx.masked_cross_entropy_loss(logits, targets, mlx.array([0, 1]))
        >>> round(loss.item(), 3)  # log(2), from the second position alone
        0.693
    """
    losses = token_cross_entropy(logits, targets)
    _check_shape(mask, "the mask", losses.shape, "targets")
    weights = mask.astype(losses.dtype)
    total = mx.sum(weights)
    return weighted_sum(losses, weights) / mx.where(total != 0, total, 1.0)


def mse_loss(predictions: Array, targets: Array) -> Array:
    """`mean((predictions - targets) ** 2)`.

    Example:
        >>> mlx.mse_loss(mlx.array([1.0, 2.0]), mlx.array([0.0, 5.0])).item()
        5.0
    """
    return mx.mean(mx.square(_wide(predictions) - _wide(targets)))


def linear_token_cross_entropy(
    hidden: Array, head: Linear, targets: Array, softcap: float = 0.0
) -> Array:
    """`token_cross_entropy(head.forward(hidden), targets)` without ever holding all the logits.

    hidden [N, H], targets [N] -> [N]. With `softcap`, the logits are `softcap * tanh(x / softcap)`.
    """
    targets = _safe_targets(hidden, head, targets)
    if type(head) is Linear and head.lora is None:
        return _head_loss(hidden, head, targets, softcap)
    return _by_logits(_cross_entropy, hidden, head, targets, softcap)


@kernels.op("head_loss")
def _head_loss(hidden: Array, head: Linear, safe_targets: Array, softcap: float, /) -> Array:
    return _by_logits(_cross_entropy, hidden, head, safe_targets, softcap)


def linear_token_figures(
    hidden: Array, head: Linear, targets: Array, softcap: float
) -> list[Array]:
    """`linear_token_cross_entropy`, then three figures without a gradient, each [N].

    They are the mean logit, the entropy, and 1 where the target is the likeliest token.
    """

    def figures(logits: Array, safe_targets: Array) -> Array:
        losses, seen = _cross_entropy(logits, safe_targets), mx.stop_gradient(_wide(logits))
        picked = mx.take_along_axis(seen, safe_targets[:, None], -1)[:, 0]
        entropy = mx.stop_gradient(losses) + picked - mx.sum(mx.softmax(seen) * seen, -1)
        correct = (picked == mx.max_axis(seen, -1, False)).astype(losses.dtype)
        return mx.stack([losses, mx.mean(seen, -1), entropy, correct], 1)

    targets = _safe_targets(hidden, head, targets)
    table = _by_logits(figures, hidden, head, targets, softcap, width=4)
    return [table[:, 0], *(mx.stop_gradient(table[:, column]) for column in (1, 2, 3))]


def linear_token_loss(
    loss: TokenLoss, hidden: Array, head: Linear, targets: Array, softcap: float
) -> Array:
    """As `linear_token_cross_entropy`, for any `loss(logits [n, V], targets [n]) -> [n]`."""

    def checked(logits: Array, safe_targets: Array) -> Array:
        return checked_losses(loss(_wide(logits), safe_targets), logits.dim(0), "token")

    return _by_logits(checked, hidden, head, _safe_targets(hidden, head, targets), softcap)


def checked_losses(losses: object, count: int, unit: str) -> Array:
    """What a user's loss function returned, in float32, if it is one value for each unit."""
    if not isinstance(losses, Array) or losses.shape != (count,):
        got = f"shape {losses.shape}" if isinstance(losses, Array) else type(losses).__name__
        raise ValueError(
            f"the loss function must return an Array with a value for each {unit}, of shape "
            f"{(count,)}, and not their mean; got {got}"
        )
    return _wide(losses)


def _safe_targets(hidden: Array, head: Linear, targets: Array) -> Array:
    if live(hidden).ndim != 2:
        raise ValueError(f"hidden must have shape [N, H], got {hidden.shape}")
    _check_shape(targets, "targets", hidden.shape[:1], "hidden states")
    return indexing.ids_in_range(targets, head.out_features, "target")


def _by_logits(
    function: TokenLoss, hidden: Array, head: Linear, targets: Array, softcap: float, width: int = 0
) -> Array:
    """`function(logits, targets)`, a chunk of positions at a time, for `_safe_targets`."""
    arrays, parts = [hidden, targets], (head.weight, head.scales, head.biases, head.bias)
    frozen = head.lora is None and not any(a is not None and trace.is_traced(a) for a in parts)
    head = _for_all_chunks(head, hidden) if frozen else head

    def losses(chunk: list[Array]) -> Array:
        logits = head.forward(chunk[0])
        if softcap:
            logits = mx.tanh(_wide(logits) / softcap) * softcap
        return function(logits, chunk[1])

    rows = kernels.choices().chunk_logits // head.out_features
    return (
        chunked_scalars(losses, arrays, rows, width)
        if frozen
        else chunked_rows(losses, arrays, rows)
    )


def _for_all_chunks(head: Linear, hidden: Array) -> Linear:
    """The head, dense if each chunk's products would dequantise all of it anyway."""
    choices = kernels.choices()
    if head.scales is None or head.out_features * head.in_features > choices.dense_elements:
        return head
    if choices.multiplies_codes(hidden, head.scales):
        return head
    if type(head) is not Linear or not (trace.is_first_order() and kernels.suit(hidden)):
        return head
    (codes,) = mx.depends([head.weight], [hidden])
    return Linear(replace(head, weight=codes).dense_weight(hidden.dtype), bias=head.bias)


def linear_cross_entropy(
    hidden: Array, head: Linear, targets: Array, weights: Array, softcap: float = 0.0
) -> Array:
    """`sum(linear_token_cross_entropy * weights)`: [N, H], [N], [N] -> scalar.

    Pass only the positions that count: the head is most of a small model's work.
    """
    losses = linear_token_cross_entropy(hidden, head, targets, softcap)
    _check_shape(weights, "weights", losses.shape, "targets")
    return weighted_sum(losses, weights.astype(losses.dtype))
