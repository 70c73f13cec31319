import json
import math
from dataclasses import dataclass, field
from enum import Enum

import numpy as np
import pytest

from pymlxc.common.atomic import write_json
from pymlxc.common.records import (
    DURATION,
    OMITEMPTY,
    SKIP,
    from_json,
    key,
    read_json,
    to_json,
    untagged,
)


class Kind(str, Enum):
    NONE = ""
    FAST = "fast"


@untagged
@dataclass
class Shape:
    num_layers: int = 0


@dataclass
class Record:
    name: str
    ok: bool = field(default=False, metadata=key("valid"))
    kind: Kind = field(default=Kind.NONE, metadata=OMITEMPTY)
    elapsed: float = field(default=0.0, metadata=DURATION | OMITEMPTY)
    shape: Shape = field(default_factory=Shape, metadata=OMITEMPTY)
    losses: list[float] = field(default_factory=list, metadata=OMITEMPTY)
    best: Shape | None = field(default=None, metadata=OMITEMPTY)
    callback: object = field(default=None, metadata=SKIP)


def test_empty_values_are_left_out_as_in_go_but_a_struct_never_is():
    assert to_json(Record("a")) == {"name": "a", "valid": False, "shape": {"NumLayers": 0}}


def test_a_record_survives_a_file(tmp_path):
    record = Record("é\udcff\n", True, Kind.FAST, 1.5, Shape(2), [np.float32(0.5)], Shape(3))
    write_json(tmp_path / "r.json", record)
    data = read_json(tmp_path / "r.json")
    assert (data["elapsed"], data["kind"]) == (1_500_000_000, "fast")
    assert from_json(Record, data | {"from_a_later_version": 1}) == record


def test_numbers_that_json_lacks_become_null():
    data = to_json(Record("a", losses=[math.inf]))
    assert data["losses"] == [None]
    assert math.isnan(from_json(Record, data).losses[0])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "lacks the key 'name'"),
        ({"name": "a", "losses": [1, "2"]}, r"losses\[1\] must be of type float"),
        ({"name": "a", "best": {"NumLayers": True}}, "best.NumLayers must be of type int"),
        ({"name": "a", "kind": "slow"}, "must be one of '', 'fast'"),
    ],
)
def test_a_wrong_value_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        from_json(Record, data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_is_read_as_editors_save_it(tmp_path, encoding):
    text = json.dumps({"name": "é"}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "r.json").write_bytes(text.encode(encoding))
    assert read_json(tmp_path / "r.json") == {"name": "é"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\n"a": 1,\n"b"}', "not valid JSON.*line 3"),
        (b"[]", "must hold a JSON object"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        ("{}".encode("utf-16")[:-1], "not UTF-16"),
        (b"[" * 200_000, "nested too deeply|not valid JSON"),
        (b" " * 300_001, "limit is 300,000"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, data, message):
    (tmp_path / "r.json").write_bytes(data)
    with pytest.raises(ValueError, match=rf"r\.json.*({message})"):
        read_json(tmp_path / "r.json", limit=300_000)
