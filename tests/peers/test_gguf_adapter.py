"""llama.cpp runs a one-step export as we run the base with its adapter."""

import numpy as np
import pytest

import pymlxc as mlx
from support import adapted, gguf_files, llama_cpp, narrow

pytestmark = llama_cpp.needed


def log_probabilities(model, ids, **options):
    logits = gguf_files.logits(model, ids, **options)[-1]
    return logits - np.log(np.exp(logits).sum())


@pytest.mark.parametrize("case", adapted.CASES)
def test_tokens_prompts_and_odds_agree(tmp_path, case):
    base, adapter = adapted.make(tmp_path, case)
    file = mlx.quantize_model_pack_to_gguf(
        model_path=base, adapter_path=adapter, output_path=tmp_path / "out", format="f16"
    ).weight_path
    tokenizer = mlx.training_model(mlx.load_model(base, adapter_path=adapter)).tokenizer()
    text, chat = 'the cat <new> sat <"""{{> at', adapted.chat("", [" a ", "b", "c"])
    ids = tokenizer.encode(text)
    with llama_cpp.serving(file) as server:
        assert server.tokenize(text) == ids
        if case == "own chat format":
            prompt = server.ask("apply-template", messages=chat)["prompt"]
            assert (
                prompt == "[user] a<|im_end|>[assistant] b<|im_end|>[user] c<|im_end|>[assistant] "
            )
        theirs = server.best_next(ids)
    ours = log_probabilities(base, ids, adapter_path=adapter)
    np.testing.assert_allclose(list(theirs.values()), ours[list(theirs)], atol=0.02)
    if "<new>" not in tokenizer.vocabulary():  # the base alone would not pass
        assert np.abs(log_probabilities(base, ids) - ours)[list(theirs)].max() > 0.1


def test_changed_experts_leave_mxfp4_and_the_others_stay(tmp_path):
    base = gguf_files.make_model(tmp_path / "base", "gpt_oss", {"swiglu_limit": 7.0})
    narrow.as_mxfp4(base)
    adapter = adapted.random_adapter(base, tmp_path / "adapter", target_keys=["down_proj"])
    result = mlx.quantize_model_pack_to_gguf(
        adapter_path=adapter, output_path=tmp_path / "out", format="f16"
    )
    assert result.tensor_types["MXFP4"] == 2 * result.source_pack.num_layers
    wide, ids = tmp_path / "wide.gguf", list(range(5, 25))
    # llama.cpp rounds the inputs of a quantised product, so it runs the values that it decodes.
    llama_cpp.run("llama-quantize", "--allow-requantize", result.weight_path, wide, "F32", "1")
    with llama_cpp.serving(wide) as server:
        theirs = server.best_next(ids)
    ours = log_probabilities(base, ids, adapter_path=adapter)
    np.testing.assert_allclose(list(theirs.values()), ours[list(theirs)], atol=0.02)
    assert np.abs(log_probabilities(base, ids) - ours)[list(theirs)].max() > 0.1
