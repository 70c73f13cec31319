"""The root package's model, and how it differs from metal's."""

import gc

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import pymlxc as mlx
from pymlxc import metal
from pymlxc.common.records import to_json
from support import tiny
from support.decoding import chain_model, ids_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def wordy(tmp_path):
    """Continues "one" with " two three", through a tokenizer that adds BOS and marks spaces."""
    chain_model(tmp_path, {3: 4, 4: 5, 5: 2})
    words = ["<unk>", "<s>", "</s>", "▁one", "▁two", "▁three"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(words[:3])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tiny.edit_json(
        tmp_path / "tokenizer_config.json",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{{ bos_token }}{{ messages[-1].content }}",
    )
    return tmp_path


def test_info_has_gos_fields_and_keys(folder):
    info = mlx.load_model(folder).info()
    assert info == mlx.ModelInfo("llama", 288, 2, 64, 0, 0, 2048)
    assert list(to_json(info))[:3] == ["Architecture", "VocabSize", "NumLayers"]


def test_the_root_model_returns_text_where_metals_yields_tokens(folder):
    root, native = mlx.load_model(folder), metal.load_and_init(folder, metal.LoadConfig())
    config = metal.GenerateConfig(max_tokens=6)
    tokens = list(native.generate("Hello", config))
    assert root.generate("Hello", mlx.with_max_tokens(6)) == "".join(t.text for t in tokens)
    assert native.last_metrics().generated_tokens == len(tokens) == 6
    (result,) = native.classify(["Hello"], config, True)
    assert (result.token.id, len(result.logits)) == (tokens[0].id, 288)
    assert isinstance(native.internal(), mlx.InternalModel)


def test_only_metals_tokenizer_adds_bos(wordy):
    assert mlx.load_model(wordy).tokenizer().encode("one") == [3]
    assert mlx.load_tokenizer(wordy).encode("one") == [3]
    assert metal.load_and_init(wordy).encode("one") == [1, 3]
    assert metal.load_tokenizer(wordy).encode("one") == [1, 3]


def test_a_prompt_gets_exactly_one_bos(wordy):
    model = mlx.load_model(wordy)
    assert model.capture_kv("one").tokens == model.capture_kv("<s>one").tokens == [1, 3]
    assert ids_of(model.chat_stream([mlx.Message("user", "one")])) == [4, 5]
    assert model.metrics().prompt_tokens == 2


def test_a_continuation_keeps_its_leading_space_and_a_reply_has_none(wordy):
    model = mlx.load_model(wordy)
    assert model.generate("one") == model.batch_generate(["one"])[0].text == " two three"
    assert model.classify(["one"])[0].token == mlx.Token(4, " two")
    assert model.chat([mlx.Message("user", "one")]) == "two three"


def test_root_slice_takes_one_axis_and_metals_takes_all():
    grid = mlx.from_values([1, 2, 3, 4, 5, 6], 2, 3)
    assert mlx.slice(grid, 1, 3, 1).tolist() == [[2, 3], [5, 6]]
    assert metal.slice(grid, [1, 0], [2, 2]).tolist() == [[4, 5]]


def test_closing_frees_the_weights_without_the_cycle_collector(folder):
    gc.collect()
    gc.disable()
    try:
        before = mlx.get_active_memory()
        with mlx.load_model(folder) as model:
            mlx.new_lora(model)
            model.generate("Hello", max_tokens=2)
            held = mlx.get_active_memory() - before
        mlx.synchronize(mlx.default_stream())
        assert mlx.get_active_memory() - before < held / 20
    finally:
        gc.enable()
    model.close()
    with pytest.raises(ValueError, match="closed"):
        model.generate("Hello")


def test_train_sft_leaves_its_adapter_on_the_model(folder):
    model = mlx.load_model(folder)
    config = mlx.SFTConfig(max_steps=20, learning_rate=2e-2, lora=mlx.LoRAConfig(rank=4))
    model.train_sft([{"text": "abcdefg"}], config)
    assert (model.adapter().rank, model.generate("abc", max_tokens=3)) == (4, "def")


def test_what_is_not_ours_is_refused(folder):
    model, other = mlx.load_model(folder), mlx.load_model(folder)
    with pytest.raises(TypeError, match="model loaded by pymlxc"):
        mlx.training_model("model")
    with pytest.raises(TypeError, match="adapter made by pymlxc"):
        mlx.concrete_adapter(None)
    with pytest.raises(ValueError, match="no adapter"):
        model.merge_lora()
    with pytest.raises(ValueError, match="another model"):
        model.merge_lora(mlx.new_lora(other))
