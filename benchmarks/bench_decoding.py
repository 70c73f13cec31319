"""Greedy decoding on the CPU against transformers. The time includes reading the prompt."""

from typing import Any

import pytest
import workloads
from contest import Contest, python

import pymlxc as mlx

PROMPT = (
    "Here is a long list of the numbers from one to a hundred, in words: one, two, three, four,"
)
CONTENDERS = {
    "pymlxc": "with_pymlxc",
    "pymlxc, 4-bit base": "with_pymlxc",
    "transformers, float32": "with_torch",
}


@pytest.mark.parametrize("contender", CONTENDERS)
def bench_cpu_decoding(benchmark: Any, contest: Contest, contender: str) -> None:
    quantised = "4-bit" in contender
    work = {
        "name": "CPU, SmolLM2-135M, greedy decoding",
        "task": "decode",
        "device": "cpu",
        "model": str(workloads.smol_4_bit(contest.folder) if quantised else workloads.smol()),
        "prompt": mlx.load_tokenizer(workloads.smol()).encode(PROMPT),
        "tokens": 64,
    }
    # The dense models must choose the very same tokens.
    tolerance = None if quantised else 0
    contest.enter(benchmark, contender, python(CONTENDERS[contender]), work, tolerance, rounds=5)
