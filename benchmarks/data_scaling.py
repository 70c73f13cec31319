"""Time and memory of reading and tokenising 10,000 and 100,000 rows, in each file format.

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
from pathlib import Path

SIZES = (10_000, 100_000)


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


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(path: Path, model: str) -> tuple[float, float, float]:
    """CPU seconds to read, CPU seconds to tokenise and batch, and megabytes added to the peak."""
    from pymlxc.api.data import DatasetConfig, load_dataset
    from pymlxc.packs.hub import resolve_model
    from pymlxc.packs.tokenizer import load_tokenizer
    from pymlxc.train.data.encoding import SampleEncoder
    from pymlxc.train.data.order import Ordering
    from pymlxc.train.data.rows import encode_samples

    encoder = SampleEncoder(load_tokenizer(resolve_model(model)))
    baseline, began = peak_megabytes(), time.process_time()
    samples = load_dataset(path, DatasetConfig(as_chat=True)).samples()
    read = time.process_time()
    rows = encode_samples(samples, encoder).rows
    Ordering(4, group_by_length=True, shuffle=True).plan([len(row.ids) for row in rows])
    return read - began, time.process_time() - read, peak_megabytes() - baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model

    print("| format | rows | read, CPU s | tokenise and batch, CPU s | memory, MB |")
    print("|---|---|---|---|---|")
    workers = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as folder, workers:
        for suffix in ("jsonl", "json", "csv"):
            for count in SIZES:
                path = Path(folder, f"rows.{suffix}")
                workers.apply(write_rows, (path, count))
                read, encode, memory = workers.apply(measure, (path, model))
                print(f"| {suffix} | {count:,} | {read:.2f} | {encode:.1f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
