"""Before a run on chats: keep their format with the weights, and see that it can be learnt."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pymlxc import core as mx
from pymlxc.models.decoder import Decoder
from pymlxc.packs.chat_template import EXTRA_TEMPLATES
from pymlxc.tuning.trainable import Trainable

_PROBES = 64
# Tokens that pre-training never saw end up with nearly one row of the head. In SmolLM2-135M,
# <|im_end|> lies 0.02 of the usual distance from such a token, and 0.2 after instruction tuning.
_UNTRAINED_DISTANCE = 0.1


def adopt_chat_format(trainable: Trainable, formats: Sequence[str]) -> None:
    """Make the format that chats are trained in the one that `trainable` generates and saves.

    `formats` are names of fixed templates, or "" for the one that the tokenizer follows.
    """
    if not formats:
        return
    if len(formats) > 1:
        names = [name or "the model's own" for name in formats]
        warnings.warn(
            f"the chats are in several formats ({', '.join(names)}); only the first is saved",
            stacklevel=4,
        )
    model = trainable.model
    template = model.tokenizer().template_named(formats[0])
    if template is not model.tokenizer().chat_template:
        kept = {n: text for n, text in model.carried.items() if not n.startswith(EXTRA_TEMPLATES)}
        trainable.carry(kept | template.files())
    _check_end_of_turn(trainable)


def _check_end_of_turn(trainable: Trainable) -> None:
    model = trainable.model
    tokenizer = model.tokenizer()
    token = tokenizer.end_of_turn_id
    if token is None or token >= model.config.vocab_size:
        return
    rows = _sketch_of_head(model)
    distances = np.linalg.norm(rows - rows[token], axis=1)
    distances[token] = np.inf
    usual = np.median(np.linalg.norm(rows - rows.mean(0), axis=1))
    if distances.min() >= _UNTRAINED_DISTANCE * usual:
        return
    with trainable.using([value + 1 for value in trainable.values()]):
        if not np.array_equal(_sketch_of_head(model)[token], rows[token]):
            return  # this run trains its row
    text = tokenizer.id_token(token)
    warnings.warn(
        f"{text}, which ends each reply, is untrained in this model: its output row is nearly that "
        "of other tokens, so the tuned model could not learn to stop reliably. Train the row with "
        f"--train-tokens '{text}' (train_tokens in Python), or start from a chat model",
        stacklevel=5,
    )


def _sketch_of_head(model: Decoder) -> NDArray[np.float32]:
    """The head's rows, with any update, in a few random directions, which keep their distances."""
    size = model.config.hidden_size
    probes = np.random.default_rng(0).standard_normal((_PROBES, size), np.float32) / size**0.5
    with mx.using_device(model.device):
        logits = model.head.forward(mx.array(probes).astype(model.dtype))
        return logits.astype(mx.DTYPE_FLOAT32).numpy().T
