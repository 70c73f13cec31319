"""llama.cpp runs our GGUF files of tiny models, with our token ids and our greedy tokens."""

from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest

import pymlxc
from pymlxc.packs.gguf_model.splitters import SPLITTERS
from pymlxc.packs.tokenizer import load_tokenizer
from support import gguf_files, llama_cpp, narrow, packs, tiny
from support.gguf_files import CASES, export

pytestmark = llama_cpp.needed

TEXTS = ["a b", "the  cat at 12345,\n\n  it's naïve 猫 🙂 ", " a", "the user is an ant"]


def make_model(folder, case):
    return gguf_files.make_model(folder, *CASES[case])


def next_log_probabilities(net, ids):
    logits = net.forward(pymlxc.from_values(ids, 1, len(ids)), net.new_cache()).numpy()[0, -1]
    return logits - np.log(np.exp(logits).sum())


def assert_agrees(server, model, tolerance=0.02):
    tokenizer, net = load_tokenizer(model), pymlxc.training_model(pymlxc.load_model(model))
    for text in TEXTS:
        assert server.tokenize(text) == tokenizer.encode(text)
    spaced = tokenizer.encode("a  b", add_special_tokens=False)
    assert server.ask("detokenize", tokens=spaced)["content"].lstrip() == "a  b"
    ids = tokenizer.encode(TEXTS[1])
    for _ in range(20):
        theirs, ours = server.best_next(ids), next_log_probabilities(net, ids)
        assert max(theirs, key=theirs.get) == ours.argmax()
        # A random model may repeat one token, which says little, so the odds must agree too.
        np.testing.assert_allclose(list(theirs.values()), ours[list(theirs)], atol=tolerance)
        ids.append(int(ours.argmax()))


def assert_runs_as_ours(model, tolerance=0.02):
    with llama_cpp.serving(export(model)) as server:
        assert_agrees(server, model, tolerance)


@pytest.mark.parametrize("case", CASES)
def test_a_bfloat16_model(tmp_path, case):
    model = make_model(tmp_path / "model", case)
    file = export(model)
    with llama_cpp.serving(file) as server:
        assert_agrees(server, model)
        assert_agrees(server, file)


@pytest.mark.parametrize("case", ["gemma4", "gemma4_moe"])
def test_a_gemma_4_file(tmp_path, case):
    _, file = gguf_files.gemma4(tmp_path, case)
    with llama_cpp.serving(file) as server:
        assert_agrees(server, file)
    assert_holds_what_llama_cpp_decodes(file, "q4_0")


def test_a_qwen3_next_file_with_its_inputs_apart(tmp_path):
    model = make_model(tmp_path / "model", "qwen3_next")
    file = gguf_files.split_inputs(export(model), tmp_path / "apart.gguf")
    with llama_cpp.serving(file) as server:
        assert_agrees(server, model)
        assert_agrees(server, file)


@pytest.mark.parametrize(
    ("case", "lacking"),
    [
        ("olmo3", "attention.sliding_window attention.sliding_window_pattern rope.freq_base_swa"),
        ("gpt_oss", "attention.sliding_window_pattern rope.freq_base_swa rope.scaling.factor"),
        ("granite", "attention.scale embedding_scale residual_scale"),
        ("phi3 longrope", "attention.key_length attention.value_length rope.scaling.attn_factor"),
    ],
)
def test_other_families_defaults_are_llama_cpps_too(tmp_path, case, lacking):
    whole = export(make_model(tmp_path / "model", case))
    name = pymlxc.read_gguf_info(whole).architecture.replace("olmo3", "olmo2").replace("_", "-")
    keys = [f"{name}.{key}" for key in lacking.split()]
    assert {*keys} <= {*gguf.GGUFReader(whole).fields}
    file = gguf_files.rewritten(whole, tmp_path / "old.gguf", dict.fromkeys(keys))
    with llama_cpp.serving(file) as server:
        assert_agrees(server, file)


def test_olmo_has_one_rotary_base_in_llama_cpp(tmp_path):
    whole = export(make_model(tmp_path / "model", "olmo3"))
    keys = {"olmo2.rope.freq_base": 100.0, "olmo2.rope.freq_base_swa": None}
    with llama_cpp.serving(
        file := gguf_files.rewritten(whole, tmp_path / "a.gguf", keys)
    ) as server:
        assert_agrees(server, file)
    with pytest.raises(ValueError, match="the sliding layers' rope_theta"):
        export(tiny.make_model(tmp_path / "two", "olmo3", rope_theta=100))


