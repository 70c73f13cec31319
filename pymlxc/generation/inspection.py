"""A look at the keys and queries inside the decoder."""

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.core import Array
from pymlxc.generation.results import AttentionSnapshot
from pymlxc.models.decoder import Decoder
from pymlxc.models.mixer import offering


def inspect_attention(decoder: Decoder, ids: list[int]) -> AttentionSnapshot:
    """Run checked ids without a cache, so that sliding layers show every position too."""
    config = decoder.config
    offering(decoder.new_cache(), "contents", "inspect attention")
    with mx.using_device(decoder.device):
        tokens = mx.from_numpy(np.array([ids], np.int32))
        span = decoder.span(tokens, None)
        span.max_window, span.trace = decoder.context_limit, []
        decoder.residuals(tokens, span, None)
        return AttentionSnapshot(
            num_layers=config.num_layers,
            num_heads=config.layers[0].num_kv_heads,
            seq_len=len(ids),
            head_dim=config.layers[0].head_dim,
            num_query_heads=config.num_heads,
            keys=[flat_heads(keys) for _, keys in span.trace],
            queries=[flat_heads(queries) for queries, _ in span.trace],
            architecture=config.architecture,
        )


def flat_heads(tensor: Array) -> list[NDArray[np.float32]]:
    """[1, heads, L, D] -> a float32 copy [L * D] of each head, on the host."""
    values = np.array(tensor.astype(mx.DTYPE_FLOAT32).numpy(), np.float32)
    return list(values.reshape(tensor.shape[1], -1))
