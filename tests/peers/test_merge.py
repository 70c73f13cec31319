"""Merged models load in transformers, and merged adapters equal PEFT's concatenation."""

import pytest

import pymlxc
from support import packs, peer_logits as logits, tiny

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")


@pytest.mark.parametrize("method", ["linear", "slerp", "ties", "dare"])
def test_transformers_loads_the_result_in_the_sources_dtype(tmp_path, method):
    base, *tuned = (tiny.make_model(tmp_path / str(i), "qwen2", "bfloat16", i) for i in range(3))
    pymlxc.merge_model_packs(
        sources=[pymlxc.ModelMergeSource(path) for path in tuned],
        output_path=tmp_path / "out",
        method=method,
        t=0.5,
        base_path=base if method in ("ties", "dare") else "",
    )
    merged = logits.load_transformers(tmp_path / "out")
    assert merged.dtype == torch.bfloat16
    logits.assert_agree(logits.of_torch_model(merged.float()), logits.ours(tmp_path / "out"))


def test_ties_equals_pefts(tmp_path):
    from peft.utils.merge_utils import ties

    paths = [tiny.make_model(tmp_path / str(seed), seed=seed) for seed in range(4)]
    sources = [pymlxc.ModelMergeSource(path) for path in paths[1:]]
    pymlxc.merge_model_packs(
        sources=sources, output_path=tmp_path / "out", method="ties", base_path=paths[0]
    )
    base, *tuned, merged = (
        torch.tensor(packs.load_pack(path)["lm_head.weight"]) for path in (*paths, tmp_path / "out")
    )
    expected = base + ties([each - base for each in tuned], torch.ones(3), density=0.5)
    torch.testing.assert_close(merged, expected)


def test_merged_adapters_equal_pefts_concatenation(tmp_path):
    model, sources = tiny.make_model(tmp_path / "model"), []
    for rank, weight in ((4, 1.0), (2, -1.0)):
        pairs = packs.random_pairs(model, rank=rank, seed=rank)
        folder = packs.save_adapter(tmp_path / str(rank), pairs, "peft")
        sources.append(pymlxc.ModelMergeSource(folder, weight))
    pymlxc.merge_lora_adapters(sources, tmp_path / "merged")

    theirs = peft.PeftModel.from_pretrained(logits.load_transformers(model), sources[0].path, "a")
    theirs.load_adapter(sources[1].path, "b")
    theirs.add_weighted_adapter(["a", "b"], [1.0, -1.0], "sum", combination_type="cat")
    theirs.set_adapter("sum")
    logits.assert_agree(
        logits.transformers(model, tmp_path / "merged"), logits.of_torch_model(theirs)
    )
