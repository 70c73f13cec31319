"""Sampling on several ranks that gives the completions that one process would."""

from collections.abc import Sequence

import numpy as np

from pymlxc import core as mx
from pymlxc.generation.generate import GenerateConfig, prefill, stop_ids
from pymlxc.generation.sampling import TokenChooser
from pymlxc.models.decoder import Decoder
from pymlxc.train.loop.ranks import Ranks


def sample_in_lockstep(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    mine: list[int],
    config: GenerateConfig,
    ranks: Ranks,
) -> list[list[int]]:
    """`sample_batch` for all the prompts, of which this rank runs the model on `mine` alone.

    A row's random draw depends on its place among the unfinished rows, so the ranks tell each
    other their tokens, and each draws for a batch of the whole size.
    """
    stops, vocab_size = stop_ids(decoder, config), decoder.config.vocab_size
    chooser = TokenChooser(config, len(prompts), vocab_size)
    context = prefill(decoder, [prompts[row] for row in mine]) if mine else None
    completions: list[list[int]] = [[] for _ in prompts]
    # `decode` draws a token before it knows whether the one before was a stop.
    going = drawn_for = list(range(len(prompts)))
    for _ in range(config.max_tokens):
        tokens = np.zeros(len(prompts), np.float32)
        if context and mine:
            places = mx.array([mine.index(row) if row in mine else 0 for row in drawn_for])
            drawn = chooser.choose(mx.take(context.logits, places, 0), context.length).ints()
            tokens[mine] = [drawn[drawn_for.index(row)] for row in mine]
        everyones = ranks.sum_arrays([mx.from_numpy(tokens)])[0].astype(mx.DTYPE_INT32).ints()
        for row in going:
            completions[row].append(everyones[row])
        drawn_for, going = going, [row for row in going if everyones[row] not in stops]
        if not going:
            break
        kept = [place for place, row in enumerate(mine) if row in going]
        if context and 0 < len(kept) < len(mine):
            context.select(mx.array(kept))
        mine = [mine[place] for place in kept]
        if context and mine:
            context.advance(mx.array([[everyones[row]] for row in mine]))
    return completions
