"""The batches of prompts that a GRPO run meets."""

import hashlib
from collections.abc import Sequence
from functools import partial

from pymlxc.models.decoder import Decoder
from pymlxc.train.data.identity import TRAINING_DATA, VALIDATION_DATA, identify, tokenizer_identity
from pymlxc.train.data.order import Ordering, select
from pymlxc.train.loop.objective import Extent, TrainingData
from pymlxc.train.methods.grpo.former import former_samples, hashed_form
from pymlxc.train.methods.grpo.rewards import check_answers, reward_name, weighted_rewards
from pymlxc.train.methods.grpo.sampler import Prompt, Sampler
from pymlxc.train.methods.grpo.settings import GRPOSettings
from pymlxc.train.methods.grpo.types import GRPOSample


def plan_prompts(
    decoder: Decoder,
    samples: Sequence[GRPOSample],
    valid: Sequence[GRPOSample],
    config: GRPOSettings,
) -> TrainingData[Prompt]:
    """Check and tokenise every prompt, so that a bad one is found before the first step."""
    if config.group_size < 2:
        raise ValueError("group_size must be at least 2: advantages compare a group's completions")
    check_answers(samples, config)
    check_answers(valid, config)
    encode = Sampler(decoder, config).encode
    prompts, held_out = list(map(encode, samples)), list(map(encode, valid))
    ordering = Ordering(config.batch_size, shuffle=config.shuffle, seed=config.seed)
    lengths = [len(prompt.ids) for prompt in prompts]
    identity = {
        **tokenizer_identity(decoder.tokenizer() if decoder.has_tokenizer else None),
        "rewards": [[reward_name(f), factor] for f, factor in weighted_rewards(config)],
    }
    # Validation decodes one completion for each prompt, so a batch has room for more.
    size = config.batch_size * config.group_size
    chats = [sample for sample in samples if sample.messages or (config.chat and sample.prompt)]
    data = TrainingData(
        lambda epoch: select(ordering.plan(lengths, epoch), prompts),
        identity,
        [held_out[start : start + size] for start in range(0, len(held_out), size)],
        epochs_alike=True,
        extent=Extent(size, max(len(p.ids) for p in prompts + held_out) + config.max_tokens),
        chat_formats=list(dict.fromkeys(sample.template for sample in chats)),
    )
    identify(data, TRAINING_DATA, _fingerprint(samples), partial(former_samples, samples))
    if config.tracks_best():
        identify(data, VALIDATION_DATA, _fingerprint(valid), partial(former_samples, valid))
    return data


def _fingerprint(samples: Sequence[GRPOSample]) -> str:
    return hashlib.sha256(b"".join(map(hashed_form, samples))).hexdigest()
