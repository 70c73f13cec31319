"""Runs the programs on a release's files. As a script, it prints how far each result has moved."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from released.programs import BY_STEP, PROGRAMS, RESUMABLE, STOP

RELEASES = sorted(file.parent for file in Path(__file__).resolve().parent.glob("*/surface.txt"))


def stored_results(release):
    """{program: {name: array}}, as the release computed them without a stop."""
    results = {}
    for key, values in sorted(load_file(release / "results.safetensors").items()):
        program, name = key.split("/")
        results.setdefault(program, {})[name] = values
    return results


def cases():
    """(release, program, whether it resumes the stored checkpoint) for each comparison."""
    return [
        (release, program, resume)
        for release in RELEASES
        for program in stored_results(release)
        for resume in ([False, True] if program in RESUMABLE else [False])
    ]


def as_the_release_read_it():
    """0.1.0 trimmed the space before each completion, so its results hold for rows without it."""
    file = Path("train.jsonl")
    file.write_text(file.read_text().replace('"completion": " ', '"completion": "'))


def differences(release, program, resume):
    """For each result, its largest difference as a share of the largest stored value."""
    as_the_release_read_it()
    keywords = {"checkpoint_dir": f"runs/{program}", "resume": True} if resume else {}
    results, found = PROGRAMS[program](**keywords), {}
    for name, stored in stored_results(release)[program].items():
        wanted = stored[STOP:] if resume and name in BY_STEP else stored
        assert np.shape(results[name]) == wanted.shape, name
        found[name] = float(np.abs(results[name] - wanted).max() / np.abs(wanted).max())
    return found


def main():
    figures = []
    for release, program, resume in cases():
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(shutil.copytree(release, scratch, dirs_exist_ok=True))
            found = differences(release, program, resume)
            os.chdir(release)
        figures += found.values()
        shown = ", ".join(f"{name} {value:.1e}" for name, value in found.items())
        print(f"{release.name} {program}{' resumed' * resume}: {shown}")
    print(f"largest relative difference: {np.max(figures):.1e}")


if __name__ == "__main__":
    main()
