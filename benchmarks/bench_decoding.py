"""Greedy decoding on the CPU against transformers and llama.cpp, with the prompt on the clock."""

import shutil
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


def _enter(
    benchmark: Any, contest: Contest, name: str, contender: str, model: Path, rows: int = 1
) -> None:
    work = {
        "name": f"CPU, SmolLM2-135M, {name}",
        "task": "decode",
        "device": "cpu",
        "model": str(model),
        "prompt": mlx.load_tokenizer(workloads.smol()).encode(PROMPT),
        "rows": rows,
        "tokens": 64,
        "precision": "int8" if contender.endswith("int8") else "float32",
    }
    # The dense models must choose the very same tokens.
    tolerance = 0 if model == workloads.smol() else None
    worker = python(WORKERS[contender.split(",")[0]])
    contest.enter(benchmark, contender, worker, work, tolerance, rounds=5)


@pytest.mark.parametrize("contender", ["pymlxc", "transformers, float32"])
def bench_cpu_decoding(benchmark: Any, contest: Contest, contender: str) -> None:
    _enter(benchmark, contest, "greedy decoding", contender, workloads.smol())


@pytest.mark.parametrize("contender", ["pymlxc", "pymlxc, int8", "llama.cpp, Q4_0"])
def bench_cpu_4_bit_decoding(benchmark: Any, contest: Contest, contender: str) -> None:
    is_ours = contender.startswith("pymlxc")
    if not is_ours and not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not on PATH")
    model = workloads.smol_4_bit if is_ours else workloads.smol_q4_0
    _enter(benchmark, contest, "4-bit decoding", contender, model(contest.folder))


@pytest.mark.parametrize("contender", ["pymlxc", "pymlxc, int8", "pymlxc, bfloat16 base"])
def bench_cpu_4_bit_batch(benchmark: Any, contest: Contest, contender: str) -> None:
    model = workloads.smol() if "bfloat16" in contender else workloads.smol_4_bit(contest.folder)
    _enter(benchmark, contest, "4-bit decoding of 8 rows", contender, model, rows=8)
