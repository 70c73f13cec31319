"""Formats, folders, the Hub, shares for validation, and sources too big for one process."""

import bz2
import gzip
import http.server
import io
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from pymlxc.api.data import DataError, DatasetConfig, DataWarning, load_dataset
from pymlxc.train.data import hub, reading, workers
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.rows import encode_samples
from pymlxc.train.data.sources import source_rows

PAIRS = [("The harbour is", " calm."), ("a | b", "c\n")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def pairs(source, **config):
    return [(s.prompt, s.response) for s in load_dataset(source, DatasetConfig(**config))]


def arrow_bytes(writer):
    sink, table = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with writer(sink, table.schema) as out:
        out.write_table(table)
    return sink.getvalue()


FILES = {
    "train.parquet": arrow_bytes(parquet.ParquetWriter),
    "data/train-00000-of-00001.arrow": arrow_bytes(pa.ipc.new_file),
    "train/data-00000-of-00001.arrow": arrow_bytes(pa.ipc.new_stream),
    "train.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "train.csv": b'prompt,completion\nThe harbour is, calm.\na | b,"c\n"\n',
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_text_from_a_file_or_a_folder(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(FILES[name])
    assert pairs([tmp_path / name, str(tmp_path)]) == PAIRS * 2


@pytest.mark.parametrize("name", list(FILES)[:3])
def test_arrows_threads_never_touch_a_python_stream(name):
    """One that still holds it when Python exits aborts the process."""
    readers = set()

    class Watched(io.BytesIO):
        def read(self, *size):
            readers.add(threading.get_ident())
            return super().read(*size)

    assert pairs(Watched(FILES[name])) == PAIRS
    assert readers == {threading.get_ident()}


def test_a_missing_shard_or_a_cut_file_is_refused(tmp_path):
    (file := tmp_path / "train-00000-of-00002.parquet").write_bytes(FILES["train.parquet"][:-9])
    with pytest.raises(DataError, match="only 1 of the shards"):
        load_dataset(tmp_path)
    with pytest.raises(DataError, match="damaged or cut short"):
        load_dataset(file)


def test_plain_text_has_a_row_on_each_line(tmp_path):
    (tmp_path / "a.txt").write_text("[1] One, two\n\n  three\n")
    assert [s.text for s in load_dataset(tmp_path / "a.txt")] == ["[1] One, two", "  three"]


def test_markdown_has_escaped_bars_and_no_quoting():
    table = io.StringIO('| q | a |\n|---|---|\n| a \\| b | "or" |\n')
    assert pairs(table, columns={"prompt": "q", "response": "a"}) == [("a | b", '"or"')]


def test_a_bare_chats_keys_may_come_in_any_order():
    chat = [{"content": "a", "role": "user"}, {"content": "b", "role": "assistant"}]
    assert [sample.messages for sample in load_dataset(io.StringIO(json.dumps(chat)))] == [chat]


def test_columns_of_any_type_keep_their_meaning(tmp_path):
    path = tmp_path / "rows.parquet"
    columns = {
        "prompt": pa.array([0], pa.date32()),
        "response": pa.array([0.1], pa.float32()),
        "timestamp": pa.array([1], pa.timestamp("ns", "UTC")),
    }
    parquet.write_table(pa.table(columns), path)
    assert pairs(path) == [("1970-01-01", "0.1")]
    parquet.write_table(pa.table([["a"], ["b"]], names=["text", "text"]), path)
    with pytest.raises(DataError, match="the column 'text' appears twice"):
        pairs(path)


def test_bzip2_is_read_at_any_level():
    assert pairs(io.BytesIO(bz2.compress(json.dumps(ROWS).encode(), 1))) == PAIRS


def test_workers_keep_the_order_the_counts_and_the_first_error(monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_ROWS", 2)
    monkeypatch.setattr(workers, "_DONE_ALONE", 1)
    rows = [list(range(n, n + 2 + n % 4)) for n in range(40)]
    with pytest.warns(DataWarning, match=r"10 of 40 samples cut .*\(row 4; row 8; row 12; "):
        data = encode_samples(rows, SampleEncoder(None), 3)
    assert [row.ids.tolist() for row in data.rows] == [row[:4] for row in rows]
    with pytest.raises(DataError, match="row 28: token id 30 is outside"):
        encode_samples(rows, SampleEncoder(None), vocab_size=30)


def test_a_share_is_seeded_and_parts_the_samples():
    data = encode_samples([[n, n] for n in range(100)], SampleEncoder(None))
    first, again, other = (
        [[row.ids[0] for row in part.rows] for part in data.split(0.05, seed)] for seed in (1, 1, 2)
    )
    assert first == again != other
    assert (len(first[1]), np.sort(first[0] + first[1]).tolist()) == (5, list(range(100)))


REPOSITORY = {
    "README.md": b"---\nconfigs:\n- config_name: odd\n  data_files: other/*.jsonl\n"
    b"- config_name: default\n  data_files:\n  - split: train\n    path: data/train-*\n---\n",
    "data/train-00000-of-00001.parquet": FILES["train.parquet"],
    "other/rows.jsonl": b'{"text": "a"}',
}
LOAD = """
import sys, pymlxc
for name in sys.argv[1:]:
    try:
        print(len(pymlxc.load_dataset(name)))
    except (OSError, ValueError) as error:
        print(error)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in REPOSITORY]
        name = self.path.partition("/resolve/main/")[2]
        exists = "owner/tides" in self.path
        body = REPOSITORY.get(name) or json.dumps(listing if exists else {}).encode()
        self.send_response(200 if exists else 404)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{len(body)}"', "Content-Length": len(body)}
        for header in (headers | {"X-Error-Code": "RepoNotFound"}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def test_a_data_set_comes_from_the_hub_and_then_from_the_cache(tmp_path):
    def load(*names, **more):
        settings = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | settings | more
        command = [sys.executable, "-c", LOAD, *names]
        return subprocess.check_output(command, env=env, text=True).splitlines()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        *counts, choice, absent = load(
            "owner/tides", "owner/tides:odd", "owner/tides:train[50%:]", "owner/tides:x", "owner/no"
        )
        server.shutdown()
    assert counts == ["2", "1", "1"]
    assert "odd:train" in choice and "no file or folder owner/no, nor such a data set" in absent
    cached, mistyped = load("owner/tides", "dta/trian", HF_HUB_OFFLINE="1")
    assert cached == "2" and mistyped.startswith("there is no file or folder dta/trian")


@pytest.mark.parametrize(
    ("bounds", "kept"),
    [
        *((":3", range(3)), ("22:99", range(22, 25)), ("-2:", range(23, 25)), (":", range(25))),
        *((":80%", range(20)), ("-10%:", range(23, 25)), ("10%:-23", range(2, 2))),
        *(("6%:14%", range(2, 4)), ("0:-99", range(0)), (f"24:{10**30}", range(24, 25))),
    ],
)
def test_a_slice_keeps_the_rows_that_datasets_keeps(tmp_path, monkeypatch, bounds, kept):
    shards = [tmp_path / "0.txt", tmp_path / "1.txt"]
    for shard, numbers in zip(shards, (range(21), range(21, 25)), strict=True):
        shard.write_text("".join(f"row {n}\n" for n in numbers))
    monkeypatch.setattr(hub, "_download", lambda *_: shards)
    rows = source_rows([f"owner/tides:train[{bounds}]", shards[1]], "train", None)
    assert [row.fields["text"] for row in rows] == [f"row {n}" for n in (*kept, *range(21, 25))]
    with pytest.raises(ValueError, match="a share is at most 100%"):
        load_dataset("owner/tides:train[:101%]")


def test_a_mistyped_path_is_a_missing_file_without_the_hubs_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match=r"no file or folder dta/trian.*pymlxc\[data\]"):
        load_dataset("dta/trian")
