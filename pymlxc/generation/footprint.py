"""The memory that sampling a batch takes, by arithmetic."""

from collections.abc import Sequence

from pymlxc.generation.generate import PREFILL_CHUNK
from pymlxc.models.decoder import Decoder

_CACHE_BLOCK = 256
_COPIES_OF_LOGITS = 6


def sampling_memory(decoder: Decoder, prompts: Sequence[int], rows: int, max_tokens: int) -> int:
    """About the bytes to continue prompts of these lengths in `rows` rows, to their full length."""
    config, longest = decoder.config, max(prompts)
    length = -(-(longest + max_tokens) // _CACHE_BLOCK) * _CACHE_BLOCK
    held = 0
    for layer in config.layers:
        if sizes := layer.recurrence:
            held += 4 * sizes.value_heads * sizes.key_dim * sizes.value_dim
        elif layer.kv_source is None:
            positions = min(length, layer.window or length)
            held += 2 * positions * layer.num_kv_heads * layer.head_dim * decoder.dtype.itemsize
    # Reading the prompts takes one layer's activations and scores at a time.
    inner = max(layer.intermediate_size for layer in config.layers)
    width = 4 * config.hidden_size + 3 * inner + config.num_heads * longest
    reading = len(prompts) * min(longest, PREFILL_CHUNK) * width * decoder.dtype.itemsize
    return rows * (held + 4 * _COPIES_OF_LOGITS * config.vocab_size) + reading
