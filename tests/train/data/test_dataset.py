"""Loading what is loaded already."""

import pytest

from pymlxc.api.data import (
    ChatTemplateConfig,
    DatasetConfig,
    DataWarning,
    SFTSample,
    load_dataset,
    load_jsonl_dataset,
)
from support.chats import chat

pytestmark = pytest.mark.filterwarnings("error")
GEMMA = ChatTemplateConfig(template="gemma")


@pytest.mark.parametrize("load", [load_dataset, load_jsonl_dataset])
def test_a_second_config_adds_to_the_first(load):
    rows, columns = [{"prompt": "a", "sql": "b"}], {"response": "sql"}
    first = load(rows, DatasetConfig(columns=columns))
    before = first.samples()
    third = load(load(first, DatasetConfig(GEMMA)), DatasetConfig(as_chat=True))
    assert third.samples() == load(rows, DatasetConfig(GEMMA, True, columns=columns)).samples()
    assert third.samples()[0].template == "gemma"
    assert first.samples() == before == load(first).samples()


def test_a_second_config_chooses_another_column_and_tells_of_the_one_it_leaves():
    with pytest.warns(DataWarning, match="'long'"):
        rows = [{"prompt": "a", "short": "b", "long": "c"}]
        first = load_dataset(rows, DatasetConfig(columns={"response": "short"}))
    with pytest.warns(DataWarning, match="'short'"):
        second = load_dataset(first, DatasetConfig(columns={"response": "long"}))
    assert second.samples()[0].response == "c"


def test_text_that_is_decoded_already_takes_no_other_encoding(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "é"}', encoding="utf-8")
    with pytest.warns(DataWarning, match="encoding 'latin-1' is not used"):
        load_dataset(load_dataset(tmp_path / "rows.jsonl"), DatasetConfig(encoding="latin-1"))


@pytest.mark.parametrize(
    ("sample", "config", "name"),
    [
        (SFTSample("a", "b"), DatasetConfig(as_chat=True), "as_chat"),
        (SFTSample("a", "b"), DatasetConfig(columns={"response": "sql"}), "columns"),
        (SFTSample(**chat("a", "b")), DatasetConfig(GEMMA), "template"),
    ],
)
def test_a_setting_that_samples_do_not_follow_is_named(sample, config, name):
    with pytest.warns(DataWarning, match=f"the setting '{name}', which applies to rows"):
        assert load_dataset([sample], config).samples() == [sample]


def test_samples_that_are_as_the_config_asks_get_no_warning():
    samples = [SFTSample(**chat("a", "b"), template="gemma"), SFTSample(text="c")]
    assert load_dataset(samples, DatasetConfig(GEMMA, as_chat=True)).samples() == samples
