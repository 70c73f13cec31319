"""DPO against TRL. Both have the reference's log-probabilities after the warm-up epoch."""

import runpy
from pathlib import Path
from typing import Any

import pytest
import workloads
from contest import Contest, python

import pymlxc as mlx

PAIRS = 4
#: Each contender's worker, its adapter's format, and whether it recomputes layers.
CONTENDERS = {
    "pymlxc": ("with_pymlxc", "go-mlx", False),
    "TRL": ("with_trl", "peft", False),
    "TRL, checkpointed (its default)": ("with_trl", "peft", True),
}


@pytest.mark.parametrize("name", CONTENDERS)
def bench_cpu_dpo(benchmark: Any, contest: Contest, tmp_path: Path, name: str) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/dpo.py"))
    chats = [sample.messages for sample in mlx.load_dataset(workloads.wikisql())]
    pairs = example["as_pairs"](chats)[:PAIRS]
    for pair in pairs:
        pair |= {
            side: [{"role": "assistant", "content": pair[side]}] for side in ("chosen", "rejected")
        }
    model, (worker, form, checkpointed) = workloads.smol(), CONTENDERS[name]
    tokenizer = mlx.load_tokenizer(model)
    texts = [
        tokenizer.render_chat(p["prompt"] + p[s], False)
        for p in pairs
        for s in ("chosen", "rejected")
    ]
    work = {
        "name": "CPU, SmolLM2-135M, DPO on WikiSQL pairs",
        "task": "dpo",
        "model": str(model),
        "adapter": str(
            workloads.adapter(model, form, tmp_path / "adapter", workloads.EVERY_PROJECTION)
        ),
        "pairs": pairs,
        "batch_size": 4,
        "lr": 1e-5,
        "checkpointed": checkpointed,
        "tokens": sum(len(tokenizer.encode(text)) for text in texts),
    }
    contest.enter(benchmark, name, python(worker), work, None, 3)
