"""A checkpoint of release 0.1.0 on rows that are read as before, but written differently."""

import hashlib
import warnings
from functools import partial

import pytest

from pymlxc.train.data import former
from pymlxc.train.data.dataset import open_data
from pymlxc.train.data.identity import TRAINING_DATA, former_samples, identify
from pymlxc.train.loop.objective import TrainingData
from support.chats import FORGETFUL, TEMPLATES, chat, make_tokenizer

ROWS = [{"text": "the cat"}, chat("a", "b", "c", "d", system="be brief")]
LENGTH = "the schedule's length"


@pytest.mark.parametrize("name", [*TEMPLATES, "forgetful"])
def test_only_another_rendering_gives_a_note_and_a_new_schedule(name, tmp_path):
    reading, data = open_data(ROWS), TrainingData(list, {})
    tokenizer = make_tokenizer(tmp_path, TEMPLATES.get(name, FORGETFUL))
    identify(data, TRAINING_DATA, "new", partial(former_samples, reading, tokenizer))
    old = b"".join(former.hashed_form(former.former_sample(row, reading.config)) for row in ROWS)
    saved = {TRAINING_DATA: hashlib.sha256(old).hexdigest(), LENGTH: 2}
    current = data.identity | {LENGTH: 3}
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        changes = data.migrations[0](saved, current)
    if name in ("moving_system", "longer_cue"):
        assert changes == current
        assert "1 of its rows" in str(notes[0].message) and "row 2" in str(notes[0].message)
    else:
        assert (changes, notes) == (data.identity, [])
