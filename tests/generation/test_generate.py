import itertools
import threading

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.generation import generate
from support import tiny
from support.decoding import chain_model, greedy_by_full_passes, ids_of, logits_of, random_ids

PROMPTS = [random_ids(length, seed=length).tolist() for length in (9, 1, 6)]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def ids(pack):
    return mlx.load_tokenizer(pack()).encode


def chained(folder, sequence, **config):
    return chain_model(folder, dict(itertools.pairwise(sequence)), **config)


def test_one_prompt_and_a_padded_batch_follow_full_passes(any_model, monkeypatch):
    monkeypatch.setattr(generate, "PREFILL_CHUNK", 5)
    expected = [greedy_by_full_passes(any_model, prompt, 6) for prompt in PROMPTS]
    assert ids_of(any_model.generate_stream(PROMPTS[0], max_tokens=6)) == expected[0]
    results = any_model.batch_generate(PROMPTS, mlx.with_max_tokens(6))
    assert [ids_of(result.tokens) for result in results] == expected


def test_classify_gives_each_prompts_own_logits(any_model):
    for prompt, result in zip(PROMPTS, any_model.classify(PROMPTS, mlx.with_logits()), strict=True):
        expected = logits_of(any_model, prompt)[0, -1]
        np.testing.assert_allclose(result.logits, expected, atol=1e-4)
        assert result.token.id == expected.argmax()
    assert any_model.classify(PROMPTS[:1])[0].logits == []


def test_rows_that_stop_leave_the_others_as_they_would_be_alone(model):
    settings = {"max_tokens": 12, "repeat_penalty": 1.5}
    free = [ids_of(model.generate_stream(prompt, **settings)) for prompt in PROMPTS]
    settings["stop_tokens"] = [free[0][1], free[1][4]]
    alone = [ids_of(model.generate_stream(prompt, **settings)) for prompt in PROMPTS]
    assert len({len(reply) for reply in alone}) == 3
    assert [ids_of(result.tokens) for result in model.batch_generate(PROMPTS, **settings)] == alone
    assert model.metrics().generated_tokens == sum(map(len, alone))


def test_a_bad_prompt_fails_alone(model):
    good, empty, outside = model.batch_generate(["Hello", "", [999]], max_tokens=3)
    assert (good.err, good.text) == (None, model.generate("Hello", max_tokens=3))
    assert "empty" in str(empty.err)
    assert "999" in str(outside.err)
    assert model.batch_generate([]) == model.classify([]) == []
    with pytest.raises(TypeError, match="list of prompts"):
        model.batch_generate("Hello")


def test_sampled_groups_share_a_prefill_and_follow_their_key(model, monkeypatch):
    net, config = mlx.training_model(model), mlx.GenerateConfig(max_tokens=5, temperature=1.0)
    prompts = [PROMPTS[0], PROMPTS[1], PROMPTS[0], PROMPTS[0]]
    shapes, forward = [], net.span
    monkeypatch.setattr(net, "span", lambda *a: shapes.append(a[0].shape) or forward(*a))
    first, again, other = (
        generate.sample_batch(net, prompts, config, mlx.random_key(seed)) for seed in (1, 1, 2)
    )
    assert shapes[:2] == [(2, 9), (4, 1)]
    assert first == again != other
    assert first[0] != first[2]
    greedy = generate.sample_batch(net, prompts, mlx.GenerateConfig(max_tokens=5))
    assert greedy == [greedy_by_full_passes(model, prompt, 5) for prompt in prompts]


def test_a_seed_repeats_a_sample(model):
    def sample(**seed):
        return ids_of(model.generate_stream("Hi", temperature=1.0, max_tokens=12, **seed))

    assert sample(seed=3) == sample(seed=3) != sample(seed=4)
    mlx.seed(5)
    unseeded = sample()
    assert sample() != unseeded
    mlx.seed(5)
    assert sample() == unseeded


def test_a_reply_ends_with_the_templates_turn_although_eos_is_another_token(ids, tmp_path):
    folder = chained(tmp_path, [*ids("\nok"), tiny.END_OF_TURN, *ids("x")], eos_token_id=0)
    tiny.edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    model = mlx.load_model(folder)
    assert model.tokenizer().eos() == 0
    assert ids_of(model.chat_stream(HELLO)) == ids("ok")
    sampled = generate.sample_batch(model.internal(), [ids("\n")], mlx.GenerateConfig())
    assert sampled == [[*ids("ok"), tiny.END_OF_TURN]]


def test_chat_is_generation_from_the_rendered_template(model):
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    expected = model.generate(prompt, max_tokens=8)
    assert model.chat(HELLO, max_tokens=8) == expected
    assert model.chat([mlx.Message("user", "Hello")], mlx.with_max_tokens(8)) == expected
    for bad, error in (([], ValueError), ("Hello", TypeError), ([{"content": "x"}], TypeError)):
        with pytest.raises(error, match="message"):
            model.chat(bad)


