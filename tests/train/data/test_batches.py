"""The length limit, the order of rows, and go-mlx's batches."""

import numpy as np
import pytest

from pymlxc.api.batches import to_rows
from pymlxc.api.data import (
    DataError,
    DatasetBatchConfig,
    DataWarning,
    SFTSample,
    build_dataset_batches,
    load_dataset,
)
from pymlxc.train.data.encoding import SampleEncoder
from pymlxc.train.data.order import Ordering, padding_share, select
from pymlxc.train.data.rows import encode_samples
from support.chats import FORGETFUL, chat, make_tokenizer, write_jsonl


def pair(prompt, answer):
    return SFTSample(ids=list(range(10, 10 + prompt + answer)), weights=[0] * prompt + [1] * answer)


def test_a_long_row_keeps_its_start_and_is_counted():
    with pytest.warns(DataWarning) as caught:
        data = encode_samples([pair(6, 3), pair(20, 4), pair(14, 9)], SampleEncoder(None), 16)
    assert [row.ids.tolist() for row in data.rows] == [list(range(10, 19)), list(range(10, 27))]
    report = data.report
    assert (report.samples, report.left_out, report.truncated) == (3, 1, 1)
    assert (report.tokens, report.target_tokens) == (8 + 16, 3 + 3)
    left_out, cut = (str(warning.message) for warning in caught)
    assert "prompt alone fills" in left_out and "(sample 2)" in left_out
    assert "cut at the length limit of 16" in cut and "(sample 3)" in cut


def test_a_chat_that_is_split_by_its_template_keeps_the_replies_that_fit(tmp_path):
    row = chat(*["q" * 30, "a"] * 20)
    for message in row["messages"][1::2]:
        message["reasoning_content"] = "r"
    encoder = SampleEncoder(make_tokenizer(tmp_path, FORGETFUL))
    samples = list(load_dataset([row]))
    lengths = [len(row.ids) - 1 for row in encode_samples(samples, encoder).rows]
    with pytest.warns(DataWarning, match="1 of 1 samples cut"):
        report = encode_samples(samples, encoder, max_seq_len=lengths[2]).report
    assert (len(lengths), report.rows, report.tokens) == (20, 3, sum(lengths[:3]))


def test_a_dataset_without_any_target_is_refused():
    with pytest.raises(DataError, match=r"no sample has a token in the loss.*limit of 16"):
        encode_samples([pair(20, 4)], SampleEncoder(None), 16)


def test_rows_without_a_reply_are_left_out_by_line(tmp_path):
    rows = [
        chat("a", "b"),
        chat("a"),
        {"prompt": "a", "response": ""},
        {"text": " "},
        chat("a", ""),
    ]
    samples = list(load_dataset(write_jsonl(tmp_path / "a.jsonl", rows)))
    with pytest.warns(DataWarning, match=r"4 of 5 samples left out.*line 2;.*line 3;.*line 4"):
        data = encode_samples(samples, SampleEncoder(make_tokenizer(tmp_path)))
    assert (len(data.rows), data.report.left_out) == (1, 4)


def test_an_id_outside_the_vocabulary_names_its_row():
    with pytest.raises(DataError, match="sample 2: token id 14 is outside the model's 14 tokens"):
        encode_samples([pair(2, 2), pair(2, 3)], SampleEncoder(None), vocab_size=14)


@pytest.mark.parametrize(("count", "sizes"), [(10, [4, 4, 2]), (3, [3])])
def test_the_short_last_batch_is_kept(count, sizes):
    assert list(map(len, Ordering(4).plan([5] * count))) == sizes


@pytest.mark.parametrize("options", [{}, {"group_by_length": True}, {"pack_length": 64}])
def test_each_epoch_has_every_row_once_in_an_order_of_its_own(options):
    lengths = np.random.default_rng(0).integers(1, 80, 503).tolist()

    def order(seed, epoch):
        plan = Ordering(4, shuffle=True, seed=seed, **options).plan(lengths, epoch)
        return [row for batch in select(plan, range(503)) for row in batch]

    assert sorted(order(1, 0)) == sorted(order(1, 1)) == list(range(503))
    assert order(1, 0) == order(1, 0)
    assert len({tuple(order(*key)) for key in [(0, 1), (1, 0), (1, 1)]}) == 3


@pytest.mark.parametrize("shuffle", [False, True])
def test_grouping_pairs_rows_of_like_length(shuffle):
    lengths = [5, 200, 6, 201]
    plan = Ordering(2, group_by_length=True, shuffle=shuffle).plan(lengths)
    assert sorted(select(plan, lengths)) == [[5, 6], [200, 201]]
    assert padding_share(plan, lengths) == pytest.approx(2 / 414)
    assert padding_share(Ordering(2).plan(lengths), lengths) == pytest.approx(390 / 802)


def test_batches_have_shifted_targets_and_a_mask_on_the_response(tmp_path):
    tokenizer = make_tokenizer(tmp_path)
    x, y, z = tokenizer.encode("xyz")
    samples = [SFTSample("xy", "z"), SFTSample(text="zy"), SFTSample(text="x")]
    first, last = build_dataset_batches(tokenizer, samples, DatasetBatchConfig(batch_size=2))
    assert (first.batch.tokens, first.batch.length) == ([[x, y, z], [z, y]], [3, 2])
    assert (first.targets, first.batch.loss_mask) == ([[y, z, 2], [y, 2]], [[0, 1, 1], [1, 1]])
    assert (last.batch.tokens, last.targets) == ([[x]], [[2]])


def test_packing_fills_sequences_in_order_and_can_be_undone():
    samples = [pair(2, 2), pair(1, 4), pair(3, 1)]
    config = DatasetBatchConfig(batch_size=2, max_seq_len=7, sequence_packing=True)
    (batch,) = build_dataset_batches(None, samples, config)
    assert batch.batch.tokens == [[10, 11, 12, 10, 11, 12, 13], [10, 11, 12]]
    assert batch.segments == [[3, 4], [3]]
    assert [list(row.targets) for row in to_rows(batch)] == [sample.ids[1:] for sample in samples]
