"""From a live context to a KV snapshot, and back after checking that it fits the model."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.generation.generate import Context, prefill
from pymlxc.generation.inspection import flat_heads
from pymlxc.generation.snapshot import KVHeadSnapshot, KVLayerSnapshot, KVSnapshot
from pymlxc.models.batch import checked_ids
from pymlxc.models.decoder import Decoder
from pymlxc.models.mixer import offering
from pymlxc.packs.families import family_name

# MLX takes positions as 32-bit integers, and a session needs room to go on.
_MAX_OFFSET = 2**30


def capture(context: Context, tokens: list[int], generated: list[int]) -> KVSnapshot:
    """Copy a single row's state to the host."""
    config, caches = context.decoder.config, []
    states = offering(context.caches, "contents", "take a KV snapshot")
    with mx.using_device(context.decoder.device):
        for cache in states:
            keys, values = map(flat_heads, cache.contents())
            caches.append([KVHeadSnapshot(*head) for head in zip(keys, values, strict=True)])
    layers = []
    for index, layer in enumerate(config.layers):
        source = index if layer.kv_source is None else layer.kv_source
        layers.append(KVLayerSnapshot(index, source, list(caches[source])))
    return replace(
        _outline(context.decoder),
        tokens=list(tokens),
        generated=list(generated),
        token_offset=context.length,
        seq_len=max(cache.len() for cache in states),
        logit_shape=[1, 1, config.vocab_size],
        logits=context.logits.floats(),
        layers=layers,
    )


def restore(decoder: Decoder, snapshot: KVSnapshot) -> Context:
    """The context that `snapshot` was taken from."""
    _check_outline(decoder, snapshot)
    offset = snapshot.token_offset or len(snapshot.tokens)
    if not max(len(snapshot.tokens), 1) <= offset <= _MAX_OFFSET:
        raise ValueError(f"the snapshot has {len(snapshot.tokens)} tokens at offset {offset}")
    caches = offering(decoder.generation_cache(), "restore", "restore a KV snapshot")
    with mx.using_device(decoder.device):
        for index, cache in enumerate(caches):
            needed = min(offset, cache.max_size - 1) if hasattr(cache, "max_size") else offset
            pair = _cache_contents(decoder, snapshot, index, needed, offset)
            keys, values = (mx.from_numpy(part).astype(decoder.dtype) for part in pair)
            cache.restore(keys, values, offset)
        if len(snapshot.logits):
            return Context(decoder, caches, mx.from_numpy(_logits(decoder, snapshot)))
        # Version 1 has no logits. Reading the last token again gives them.
        if not len(snapshot.tokens):
            raise ValueError("the snapshot has neither logits nor tokens to go on from")
        for cache in caches:
            cache.trim(1)
        return prefill(decoder, [snapshot.tokens[-1:]], caches=caches)


def _outline(decoder: Decoder) -> KVSnapshot:
    config = decoder.config
    return KVSnapshot(
        architecture=config.architecture,
        num_layers=config.num_layers,
        num_heads=config.layers[0].num_kv_heads,
        head_dim=config.layers[0].head_dim,
        num_query_heads=config.num_heads,
    )


def _check_outline(decoder: Decoder, snapshot: KVSnapshot) -> None:
    if not isinstance(snapshot, KVSnapshot):
        raise TypeError(f"expected a KVSnapshot, got {type(snapshot).__name__}")
    mine = _outline(decoder)
    theirs = replace(
        snapshot,
        architecture=family_name(snapshot.architecture),
        num_query_heads=snapshot.num_query_heads or mine.num_query_heads,  # Go may leave it 0
    )
    for name in ("architecture", "num_layers", "num_heads", "head_dim", "num_query_heads"):
        if getattr(theirs, name) != getattr(mine, name):
            raise ValueError(
                f"the snapshot is from another model: its {name} is {getattr(theirs, name)!r} "
                f"and this model's is {getattr(mine, name)!r}"
            )
    try:
        checked_ids([*snapshot.tokens, *snapshot.generated], decoder.config.vocab_size)
    except IndexError as error:
        raise ValueError(f"the snapshot is from another model: {error}") from None


def _cache_contents(
    decoder: Decoder, snapshot: KVSnapshot, index: int, needed: int, offset: int
) -> NDArray[np.float32]:
    """One cache's keys and values, over at least `needed` positions: [2, 1, heads, L, D]."""
    layer = decoder.config.layers[index]
    entry = next((entry for entry in snapshot.layers if entry.cache_index == index), None)
    if entry is None:
        raise ValueError(f"the snapshot has no keys and values for cache {index}")
    tensors = [[head.key for head in entry.heads], [head.value for head in entry.heads]]
    sizes = {np.size(tensor) for part in tensors for tensor in part}
    length, odd = divmod(max(sizes, default=0), layer.head_dim)
    if len(entry.heads) != layer.num_kv_heads or len(sizes) != 1 or odd or length > offset:
        raise ValueError(
            f"cache {index} of the snapshot does not have {layer.num_kv_heads} heads "
            f"of size {layer.head_dim} over at most {offset} positions"
        )
    if length < needed:
        raise ValueError(
            f"cache {index} of the snapshot holds {length} positions and this model attends to "
            f"{needed}; it was taken with a shorter window or context length"
        )
    pair = np.asarray(tensors, np.float32)
    if not np.isfinite(pair).all():
        raise ValueError(f"cache {index} of the snapshot holds NaN or infinity")
    return pair.reshape(2, 1, layer.num_kv_heads, length, layer.head_dim)


def _logits(decoder: Decoder, snapshot: KVSnapshot) -> NDArray[np.float32]:
    """The last position's logits: [1, V]."""
    shape, vocab_size = list(snapshot.logit_shape), decoder.config.vocab_size
    if len(shape) > 3 or shape[-1:] != [vocab_size] or math.prod(shape) != len(snapshot.logits):
        raise ValueError(
            f"the snapshot's {len(snapshot.logits)} logits of shape {shape[:4]} do not fit "
            f"this model's vocabulary of {vocab_size}"
        )
    logits = np.asarray(snapshot.logits[-vocab_size:], np.float32)
    if np.isnan(logits).any():
        raise ValueError("the snapshot's logits hold NaN")
    return logits[None]
