import json

import numpy as np
import pytest

from pymlxc.common.records import from_json
from pymlxc.packs import (
    ModelMergeProvenance,
    ModelMergeSource,
    merge_model_packs,
    quantize_model_pack,
)
from support import packs, tiny

pytestmark = pytest.mark.usefixtures("small_chunks")
NAME = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A base, then three others."""
    root = tmp_path_factory.mktemp("family")
    return [tiny.make_model(root / str(seed), seed=seed) for seed in range(4)]


def merge(paths, out, weights=None, **keywords):
    weights = weights or [0] * len(paths)
    sources = [ModelMergeSource(*pair) for pair in zip(paths, weights, strict=True)]
    return merge_model_packs(sources=sources, output_path=out, **keywords)


def assert_follows(out, paths, formula):
    merged, models = packs.load_pack(out), [packs.load_pack(path) for path in paths]
    assert merged.keys() == models[0].keys()
    for name, values in merged.items():
        expected = formula(*(model[name].ravel() for model in models))
        np.testing.assert_allclose(values.ravel(), expected, atol=2e-6, err_msg=name)


def test_linear_divides_the_weights_by_their_sum(family, out):
    result = merge(family[:3], out, [2, 3, -1], labels={"run": "1"})
    assert_follows(out, family[:3], lambda a, b, c: (2 * a + 3 * b - c) / 4)
    record = from_json(ModelMergeProvenance, packs.read_json(out / "model_merge_provenance.json"))
    assert (record.version, record.method, record.labels) == (1, "linear", {"run": "1"})
    assert [source.weight for source in record.sources] == [2, 3, -1]
    assert record.merged_tensors == result.tensor_count == 21 and result.pack.valid()


@pytest.mark.parametrize(
    ("architecture", "t"), [("llama", 0), ("llama", 1), ("gemma4_moe", 0.3), ("qwen3_moe", 0.3)]
)
def test_slerp_of_each_stored_tensor(tmp_path, out, architecture, t):
    def formula(a, b):
        if a.size == 1:  # Gemma's layer scalars are parallel.
            return (1 - t) * a + t * b
        angle = np.arccos(np.float64(a) @ b / np.linalg.norm(a) / np.linalg.norm(b))
        return (np.sin((1 - t) * angle) * a + np.sin(t * angle) * b) / np.sin(angle)

    pair = [tiny.make_model(tmp_path / str(seed), architecture, seed=seed) for seed in range(2)]
    merge(pair, out, method="slerp", t=t)
    assert_follows(out, pair, formula)


@pytest.mark.parametrize("factor", [0, 3, -1])
def test_slerp_is_linear_for_zero_or_parallel_tensors(family, model, out, factor):
    scaled = {name: factor * values for name, values in packs.load_pack(model).items()}
    tiny.save_weights(model / "model.safetensors", scaled)
    merge([family[0], model], out, method="slerp", t=0.25)
    assert_follows(out, [family[0], model], lambda a, b: 0.75 * a + 0.25 * b)


def test_ties_is_the_papers_trim_elect_and_disjoint_mean(family, out):
    def formula(base, *tuned):
        changes = np.stack(tuned) - base
        for change in changes:
            change[np.argsort(-np.abs(change))[change.size // 4 :]] = 0
        elected = np.sign(changes.sum(0))
        agreeing = np.ma.masked_where((np.sign(changes) != elected) | (changes == 0), changes)
        return base + 0.8 * agreeing.mean(0).filled(0)

    merge(family[1:], out, method="ties", base_path=family[0], density=0.25, scale=0.8)
    assert_follows(out, family, formula)


def test_ties_weights_decide_the_vote_and_the_mean(family, out):
    def formula(base, a, b):
        a, b = a - base, b - base
        return base + np.where(a * b > 0, (3 * a + b) / 4, np.where(abs(3 * a) > abs(b), a, b))

    merge(family[1:3], out, [3, 1], method="ties", base_path=family[0], density=1)
    assert_follows(out, family[:3], formula)


def test_dare_drops_each_models_changes_independently_and_rescales(family, out):
    merge(family[1:3], out, method="dare", base_path=family[0], density=0.3, scale=2)
    base, a, b, merged = (packs.load_pack(path)[NAME] for path in (*family[:3], out))
    a, b = (a - base) / 0.3, (b - base) / 0.3
    distances = np.abs(np.stack([0 * a, a, b, a + b]) - (merged - base))
    assert distances.min(0).max() < 1e-5
    shares = np.bincount(distances.argmin(0).ravel()) / base.size
    np.testing.assert_allclose(shares, [0.49, 0.21, 0.21, 0.09], atol=0.015)


def test_dare_depends_on_the_seed_alone(family, tmp_path, monkeypatch):
    def run(name, seed):
        merge(family[1:3], tmp_path / name, method="dare", base_path=family[0], seed=seed)
        return (tmp_path / name / "model.safetensors").read_bytes()

    first, other = run("first", 1), run("other", 2)
    monkeypatch.setattr("pymlxc.packs.source._CHUNK_VALUES", 10**6)
    assert run("again", 1) == first != other
    assert packs.read_json(tmp_path / "other" / "model_merge_provenance.json")["seed"] == 2


@pytest.mark.parametrize(
    ("second", "asked", "stored", "stated"),
    [
        ("bfloat16", None, "BF16", "bfloat16"),
        ("bfloat16", "float16", "F16", "float16"),
        ("float16", None, "F32", "float32"),
    ],
)
def test_the_sources_dtype_is_kept_unless_asked(tmp_path, out, second, asked, stored, stated):
    first = tiny.make_model(tmp_path / "a", dtype="bfloat16")
    merge([first, tiny.make_model(tmp_path / "b", dtype=second)], out, dtype=asked)
    assert set(packs.stored_dtypes(out).values()) == {stored}
    assert packs.read_json(out / "config.json")["torch_dtype"] == stated


def test_quantised_and_sharded_sources_merge_dense(tmp_path, family, model, out):
    quantize_model_pack(model_path=family[1], output_path=tmp_path / "4bit")
    result = merge([tmp_path / "4bit", packs.shard(model)], out)
    first = packs.dequantized(packs.load_pack(tmp_path / "4bit"), "model.embed_tokens")
    expected = (first + packs.load_pack(model)[NAME]) / 2
    np.testing.assert_allclose(packs.load_pack(out)[NAME], expected, atol=1e-6)
    assert result.pack.quant_bits == 0


def test_norms_with_and_without_their_offset_are_not_mixed(tmp_path, out):
    dense, packed = tiny.make_model(tmp_path / "dense", "qwen3_next"), tmp_path / "packed"
    quantize_model_pack(model_path=dense, output_path=packed, bits=8)
    with pytest.raises(ValueError, match="merge that one with itself first"):
        merge([dense, packed], out, allow_tensor_mismatch=True)
    merge([packed, packed], tmp_path / "relaid")
    merge([dense, tmp_path / "relaid"], out)
    norms = (packs.load_pack(path)["model.norm.weight"] for path in (out, dense))
    np.testing.assert_allclose(*norms, atol=1e-6)


def test_mismatched_tensors_are_refused_or_copied_from_the_first(tmp_path, model, out):
    other = tiny.make_model(tmp_path / "other", seed=1, vocab_size=320, num_hidden_layers=3)
    with pytest.raises(ValueError, match=r"differ in the tensors lm_head\.weight"):
        merge([model, other], out)
    result = merge([model, other], out, allow_tensor_mismatch=True)
    assert result.skipped_tensors == ["lm_head.weight", NAME] and result.copied_tensors == 2
    assert packs.load_pack(out).keys() == packs.load_pack(model).keys()
    np.testing.assert_array_equal(packs.load_pack(out)[NAME], packs.load_pack(model)[NAME])


def test_other_architectures_and_tokens_need_permission(tmp_path, model, out):
    other = packs.write_piece_tokenizer(tiny.make_model(tmp_path / "other", "mistral"), True)
    with pytest.raises(ValueError, match="architecture: llama and mistral"):
        merge([model, other], out)
    with pytest.raises(ValueError, match="different tokenizers"):
        merge([model, other], out, allow_architecture_mismatch=True)
    merge([model, other], out, allow_architecture_mismatch=True, allow_tokenizer_mismatch=True)
    assert (out / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


def test_a_tokenizer_that_was_only_saved_again_matches(family, model, out):
    (model / "tokenizer.json").write_text(json.dumps(packs.read_json(model / "tokenizer.json")))
    assert merge([family[1], model], out).merged_tensors == 21


@pytest.mark.parametrize(
    ("count", "keywords", "message"),
    [
        (1, {}, "at least two"),
        (3, {"method": "slerp"}, "exactly two"),
        (2, {"method": "mean"}, "unknown merge method 'mean'"),
        (2, {"weights": [1, -1]}, "must not be zero"),
        (3, {"weights": [0.1, 0.2, -0.3]}, "must not be zero"),
        (2, {"weights": [1, np.nan]}, "finite"),
        (2, {"t": 1.5}, "t must be"),
        (2, {"method": "ties"}, "needs the sources' base"),
        (2, {"base_path": "base"}, "takes no base"),
        (2, {"method": "dare", "base_path": "base", "density": 0}, "density"),
        (2, {"dtype": "int32"}, "output dtype"),
    ],
)
def test_bad_options_are_refused(family, out, count, keywords, message):
    with pytest.raises(ValueError, match=message):
        merge(family[:count], out, **keywords)
    assert not out.exists()


def test_tensors_that_only_some_savers_write_do_not_count_as_a_mismatch(tmp_path, out):
    plain, padded = (tiny.make_model(tmp_path / name, tie_word_embeddings=True) for name in "ab")
    weights = packs.load_pack(plain)
    spare = {"lm_head.weight": weights[NAME], "model.rotary_emb.inv_freq": np.ones(8, np.float32)}
    tiny.save_weights(padded / "model.safetensors", weights | spare)
    assert merge([padded, plain], out).skipped_tensors == []
    assert packs.load_pack(out).keys() == weights.keys()


@pytest.mark.parametrize(
    ("method", "unread"),
    [
        ("linear", {"t": 0.9, "density": 0.1, "scale": 5.0, "seed": 1}),
        ("slerp", {"density": 0.1, "scale": 5.0, "seed": 1}),
        ("ties", {"t": 0.9, "seed": 1}),
        ("dare", {"t": 0.9}),
    ],
)
def test_a_setting_that_the_method_does_not_read_is_reported(family, out, method, unread):
    base = {"base_path": family[0]} if method in ("ties", "dare") else {}
    with pytest.warns(UserWarning) as caught:
        result = merge(family[1:3], out, method=method, **base, **unread)
    assert [str(each.message).split()[0] for each in caught] == list(unread)
    record = packs.read_json(out / "model_merge_provenance.json")
    assert result.t == 0 and not record.keys() & unread.keys()


def test_slerp_reports_weights_and_does_not_record_them(family, out):
    with pytest.warns(UserWarning, match="weights have no effect on a slerp merge"):
        assert merge(family[:2], out, [1, 9], method="slerp", t=0.5).t == 0.5
    sources = packs.read_json(out / "model_merge_provenance.json")["sources"]
    assert sources == [{"path": str(path)} for path in family[:2]]


@pytest.mark.filterwarnings("error")
def test_the_settings_that_a_method_reads_draw_no_warning(family, out):
    merge(family[1:3], out, [1, 2], method="dare", base_path=family[0], density=1, scale=2, seed=3)
