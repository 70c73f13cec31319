"""However a file was saved, it gives the clean file's samples or an error that says where."""

import bz2
import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings, strategies as st

from pymlxc.api.data import DataError, DatasetConfig, load_dataset, load_jsonl_dataset
from pymlxc.train.data import decoding
from pymlxc.train.data.record import MAX_NESTING, MAX_ROW_CHARACTERS
from support.chats import write_jsonl

PAIRS = [("Café; thé, or?", "42"), ('Say "hi"\nnow', "2.50"), ("日本\u2028語", "naïve 🙂")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "response"), pairs=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *pairs])
    return text.getvalue()


def read(folder, name, content, **config):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [(s.prompt, s.response) for s in load_dataset(path, DatasetConfig(**config))]


LAYOUTS = {
    "lines.jsonl": JSONL,
    "blank_lines.jsonl": "\n \n" + JSONL.replace("\n", "\n\n"),
    "no_last_newline.jsonl": JSONL.rstrip(),
    "joined_with_cat.jsonl": JSONL.replace("\n", "\n\ufeff", 1),
    "upper_case.jsonl": JSONL.replace('"prompt"', '"PROMPT"').replace('"resp', '" Resp'),
    "numbers.jsonl": JSONL.replace('"42"', "42").replace('"2.50"', "2.50"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.json": json.dumps(ROWS),
    "indented_array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lines_named.json": JSONL,
    "lines.txt": JSONL,
    "fenced.jsonl": f"```jsonl\n{JSONL}```\n",
    "fenced.csv": f"```\n{table()}```",
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "tabs_named.csv": table("\t"),
    "excel_hint.csv": "sep=;\n" + table(";"),
    "title.csv": "Prompt,\n[draft] export of May,\n\n" + table(),
    "header_case.csv": table(header=(" Prompt", "RESPONSE ")),
    "empty_rows.csv": table() + ",\n\n , \n",
    "index_column.csv": table(",", ("", "prompt", "response"), [(0, *pair) for pair in PAIRS]),
    "joined.csv": table(pairs=PAIRS[:1]) + table(pairs=PAIRS[1:]),
    "joined_in_another_order.csv": table(pairs=PAIRS[:1])
    + table(",", ("Response", "Prompt"), [pair[::-1] for pair in PAIRS[1:]]),
    "markdown.txt": table("|").replace("\n", "\n|:--- | ---|\n", 1),
    "title_that_names_a_column.csv": "Text,\n\n" + table(),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_samples(tmp_path, name):
    assert read(tmp_path, name, LAYOUTS[name]) == PAIRS


@pytest.mark.parametrize("name", ["lines.jsonl", "indented_array.json", "commas.csv"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_change_nothing(tmp_path, name, newline, encoding):
    assert read(tmp_path, name, LAYOUTS[name].replace("\n", newline).encode(encoding)) == PAIRS


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "indented_array.json", "title.csv"])
@pytest.mark.parametrize("size", [5, 7, 64])
def test_rows_and_characters_may_straddle_reads(tmp_path, monkeypatch, name, size):
    monkeypatch.setattr(decoding, "_CHUNK", size)
    assert read(tmp_path, name, LAYOUTS[name].replace("\n", "\r\n")) == PAIRS


_CELLS = st.text(st.sampled_from('ab ,;\t"\n|é'), max_size=8).map(lambda text: f"x{text}y")


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(_CELLS, _CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_is_read_back(pairs, delimiter):
    dataset = load_jsonl_dataset(io.StringIO(table(delimiter, pairs=pairs)))
    assert [(sample.prompt, sample.response) for sample in dataset] == pairs


BROKEN = [
    ("a.jsonl", JSONL + "\n\n\n{oops}\n" + JSONL, r"a\.jsonl, line 7: not valid JSON"),
    ("a.jsonl", JSONL + '{"prompt": "cut', r"line 4: not valid JSON: Unterminated string"),
    ("a.jsonl", '{"text": "a",\n' + JSONL, r"line 1: not valid JSON"),
    ("a.jsonl", JSONL + "17\n", r"line 4: a row must be an object"),
    ("a.jsonl", JSONL + '{"q": 1, "a": 2}', r"line 4: the keys found \(q, a\).*instruction"),
    ("a.jsonl", '{"prompt": "a", "response": null}', r"line 1: .*response \(null\)"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', r"line 1: the keys 'text' and 'Text'"),
    ("a.jsonl", '{"text": "a", "text": "b"}', r"line 1: the key 'text' appears twice"),
    ("a.jsonl", '{"text": "a\\ud83d"}', r"line 1: 'text' holds half of a surrogate pair"),
    ("a.json", json.dumps(ROWS)[:-1], r"line 1: the array is never closed"),
    ("a.json", json.dumps([*ROWS, {"q": 1}]), r"line 1 \(row 4\): the keys found"),
    ("a.csv", table() + "a,b,c\n", r"line 6: the row has 3 cells but the header has 2"),
    ("a.csv", table() + "Total\n", r"line 6: the keys found \(prompt\)"),
    ("a.csv", table() + '"open,b\nc,d\n', r"line 6: .*double quote"),
    ("a.csv", "q,a\n1,2\n", r"no header .*'q,a'.*prompt \+ response"),
    ("a.csv", "prompt,Response,response\n1,2,3\n", r"line 1: two columns are called 'response'"),
    ("a.csv", b"prompt,response\na,b\ncaf\xe9,x\n", r"line 3: the text is not UTF-8"),
    ("a.jsonl", gzip.compress(JSONL.encode())[:-9], "is damaged or cut short"),
    ("a.jsonl", bz2.compress(JSONL.encode())[:12] + bytes(40), "a.jsonl is damaged"),
    ("a.jsonl", "", "holds no samples"),
    ("a.csv", "prompt,response\n", "holds no samples"),
    ("a.csv", "text\na\nname, question, answer\nb\n", "line 1 and line 3 could each be the header"),
    ("a.json", '{"a": [{"text": "a"}], "b": [{}, {"text": "b"}]}', r"the keys found \(a, b\)"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[row[2] for row in BROKEN])
def test_a_broken_file_is_refused_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, content)


def test_a_single_column_has_no_delimiter():
    dataset = load_dataset(io.StringIO('Text\na, b; c\n"d,\ne"\n'))
    assert [sample.text for sample in dataset] == ["a, b; c", "d,\ne"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
class TestUnicode:
    @pytest.mark.parametrize("named", [None, "cp1252", "utf-16-le", "cp9"])
    def test_a_mark_outranks_the_named_encoding(self, tmp_path, encoding, named):
        content = ("\ufeff" + JSONL).encode(encoding)
        assert read(tmp_path, "a.jsonl", content, encoding=named) == PAIRS

    @pytest.mark.parametrize("title", ["Résumés", "#語", "#一", "#🙂"])
    def test_no_mark_is_needed_whatever_the_second_character(self, tmp_path, encoding, title):
        assert read(tmp_path, "a.csv", f"{title}\n{table()}".encode(encoding)) == PAIRS

    def test_without_a_mark_the_named_encoding_decides(self, tmp_path, encoding):
        content = f"一覧\n{table()}".encode(encoding)
        assert read(tmp_path, "a.csv", content, encoding=encoding) == PAIRS

    @pytest.mark.parametrize("text", ["\ufeff", "\n", "[]"])
    def test_a_tiny_file_is_empty_and_not_malformed(self, tmp_path, encoding, text):
        with pytest.raises(DataError, match="holds no samples"):
            read(tmp_path, "a.json", text.encode(encoding))


def test_a_legacy_encoding_can_be_named(tmp_path):
    content = "prompt,response\ncafé,€5\n".encode("cp1252")
    assert read(tmp_path, "a.csv", content, encoding="cp1252") == [("café", "€5")]
    with pytest.raises(ValueError, match="unknown text encoding 'cp9'"):
        read(tmp_path, "a.csv", content, encoding="cp9")


class Endless(io.RawIOBase):
    def __init__(self, start, filler):
        self.pending, self.filler, self.given = start, filler, 0

    def read(self, size):
        piece, self.pending = self.pending or self.filler * (size // len(self.filler)), b""
        self.given += len(piece)
        return piece


@pytest.mark.parametrize(
    ("start", "filler"),
    [(b'{"text": "', b"a"), (b"text\n", b"a"), (b'text\n"', b"a" * 1023 + b"\n")],
)
def test_an_endless_row_is_refused_soon_after_the_limit(start, filler):
    stream = Endless(start, filler)
    with pytest.raises(DataError, match=r"line \d: the row is longer than the limit of 16,777,216"):
        load_dataset(stream)
    assert stream.given < 3 * MAX_ROW_CHARACTERS


def test_a_cell_may_be_longer_than_the_csv_modules_own_limit(tmp_path):
    assert read(tmp_path, "a.csv", f"prompt,response\na,{'b' * 200_000}\n") == [
        ("a", "b" * 200_000)
    ]


@pytest.mark.parametrize("depth", [MAX_NESTING, 100_000])
def test_nesting_is_limited(tmp_path, depth):
    def row(levels):
        return f'{{"prompt": "a", "response": "b", "x": {"[" * levels}{"]" * levels}}}'

    assert read(tmp_path, "a.jsonl", row(MAX_NESTING - 1)) == [("a", "b")]
    with pytest.raises(DataError, match="line 1: the row is nested more than 64 levels"):
        read(tmp_path, "a.jsonl", row(depth))


def test_a_folder_gives_its_splits(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    with pytest.raises(FileNotFoundError, match=r"holds no valid\.jsonl"):
        load_dataset(tmp_path, split="valid")
    (tmp_path / "Validation.CSV").write_text(table(pairs=PAIRS[:1]), encoding="utf-8")
    assert (len(load_dataset(tmp_path)), len(load_dataset(tmp_path, split="valid"))) == (3, 1)
    (tmp_path / "train.csv").write_text(table(), encoding="utf-8")
    with pytest.raises(DataError, match=r"train\.csv and train\.jsonl"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "source", [ROWS, iter(ROWS), io.StringIO(JSONL), io.BytesIO(JSONL.encode("utf-16"))]
)
def test_iterables_and_streams_are_sources_too(source):
    assert [(sample.prompt, sample.response) for sample in load_dataset(source)] == PAIRS


def test_a_mapping_of_splits_is_not_taken_for_rows():
    with pytest.raises(TypeError, match="pass one split"):
        load_dataset({"train": ROWS})


def test_a_table_inside_a_cell_is_not_taken_for_the_header():
    texts = ["first", "see\n| question | answer |\n| 1 | 2 |"]
    dataset = load_dataset(io.StringIO(table(",", ("text", "label"), [(t, 0) for t in texts])))
    assert [sample.text for sample in dataset] == texts


ASKED, SAID = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


@pytest.mark.parametrize(
    "content",
    [
        (json.dumps([ASKED, SAID]) + "\n") * 2,
        (json.dumps([ASKED, SAID]).replace("content", "text") + "\n") * 2,
        json.dumps([[ASKED, SAID]] * 2),
        table(pairs=[(json.dumps([ASKED]), json.dumps([SAID])), (json.dumps([ASKED]), "b")]),
    ],
)
def test_a_chat_may_be_a_bare_list_or_json_in_the_prompts_cell(content):
    chats = [sample.messages for sample in load_dataset(io.StringIO(content))]
    assert chats == [[ASKED, SAID]] * 2
