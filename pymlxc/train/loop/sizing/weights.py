"""Refuses a run whose weights and optimiser state alone do not fit, before they are in memory."""

import math
from typing import NamedTuple

from pymlxc import core as mx
from pymlxc.common.records import StrPath, errors_about
from pymlxc.common.sizes import size_in_bytes, size_text
from pymlxc.packs.config import load_config
from pymlxc.packs.hub import resolve_model
from pymlxc.packs.layout import is_other_modality
from pymlxc.packs.model_weights import ModelWeights
from pymlxc.packs.weights import PackWeights
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.sizing.advice import ADAPT, IF_WRONG, QUANTISE
from pymlxc.train.loop.sizing.room import Room, find_room
from pymlxc.tuning.full import FullTuning
from pymlxc.tuning.trainable import Trainable

# For each trained number: a float32 value, a gradient and AdamW's two moments.
_STATE_BYTES = 16


class _Stored(NamedTuple):
    size: int  # in memory
    numbers: int
    is_dense: bool


def check_weights_fit(
    model: StrPath, teacher: StrPath, trains_all: bool, limit: float | str
) -> int:
    """The bytes of the models, with the state of a run that `trains_all` of the first's weights."""
    own, room = _stored(model), find_room(size_in_bytes(limit))
    other = _stored(teacher).size if teacher else 0
    trains_all = trains_all and own.is_dense  # Loading refuses it otherwise.
    size = other + (_STATE_BYTES * own.numbers if trains_all else own.size)
    if (peak := mx.get_active_memory() + size) > room.most:
        what = f"full fine-tuning of {model}" if trains_all else f"the model {model}"
        cause = f"{what}{' with its teacher' if teacher else ''} takes {size_text(size)}"
        remedies = [ADAPT] * trains_all + [QUANTISE] * own.is_dense + ["use a smaller model"]
        raise _refusal(f"{cause}, so it was not loaded: the run", peak, room, remedies)
    return size


def check_state_fits(trainable: Trainable, settings: RunSettings) -> None:
    """The same for a loaded model, before the optimiser's state is made or read."""
    if not settings.checks_memory():
        return
    values, room = trainable.values(), find_room(size_in_bytes(settings.memory_limit))
    count = sum(value.size for value in values)
    others = max(mx.get_active_memory() - sum(value.num_bytes() for value in values), 0)
    if (peak := others + _STATE_BYTES * count) > room.most:
        remedies = [ADAPT] if isinstance(trainable, FullTuning) else ["lower --rank", QUANTISE]
        raise _refusal(f"with {count:,} trained parameters, the run", peak, room, remedies)


def _refusal(subject: str, peak: int, room: Room, remedies: list[str]) -> MemoryError:
    remedies = ["raise --memory-limit"] * bool(room.limit) + remedies
    return MemoryError(
        f"{subject} needs more than {size_text(room.needed(peak))} before any batch, and {room}. "
        f"To fit, {'; or '.join(remedies)}{'' if room.limit else IF_WRONG}"
    )


def _stored(path: StrPath) -> _Stored:
    root = resolve_model(path).absolute()
    pack = PackWeights(root)  # first, since it can tell that the folder is an adapter
    config = load_config(root)
    with errors_about(root):
        specs = ModelWeights(pack, config.family, config.raw).specs
    used = [spec for name, spec in specs.items() if not is_other_modality(name)]
    numbers = sum(math.prod(spec.shape) for spec in used)
    is_dense = not any(name.endswith(".scales") for name in specs)
    return _Stored(sum(spec.num_bytes for spec in used), numbers, is_dense)