@pytest.mark.parametrize(("folder", "is_phi"), [("m", True), ("phi3", True), ("Phi-3", False)])
def test_a_folders_name_does_not_change_the_ids(tmp_path, folder, is_phi):
    model = packs.write_piece_tokenizer(tiny.make_model(tmp_path / folder, "phi3"), add_space=False)
    file = export(gguf_files.with_phi_tokens(model) if is_phi else model)
    text = "a<end_of_turn>\n b<s> a</s> the"
    ids = load_tokenizer(model).encode(text)
    assert (ids == load_tokenizer(model).encode(text.replace("\n ", ""))) == is_phi
    with llama_cpp.serving(file) as server:
        assert server.tokenize(text) == ids == load_tokenizer(file).encode(text)


@pytest.mark.parametrize("name", ["lfm2", "refact"])
def test_other_names_of_text_splitters(tmp_path, name):
    file = export(tiny.make_model(tmp_path / "model"))
    fields = gguf.GGUFReader(file).fields
    tokens, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges"))
    keys = {"pre": name, "tokens": [*tokens[:-1], "12"], "merges": [*merges[:-1], "1 2"]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = gguf_files.rewritten(file, tmp_path / "named.gguf", keys)
    with llama_cpp.serving(file) as server:
        ids = server.tokenize(TEXTS[1])
    assert ids == load_tokenizer(file).encode(TEXTS[1])
    assert (len(tokens) - 1 in ids) == (name == "lfm2")


@pytest.mark.parametrize("case", ["gemma2", "gemma3", "mistral"])
def test_keys_that_a_file_lacks_have_llama_cpps_defaults(tmp_path, case):
    keys = ["attention.sliding_window_pattern", "rope.freq_base", "rope.freq_base_swa"]
    keys += ["attn_logit_softcapping", "final_logit_softcapping", "vocab_size"]
    keys = [f"{'llama' if case == 'mistral' else case}.{key}" for key in keys]
    keys += [f"tokenizer.ggml.{key}" for key in ("add_bos_token", "add_space_prefix", "pre")]
    deep = {"num_hidden_layers": 6, "layer_types": None}  # llama.cpp needs a global layer
    whole = export(gguf_files.make_model(tmp_path / "model", case, CASES[case][1] | deep))
    file = gguf_files.rewritten(whole, tmp_path / "old.gguf", dict.fromkeys(keys))
    with llama_cpp.serving(file) as server:
        assert_agrees(server, file)


@pytest.mark.parametrize("format", ["q5_k_m", "iq4_xs", "iq3_s"])
def test_a_file_from_llama_cpps_quantiser_holds_the_values_that_it_decodes(tmp_path, format):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "attention_bias": True}
    assert_holds_what_llama_cpp_decodes(export(tiny.make_model(tmp_path / "m", **sizes)), format)


def assert_holds_what_llama_cpp_decodes(exact, format):
    small = llama_cpp.quantize(exact, exact.with_name("small.gguf"), format)
    wide = exact.with_name("wide.gguf")
    llama_cpp.run("llama-quantize", "--allow-requantize", small, wide, "F32", "1")
    np.testing.assert_allclose(gguf_files.logits(small), gguf_files.logits(wide), atol=1e-4)


@pytest.mark.parametrize("case", ["llama", "qwen2", "gemma3"])
def test_a_four_bit_model(tmp_path, case):
    dense = make_model(tmp_path / "dense", case)
    pymlxc.quantize_model_pack(model_path=dense, output_path=tmp_path / "model")
    assert_runs_as_ours(tmp_path / "model")


