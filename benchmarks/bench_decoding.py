"""Greedy decoding on the CPU, against transformers and llama.cpp."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest
import workloads
from contest import Contest, python

import pymlxc as mlx

PROMPT = (
    "Here is a long list of the numbers from one to a hundred, in words: one, two, three, four,"
)
WORKERS = {"pymlxc": "with_pymlxc", "transformers": "with_torch", "llama.cpp": "with_llama_cpp"}


def _work(name: str, model: Path, **more: object) -> dict[str, Any]:
    prompt = mlx.load_tokenizer(workloads.smol()).encode(PROMPT)
    work = {"name": f"CPU, SmolLM2-135M, {name}", "device": "cpu", "model": str(model)}
    return {**work, "prompt": prompt, **more}


def _worker(contender: str) -> list[str]:
    return python(WORKERS[contender.split(",")[0]])


@pytest.mark.parametrize("contender", ["pymlxc", "transformers, float32"])
def bench_cpu_decoding(benchmark: Any, contest: Contest, contender: str) -> None:
    """The prompt is on the clock, and the contenders must choose the very same tokens."""
    work = _work("greedy decoding", workloads.smol(), task="decode", tokens=64)
    contest.enter(benchmark, contender, _worker(contender), work, 0, rounds=5)


@pytest.mark.parametrize(
    "contender", ["pymlxc", "pymlxc, int8", "pymlxc, bfloat16 base", "llama.cpp, Q4_0"]
)
@pytest.mark.parametrize(("rows", "tokens"), [(1, 64), (8, 16)], ids=["one", "eight"])
def bench_cpu_4_bit_decoding(
    benchmark: Any, contest: Contest, contender: str, rows: int, tokens: int
) -> None:
    """The prompt is read beforehand. The contenders must agree on the token that follows it."""
    if contender.startswith("llama.cpp"):
        if not find_spec("llama_cpp"):
            pytest.skip("pip install llama-cpp-python, which builds llama.cpp for this CPU")
        model = workloads.smol_q4_0(contest.folder)
    else:
        model = (
            workloads.smol() if "bfloat16" in contender else workloads.smol_4_bit(contest.folder)
        )
    work = _work(f"4-bit decoding, {rows} x {tokens}", model, task="continuing", rows=rows)
    work |= {"tokens": tokens, "precision": "int8" if "int8" in contender else "float32"}
    contest.enter(benchmark, contender, _worker(contender), work, 0)
