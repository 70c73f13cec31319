"""Turns samples into prompts for one model, and prompts into rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from pymlxc.generation.generate import GenerateConfig, checked_prompt, sample_batch
from pymlxc.generation.text import decode_reply, encode_chat, encode_plain, encode_prompt
from pymlxc.models.decoder import Decoder
from pymlxc.packs.chat_template import native_chat
from pymlxc.train.data.record import DataError
from pymlxc.train.loop.ranks import Ranks
from pymlxc.train.methods.grpo.lockstep import sample_in_lockstep
from pymlxc.train.methods.grpo.rewards import score_group
from pymlxc.train.methods.grpo.samples import split_answer
from pymlxc.train.methods.grpo.settings import GRPOSettings
from pymlxc.train.methods.grpo.types import GRPORollout, GRPOSample, GRPOUpdate


@dataclass
class Prompt:
    """A sample, and the ids that the model continues."""

    sample: GRPOSample
    ids: list[int]
    drawn: Sequence[list[int]] = ()  # its group's completions, if they are sampled already


class Sampler:
    """Samples completions from a model as it is at the time, adapter included."""

    def __init__(self, decoder: Decoder, config: GRPOSettings) -> None:
        self._decoder = decoder
        self._config = config

    def encode(self, sample: GRPOSample) -> Prompt:
        """The sample's prompt, if it leaves room for a completion."""
        try:
            ids = self._ids(sample)
        except (ValueError, IndexError) as error:
            raise DataError(f"{sample.origin}: {error}") from error
        limit = self._decoder.context_length
        if limit and len(ids) + self._config.max_tokens > limit:
            raise DataError(
                f"{sample.origin}: a prompt of {len(ids):,} tokens and a completion of up to "
                f"{self._config.max_tokens:,} do not fit the model's context of {limit:,}"
            )
        return Prompt(sample, ids)

    def scored(self, prompts: Sequence[Prompt], greedy: bool) -> list[GRPOUpdate]:
        """Each prompt's group, or its one greedy completion. They are decoded together."""
        config = self._config
        count = 1 if greedy else config.group_size
        drawn = [ids for prompt in prompts for ids in prompt.drawn] or sample_batch(
            self._decoder, _repeated(prompts, count), self._sampling(greedy)
        )
        rollouts = map(partial(rollout_of, self._decoder), _repeated(prompts, count), drawn)
        return [score_group(p.sample, list(islice(rollouts, count)), config) for p in prompts]

    def share(self, prompts: Sequence[Prompt], ranks: Ranks) -> list[Prompt]:
        """This rank's prompts, each with the group that it would get in one process."""
        count, mine = self._config.group_size, ranks.share_of(range(len(prompts)))
        rows = [at * count + member for at in mine for member in range(count)]
        drawn = sample_in_lockstep(
            self._decoder, _repeated(prompts, count), rows, self._sampling(False), ranks
        )
        return [replace(prompts[at], drawn=drawn[at * count : (at + 1) * count]) for at in mine]

    def _sampling(self, greedy: bool) -> GenerateConfig:
        # No top-k or top-p: the loss assumes that every token was drawn from the whole softmax.
        return GenerateConfig(self._config.max_tokens, 0.0 if greedy else self._config.temperature)

    def _ids(self, sample: GRPOSample) -> list[int]:
        decoder = self._decoder
        if len(sample.ids):
            return checked_prompt(decoder, sample.ids)
        if not (sample.messages or self._config.chat):
            return encode_plain(decoder, sample.prompt)
        turns = sample.messages or [{"role": "user", "content": sample.prompt}]
        if sample.template:
            text = native_chat(turns, sample.template)
            return encode_prompt(decoder, text, add_special_tokens=False)
        tools = {"tools": sample.tools} if sample.tools else {}
        return encode_chat(decoder, turns, sample.chat_template_kwargs | tools)


def rollout_of(decoder: Decoder, prompt: Sequence[int], ids: list[int]) -> GRPORollout:
    """What a reward function sees of the `ids` that followed a prompt."""
    if not decoder.has_tokenizer:
        return GRPORollout(token_ids=ids)
    reply = decode_reply(decoder, prompt, ids)
    text = decoder.tokenizer().decode(reply.words)
    return GRPORollout(text, *split_answer(text), ids, reply=reply.text)


def _repeated(prompts: Sequence[Prompt], count: int) -> list[list[int]]:
    return [prompt.ids for prompt in prompts for _ in range(count)]