def test_mxfp4_experts_keep_their_values(tmp_path):
    model = narrow.as_mxfp4(make_model(tmp_path / "model", "gpt_oss"))
    # With MXFP4, llama.cpp rounds activations to 8 bits, which may send a token to another expert.
    widened = tmp_path / "widened.gguf"
    llama_cpp.run("llama-quantize", "--allow-requantize", export(model), widened, "F32")
    with llama_cpp.serving(widened) as server:
        assert_agrees(server, model)
    name, tensors = "blk.0.ffn_up_exps.weight", gguf.GGUFReader(export(model, "q8_0")).tensors
    (stack,) = (tensor for tensor in tensors if tensor.name == name)
    site = pymlxc.training_model(pymlxc.load_model(model)).sites()[
        "model.layers.0.mlp.experts.up_proj"
    ]
    assert stack.tensor_type.name == "MXFP4"
    np.testing.assert_array_equal(
        gguf.dequantize(stack.data, stack.tensor_type), site.dense_weight().numpy()
    )


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GemmaTokenizer"])
def test_a_trained_sentencepiece_vocabulary_as_transformers_converts_it(tmp_path, kind):
    sentencepiece, transformers = map(pytest.importorskip, ("sentencepiece", "transformers"))
    model = tiny.make_model(tmp_path / "model", "mistral", tokenizer=False, vocab_size=1024)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["types"].splitlines()),
        model_prefix=model / "tokenizer",
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    getattr(transformers, kind).from_pretrained(model).save_pretrained(model)
    text = topics["execmodel"] + TEXTS[1]
    file, ids = export(model), load_tokenizer(model).encode(text)
    with llama_cpp.serving(file) as server:
        assert server.tokenize(text) == ids and len(ids) < len(text) / 2
    # llama.cpp's converter writes SentencePiece's own scores, and calls some tokens user-defined.
    pieces = sentencepiece.SentencePieceProcessor(str(model / "tokenizer.model"))
    scores = [pieces.get_score(i) if i < 1000 else -1e4 for i in range(1024)]
    kinds = gguf.GGUFReader(file).fields["tokenizer.ggml.token_type"].contents()
    kinds[pieces.piece_to_id("th")] = int(gguf.TokenType.USER_DEFINED)
    keys = {"tokenizer.ggml.scores": scores, "tokenizer.ggml.token_type": kinds}
    file = gguf_files.rewritten(file, tmp_path / "theirs.gguf", keys)
    with llama_cpp.serving(file) as server:
        for each in (text, topics["compound"], "</s> a</s>b" + " " * 37 + "c"):
            assert server.tokenize(each) == load_tokenizer(file).encode(each)


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_each_text_splitter_is_the_one_that_llama_cpp_has_under_its_name(tmp_path, name):
    model = tiny.make_model(tmp_path / "model")
    (pattern,) = next(signature for signature, known in SPLITTERS.items() if known == name)
    description = packs.read_json(model / "tokenizer.json")
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    steps = [split, description["pre_tokenizer"] | {"use_regex": False}]
    description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    # Merges across the places where the splitters differ.
    for index, pair in enumerate((["1", "2"], ["3", "4"], ["a", "B"], [",", "a"]), tiny.VOCAB_SIZE):
        description["model"]["vocab"]["".join(pair)] = index
        description["model"]["merges"].append(pair)
    tiny.make_model(model, vocab_size=320)
    tiny.edit_json(model / "tokenizer.json", **description)
    text = "1234 aB,a " + TEXTS[1]
    file = export(model)
    with llama_cpp.serving(file) as server:
        for source in (model, file):
            assert server.tokenize(text) == load_tokenizer(source).encode(text)


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_k_m"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_types_and_errors_are_those_of_llama_cpps_quantiser(tmp_path, format, tied):
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 9, "head_dim": 16}
    model = tiny.make_model(tmp_path / "model", dtype="float16", tie_word_embeddings=tied, **sizes)
    exact, ours = export(model), export(model, format)
    theirs = llama_cpp.quantize(exact, tmp_path / "theirs.gguf", format)
    files = [{t.name: t for t in gguf.GGUFReader(path).tensors} for path in (exact, ours, theirs)]
    for name, original in files[0].items():
        pair = files[1][name], files[2][name]
        assert pair[0].tensor_type == pair[1].tensor_type, name
        errors = [np.std(gguf.dequantize(t.data, t.tensor_type) - original.data) for t in pair]
        assert errors[0] <= 1.02 * errors[1], name

    infos = [vars(pymlxc.read_gguf_info(path)) | {"path": ""} for path in (ours, theirs)]
    for info in infos:  # The two write their tensors in different orders.
        info["tensors"] = {each.name: vars(each) | {"offset": 0} for each in info["tensors"]}
    assert infos[0] == infos[1] and infos[0]["num_layers"] == 9