def test_chat_templates_get_their_variables(ids, tmp_path):
    folder = chain_model(tmp_path, dict(zip(ids("12"), ids("yz"), strict=True)))
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="{{ 1 if brief else 2 }}")
    model = mlx.load_model(folder)
    assert model.chat(HELLO, max_tokens=1, template={"brief": True}) == "y"
    assert model.chat(HELLO, max_tokens=1) == "z"


def test_a_stream_holds_whole_characters_only(ids, tmp_path):
    model = mlx.load_model(chained(tmp_path, [*ids(">é😀!"), tiny.END_OF_TURN]))
    assert [token.text for token in model.generate_stream(">")] == ["", "é", "", "", "", "😀", "!"]
    cut = list(model.generate_stream(">", max_tokens=4))
    assert [token.value for token in cut] == ["", "é", "", ""]
    session = model.new_session()
    session.prefill(">")
    assert [session.generate(max_tokens=4), session.generate()] == ["é", "😀!"]


def test_a_context_length_acts_as_a_sliding_window(pack, monkeypatch):
    monkeypatch.setattr(generate, "PREFILL_CHUNK", 7)
    limited = mlx.load_model(pack(), mlx.with_context_length(4))
    sliding = mlx.load_model(pack("mistral"))  # the same weights, with a window of 4
    expected = greedy_by_full_passes(sliding, PROMPTS[0], 8)
    assert ids_of(limited.generate_stream(PROMPTS[0], max_tokens=8)) == expected
    assert limited.info().context_length == limited.capture_kv(PROMPTS[0]).seq_len == 4


def test_a_prompt_beyond_the_context_is_refused(model):
    with pytest.raises(ValueError, match=r"2,049 tokens.*2,048"):
        model.generate_stream([5] * 2049)
    assert isinstance(model.err(), ValueError)


def test_cancelling_stops_a_stream_and_is_kept_as_the_error(model):
    cancel = threading.Event()
    stream = model.generate_stream("Hello", cancel=cancel)
    next(stream)
    cancel.set()
    with pytest.raises(mlx.Cancelled):
        list(stream)
    assert isinstance(model.err(), mlx.Cancelled)
    assert model.generate("Hello", max_tokens=0) == ""
    assert model.err() is None


def test_metrics_count_the_last_generation(model):
    count = len(list(model.generate_stream(PROMPTS[0], max_tokens=5)))
    metrics = model.metrics()
    assert (metrics.prompt_tokens, metrics.generated_tokens) == (9, count)
    assert metrics.decode_tokens_per_sec == pytest.approx(count / metrics.decode_duration)
    assert metrics.total_duration == metrics.prefill_duration + metrics.decode_duration
    assert metrics.peak_memory_bytes >= metrics.active_memory_bytes > 0


def test_attention_keys_and_queries_are_those_after_rotation(model, pack):
    weights, prompt = tiny.load_weights(pack() / "model.safetensors"), PROMPTS[0]
    x = weights["model.embed_tokens.weight"][prompt]
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    x = x * weights["model.layers.0.input_layernorm.weight"]
    turns = np.exp(1j * np.outer(np.arange(9), 1e4 ** (-np.arange(8) / 8)))
    snapshot = model.inspect_attention(prompt)
    assert snapshot.has_queries()
    assert (snapshot.num_heads, snapshot.num_query_heads, snapshot.seq_len) == (2, 4, 9)
    for name, heads in (("k", snapshot.keys[0]), ("q", snapshot.queries[0])):
        head = (x @ weights[f"model.layers.0.self_attn.{name}_proj.weight"].T)[:, 16:32]
        rotated = (head[:, :8] + 1j * head[:, 8:]) * turns
        expected = np.concatenate([rotated.real, rotated.imag], axis=1)
        np.testing.assert_allclose(heads[1], expected.ravel(), atol=1e-5)


@pytest.mark.parametrize(
    "draw", [{}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}, {"temperature": 0}]
)
def test_logits_that_turn_nan_during_a_reply_are_an_error(tmp_path, draw):
    file = chained(tmp_path, [5, 6, 7, 8]) / "model.safetensors"
    weights = tiny.load_weights(file)
    weights["model.embed_tokens.weight"][7] = np.nan
    tiny.save_weights(file, weights)
    tokens = mlx.load_model(tmp_path).generate_stream([5], **{"temperature": 0.01} | draw)
    assert ids_of(itertools.islice(tokens, 2)) == [6, 7]
    with pytest.raises(ValueError, match="logits are NaN"):
        list(itertools.islice(tokens, 16))
