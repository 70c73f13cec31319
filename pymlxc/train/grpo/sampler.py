"""Turns samples into prompts for one model, and prompts into rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass

from pymlxc.generation.generate import GenerateConfig, checked_prompt, sample_batch
from pymlxc.models.decoder import Decoder
from pymlxc.train.data.encoding import with_bos
from pymlxc.train.data.record import DataError
from pymlxc.train.grpo.samples import split_answer
from pymlxc.train.grpo.types import GRPOConfig, GRPORollout, GRPOSample


@dataclass
class Prompt:
    """A sample, and the ids that the model continues."""

    sample: GRPOSample
    ids: list[int]


class Sampler:
    """Samples completions from a model as it is at the time, adapter included."""

    def __init__(self, decoder: Decoder, config: GRPOConfig) -> None:
        self._decoder = decoder
        self._config = config

    def encode(self, sample: GRPOSample) -> Prompt:
        """The sample's prompt, if it leaves room for a completion."""
        try:
            ids = checked_prompt(self._decoder, self._ids(sample))
        except (ValueError, IndexError) as error:
            raise DataError(f"{sample.origin}: {error}") from error
        limit = self._decoder.info().context_length
        if limit and len(ids) + self._config.max_tokens > limit:
            raise DataError(
                f"{sample.origin}: a prompt of {len(ids):,} tokens and a completion of up to "
                f"{self._config.max_tokens:,} do not fit the model's context of {limit:,}"
            )
        return Prompt(sample, ids)

    def sample(
        self, prompts: Sequence[Prompt], count: int, temperature: float
    ) -> list[list[GRPORollout]]:
        """`count` completions of each prompt, decoded together. Each prompt is read once."""
        # No top-k or top-p: the loss assumes that every token was drawn from the whole softmax.
        config = GenerateConfig(max_tokens=self._config.max_tokens, temperature=temperature)
        repeated = [prompt.ids for prompt in prompts for _ in range(count)]
        rollouts = [self._rollout(ids) for ids in sample_batch(self._decoder, repeated, config)]
        return [rollouts[start : start + count] for start in range(0, len(rollouts), count)]

    def _ids(self, sample: GRPOSample) -> Sequence[int]:
        if len(sample.ids):
            return sample.ids
        tokenizer = self._decoder.tokenizer()
        if sample.messages or self._config.chat:
            turns = sample.messages or [{"role": "user", "content": sample.prompt}]
            text = tokenizer.render_chat(turns, True, sample.tools or None)
            return tokenizer.encode(text, add_special_tokens=False)
        return with_bos(tokenizer, tokenizer.encode(sample.prompt, add_special_tokens=False))

    def _rollout(self, ids: list[int]) -> GRPORollout:
        words = [token for token in ids if token not in self._decoder.stop_ids]
        # Without a tokenizer, a reward function has the ids alone to go by.
        text = self._decoder.tokenizer().decode(words) if self._decoder.has_tokenizer else ""
        reasoning, answer = split_answer(text)
        return GRPORollout(text, reasoning, answer, ids)
