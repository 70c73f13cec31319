"""Time and memory of reading, tokenising and batching chats: all that precedes the first step.

Run it as a script. Each measurement has a process of its own, so that peaks do not carry over.
"""

import argparse
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def write_rows(path: Path, count: int) -> None:
    pairs = [
        (f"table: 1-{n}\ncolumns: Player, No., Team\nQ: Who wore {n}?", f"SELECT Player -- {n}")
        for n in range(count)
    ]
    with path.open("w", newline="", encoding="utf-8") as stream:
        if path.suffix == ".csv":
            csv.writer(stream).writerows([("prompt", "response"), *pairs])
            return
        rows = [
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
            for q, a in pairs
        ]
        if path.suffix == ".json":
            json.dump(rows, stream)
        else:
            stream.writelines(json.dumps(row) + "\n" for row in rows)


def usage(who: int) -> tuple[float, float]:
    """CPU seconds, and the peak resident megabytes of the largest process."""
    used = resource.getrusage(who)
    unit = 1 if sys.platform == "darwin" else 1024
    return used.ru_utime + used.ru_stime, used.ru_maxrss * unit / 1e6


def measure(path: Path, model: str) -> str:
    """A line of the table. The model's weights are not loaded."""
    from pymlxc.api.data import DatasetConfig
    from pymlxc.packs.hub import resolve_model
    from pymlxc.packs.tokenizer import load_tokenizer
    from pymlxc.train.data.dataset import open_data
    from pymlxc.train.data.encoding import SampleEncoder
    from pymlxc.train.data.order import Ordering, select
    from pymlxc.train.data.rows import encode_samples

    encoder = SampleEncoder(load_tokenizer(resolve_model(model)))
    began = time.perf_counter()
    data = encode_samples(open_data(path, DatasetConfig(as_chat=True)), encoder, 2048)
    plan = Ordering(4, group_by_length=True, shuffle=True).plan(data.lengths)
    assert select(plan, data.rows)[0]
    seconds = time.perf_counter() - began
    (own, peak), (workers, theirs) = map(usage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    figures = f"{seconds:.1f} | {own + workers:.1f} | {peak:.0f} | {theirs:.0f}"
    return f"| {path.suffix[1:]} | {data.report.samples:,} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", default=["jsonl", "json", "csv"])
    args = parser.parse_args()

    print("| format | rows | seconds | CPU seconds | peak MB | a worker's peak MB |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in args.formats:
            for count in args.rows:
                path = Path(folder, f"rows.{suffix}")
                alone(write_rows, path, count)
                print(alone(measure, path, args.model), flush=True)


def alone(function: Callable[..., object], *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    main()
