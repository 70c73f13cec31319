"""A model's loss on rows, and the token that it would choose at each of their targets."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.common.cancel import check_cancel
from pymlxc.common.progress import progress_bar
from pymlxc.models.batch import TokenRow
from pymlxc.models.decoder import Decoder
from pymlxc.nn.loss import token_cross_entropy
from pymlxc.train.loop.memory import bounded_cache

_LOGITS_AT_ONCE = 1 << 24


class Scores(NamedTuple):
    """The mean loss, and the likeliest token at each target."""

    loss: float
    choices: NDArray[np.int64]


def score(
    decoder: Decoder,
    batches: Sequence[Sequence[TokenRow]],
    description: str,
    cancel: threading.Event | None,
    progress: bool,
) -> Scores:
    """Run the batches. Logits exist for only a few targets at a time."""
    total, weight, choices = 0.0, 0.0, []
    step = max(_LOGITS_AT_ONCE // decoder.config.vocab_size, 1)
    with (
        mx.using_device(decoder.device),
        bounded_cache(0, decoder.device == mx.DEVICE_GPU),
        progress_bar(len(batches), description, "batch", progress) as bar,
    ):
        for rows in batches:
            check_cancel(cancel)
            batch = decoder.make_batch(rows)
            hidden, weights = decoder.hidden_states(batch), batch.weights.numpy()
            for start in range(0, len(weights), step):
                span = slice(start, start + step)
                logits, counted = decoder.logits(hidden[span]), weights[span] != 0
                losses = token_cross_entropy(logits, batch.targets[span]).numpy()
                total += float(losses[counted].astype(np.float64) @ weights[span][counted])
                choices.append(mx.argmax(logits, -1).numpy()[counted])
            weight += float(weights.sum())
            bar.update(loss=f"{total / weight:.4g}")
    if not math.isfinite(total):
        raise FloatingPointError(f"the loss of {decoder.name} is {total}")
    return Scores(total / weight, np.concatenate(choices))
