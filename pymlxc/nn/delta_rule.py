"""The gated delta rule: linear attention whose state fades, and is corrected by each token."""

from pymlxc import core as mx
from pymlxc.core import Array, DType, kernels

_CHUNK = 64  # Tokens whose corrections are solved together.
_STRETCH = 16 * _CHUNK  # Tokens whose intermediates exist at once.
_FORGET = -1e4  # A logarithm of 0 that can still be added up.


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    state: Array,
    restarts: Array | None = None,
) -> list[Array]:
    """The outputs [B, L, H, Dv] and the last state, from q and k [B, L, H, Dk] and v like those.

    At each token the float32 state S [B, H, Dv, Dk] is multiplied by `exp(log_decay)`, and gains
    `beta * (v - S k) k^T`. The output is `S q`. Both rates are float32 [B, L, H]. Where the
    boolean `restarts` [B, L, 1] is set, the token starts from an empty state.
    """
    if restarts is not None:
        log_decay = mx.where(restarts, _FORGET, log_decay)
    return _delta_rule(q, k, v, log_decay, beta, state, restarts is not None)


@kernels.op("delta_rule")
def _delta_rule(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array, _restarts: bool, /
) -> list[Array]:
    step = _token if q.dim(1) == 1 else mx.checkpoint(_chunks)
    cuts = list(range(_STRETCH, q.dim(1), _STRETCH))
    inputs = q, k, v, log_decay[..., None], beta[..., None]
    outputs: list[Array] = []
    for stretch in zip(*(mx.split(x, cuts, axis=1) if cuts else [x] for x in inputs), strict=True):
        if outputs and kernels.training():  # Otherwise MLX may begin all the stretches at once.
            stretch = tuple(mx.depends(stretch, [state]))
        output, state = step([*stretch, state])
        outputs.append(output.astype(v.dtype))
    return [mx.concatenate(outputs, 1), state]


def _token(inputs: list[Array]) -> list[Array]:
    *token, state = inputs
    q, k, v, log_decay, beta = (mx.moveaxis(x, 1, 2).astype(DType.FLOAT32) for x in token)
    state = state * mx.exp(log_decay)
    state = state + _t(beta * (v - k @ _t(state))) * k
    return [mx.moveaxis(q @ _t(state), 2, 1), state]


def _chunks(inputs: list[Array]) -> list[Array]:
    """The chunked form of Yang, Kautz and Hatamizadeh's "Gated Delta Networks".

    All that lies within a chunk is done for every chunk at once. Only the state goes in turn.
    """
    *tokens, state = inputs
    rows, length, heads, _ = tokens[0].shape
    size = min(_CHUNK, length)
    q, k, v, log_decay, beta = (_by_chunk(x, size) for x in tokens)
    row, column = mx.arange(size).reshape(size, 1), mx.arange(size)
    # Summed for each pair of tokens, since a difference of running sums would lose a restart's
    # neighbours to rounding.
    between = mx.exp(mx.cumsum(mx.where(row > column, log_decay, 0.0), -2))
    between = mx.where(row >= column, between, 0.0)
    from_start, to_end = mx.exp(mx.cumsum(log_decay, -2)), _t(between[..., -1:, :])

    # A token's correction depends on those before it in the chunk, and on the state at its start.
    solve = _unit_inverse(beta * between * (k @ _t(k))) * _t(beta)
    parts = solve @ v, (solve * _t(from_start)) @ k, k * to_end, from_start[..., -1:, :]
    states, corrections, state = [], [], state[None]
    for wanted, reads, writes, fade in zip(*(mx.split(x, q.dim(0)) for x in parts), strict=True):
        states.append(state)
        corrections.append(wanted - reads @ _t(state))
        state = fade * state + _t(corrections[-1]) @ writes
    output = from_start * (q @ _t(mx.concatenate(states)))
    output = output + (between * (q @ _t(k))) @ mx.concatenate(corrections)
    output = output.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, v.dim(-1))
    return [output[:, :length], state[0]]


def _by_chunk(x: Array, size: int) -> Array:
    """[B, L, H, D] -> float32 [chunks, B, H, size, D]. The zeros that fill it change no state."""
    x = mx.pad(x, [(0, 0), (0, -x.dim(1) % size), (0, 0), (0, 0)]) if x.dim(1) % size else x
    x = x.reshape(x.dim(0), -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)
    return mx.contiguous(x.astype(DType.FLOAT32))


def _unit_inverse(matrix: Array) -> Array:
    """The inverse of the identity plus what lies below the diagonal of `matrix`.

    Inverses of the diagonal's blocks are joined in pairs, by products alone. A series of powers
    would take as many products, but its terms grow past float32's precision when keys repeat.
    """
    size = matrix.dim(-1)
    row, column = mx.arange(size).reshape(size, 1), mx.arange(size)

    def forward(inputs: list[Array]) -> Array:
        inverse = mx.eye(size)
        for level in range(max((size - 1).bit_length(), 1)):
            lower, upper = row // 2**level, column // 2**level
            links = mx.where((lower == upper + 1) & (upper % 2 == 0), inputs[0], 0.0)
            inverse = inverse - (inverse @ links @ inverse if level else links)
        return inverse

    def backward(_: list[Array], seeds: list[Array], outputs: list[Array]) -> Array:
        return mx.where(row > column, -(_t(outputs[0]) @ seeds[0] @ _t(outputs[0])), 0.0)

    if not kernels.training():
        return forward([matrix])
    return mx.custom_vjp(forward, backward)([matrix])[0]


def _t(x: Array) -> Array:
    return mx.swapaxes(x, -1, -2)
