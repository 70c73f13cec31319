"""Any number of prompts, a batch at a time."""

from collections.abc import Iterator, Mapping
from threading import Event

from pymlxc.generation.generate import Context, decode, prefill, stop_ids
from pymlxc.generation.generate_config import GenerateConfig
from pymlxc.generation.text import Meter
from pymlxc.models.decoder import Decoder

Prompts = Mapping[int, list[int]]  # checked ids, by the caller's index


def prefilled(
    decoder: Decoder, prompts: Prompts, size: int, meter: Meter, cancel: Event | None
) -> Iterator[tuple[list[int], Context]]:
    """Groups of prompts of like length, so that little is padding, each with its context."""
    order = sorted(prompts, key=lambda index: len(prompts[index]))
    for begin in range(0, len(order), size):
        group = order[begin : begin + size]
        context = prefill(decoder, [prompts[index] for index in group], cancel)
        meter.prefilled(sum(len(prompts[index]) for index in group))
        yield group, context


def completions(
    decoder: Decoder,
    prompts: Prompts,
    config: GenerateConfig,
    size: int,
    meter: Meter,
    cancel: Event | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's index and new ids, with any stop token, as soon as it has ended."""
    if not config.max_tokens:
        yield from ((index, []) for index in prompts)
        return
    stops = stop_ids(decoder, config)
    made: dict[int, list[int]] = {index: [] for index in prompts}
    for group, context in prefilled(decoder, prompts, size, meter, cancel):
        for step in decode(context, config, cancel):
            meter.decoded(sum(token not in stops for token in step.values()))
            for row, token in step.items():
                (ids := made[group[row]]).append(token)
                if token in stops or len(ids) == config.max_tokens:
                    yield group[row], ids
            meter.resume()
