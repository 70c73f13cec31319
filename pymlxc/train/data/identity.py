"""What a checkpoint knows of its data, and how one from release 0.1.0 is brought up to date."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from pymlxc.packs.tokenizer import Tokenizer
from pymlxc.train.data import former
from pymlxc.train.data.blocks import sample_hash
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.former_tokens import has_former_tokens
from pymlxc.train.data.reading import Given, Reading, entries
from pymlxc.train.data.record import DataWarning, Record
from pymlxc.train.data.sample import SFTSample
from pymlxc.train.data.sources import path_records, place_files
from pymlxc.train.loop.objective import TrainingData

TRAINING_DATA, VALIDATION_DATA = "the training data", "the validation data"
# Release 0.1.0 wrote its hashes with no such mark.
_MARK = "2:"
_LENGTH = "the schedule's length"

#: For each sample, what 0.1.0 hashed, and the sample's place if it is now read differently.
FormerSamples = Callable[[], Iterable[tuple[bytes, str]]]


def tokenizer_identity(tokenizer: Tokenizer | None) -> dict[str, object]:
    """The entry by which a resume notices that the same samples would now be other tokens."""
    digest = ""
    if tokenizer is not None:
        template = tokenizer.template_identity()
        digest = hashlib.sha256((tokenizer.fingerprint() + template).encode()).hexdigest()
    return {"the tokenizer or its chat template": digest}


def identify(data: TrainingData[Any], key: str, digest: str, before: FormerSamples) -> None:
    """Enter the samples' hash under `key`, and accept the hash that 0.1.0 gave the same rows."""

    def migrate(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
        if str(saved.get(key, _MARK)).startswith(_MARK):
            return {}
        digest, count, first = hashlib.sha256(), 0, ""
        try:
            for hashed, place in before():
                digest.update(hashed)
                count, first = count + bool(place), first or place
        except (ValueError, TypeError, LookupError, AttributeError):
            return {}  # 0.1.0 could not have read these rows
        if digest.hexdigest() != saved[key]:
            return {}
        changes = {key: current[key]}
        if count:
            note = (
                f"{key} is unchanged, but {count:,} of its rows are now read differently than when "
                f"the checkpoint was saved (first at {first}); the run goes on with the new reading"
            )
            # Rows that are now left out or parted, or no longer are, change the steps in an epoch.
            if key == TRAINING_DATA and _LENGTH in saved and saved[_LENGTH] != current.get(_LENGTH):
                changes[_LENGTH] = current.get(_LENGTH)
                note += ", and its schedule is fitted to the steps that are left"
            warnings.warn(note, DataWarning, stacklevel=2)
        return changes

    data.identity[key] = _MARK + digest
    data.migrations.append(migrate)


def former_samples(reading: Reading, tokenizer: Tokenizer | None) -> Iterator[tuple[bytes, str]]:
    """The `FormerSamples` of fine-tuning and distillation."""
    encoder = SampleEncoder(tokenizer, no_eos=True)
    for entry, sample in zip_longest(former_entries(reading), reading):
        if isinstance(entry, Record):
            old = former.former_sample(entry.fields, reading.config)
        else:
            old = _as_it_was_handed_out(entry.sample())
        same = sample_hash(_comparable(old)) == sample_hash(_comparable(sample))
        same = same and (tokenizer is None or has_former_tokens(sample, tokenizer, encoder))
        yield former.hashed_form(old), "" if same else entry.origin


def former_entries(reading: Reading) -> Iterator[Record | Given]:
    """The stored records, but those of files as 0.1.0 cut their cells."""
    places = [place for place in reading.places if Path(place).expanduser().exists()]
    files = [file for place in places for file in place_files(place, reading.split)]
    if len(files) == 1 and files[0].is_file():
        return islice(path_records(files[0], reading.config.encoding, as_0_1=True), reading.count)
    return (entry for block in reading.blocks() for entry in entries(block))


def _as_it_was_handed_out(sample: SFTSample) -> SFTSample:
    """A sample that a program loaded and passed on has lost its record, so only trim it."""
    if not sample.origin:
        return sample
    shown = sample.prompt if sample.messages else sample.prompt.strip()
    for turn in sample.messages:
        shown = shown.replace(turn["content"], turn["content"].strip(), 1)
    return replace(
        sample,
        prompt=shown,
        response=sample.response.strip(),
        text=sample.text if sample.messages else sample.text.strip(),
        messages=former.messages({}, sample.messages),
        _shown=(),
    )


def _comparable(sample: SFTSample) -> SFTSample:
    """Without go-mlx's view of a chat, and without flags that say what is so anyway."""
    if not sample.messages:
        return sample
    turns = [
        {k: v for k, v in turn.items() if k != "weight" or (not v and turn["role"] == "assistant")}
        for turn in sample.messages
    ]
    return replace(sample, prompt="", response="", text="", messages=turns)
