"""Random keys made from the seed and the step, so that a checkpoint has no random state to hold."""

import numpy as np

from pymlxc import core as mx
from pymlxc.core import Array

# Each use of randomness has a stream of its own.
INIT, PREPARE, DROPOUT, VALIDATE = range(4)


def derive_key(seed: int, *path: int) -> Array:
    """A key that depends on `seed` and `path` alone, and is unrelated to any other path's."""
    (entropy,) = np.random.SeedSequence(seed, spawn_key=path).generate_state(1, np.uint64)
    return mx.random_key(int(entropy) >> 1)
