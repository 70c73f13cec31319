"""Every architecture's logits and gradients against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

import pymlxc as mlx
from support import tiny
from support.decoding import active_adapter, logits_of, random_ids

ARCHITECTURES = (*tiny.ARCHITECTURES, *tiny.KIN, *tiny.HYBRIDS)
IDS = random_ids(2, 24)  # six times the tiny models' sliding window
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONG_IDS = random_ids(2, 150)  # over three of the delta rule's chunks
ORIGINAL = "original_max_position_embeddings"
VARIANTS = {
    "yarn from the top level": ("qwen2", {"rope_scaling": YARN, ORIGINAL: 16}),
    "llama3 from the top level": ("llama", {"rope_scaling": LLAMA3, ORIGINAL: 16}),
    "top level passed over": (
        "olmo3",
        {"rope_scaling": YARN | {"rope_type": "yarn"}, ORIGINAL: 16},
    ),
    "longrope, short": ("phi3", {"rope_scaling": tiny.LONGROPE, ORIGINAL: 24}),
    "longrope, long": ("phi3", {"rope_scaling": tiny.LONGROPE | {"type": "su"}, ORIGINAL: 23}),
    "one head each, biases": (
        "qwen3_5",
        {"linear_num_key_heads": 4, "linear_key_head_dim": 8, "attention_bias": True},
    ),
    "listed layers, yarn": (
        "qwen3_5",
        {"layer_types": ["full_attention", *["linear_attention"] * 2], "rope_scaling": YARN},
    ),
    "unnormalised shares": ("qwen3_next", {"norm_topk_prob": False, "linear_conv_kernel_dim": 2}),
    "lfm2's own keys": (
        "lfm2",
        {"conv_bias": True, "conv_L_cache": 4, "block_ff_dim": 150, "norm_eps": 0.1},
    ),
    "phi3 window": ("phi3", {"sliding_window": 5}),
    "smollm3 window": ("smollm3", {"use_sliding_window": True, "sliding_window": 4}),
    "some experts": (
        "qwen3_moe",
        {
            "mlp_only_layers": [0],
            "norm_topk_prob": False,
            "use_sliding_window": True,
            "sliding_window": 4,
        },
    ),
    "llama3 rope": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5}),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied, wide heads": ("llama", {"tie_word_embeddings": True, "head_dim": 32}),
    "no window": ("mistral", {"sliding_window": None}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "tuned yarn": (
        "qwen3",
        {"rope_scaling": {**YARN, "beta_fast": 8, "mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "window off": ("qwen2", {"sliding_window": 4, "max_window_layers": 0}),
    "late window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
    "tight caps": (
        "gemma2",
        {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    ),
    "no caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "scaled global rope": ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "nothing shared": ("gemma4", {"num_kv_shared_layers": 0, "final_logit_softcapping": 2.0}),
    "everything": (
        "gemma4",
        {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 3,
            "moe_intermediate_size": 32,
        },
    ),
}
CASES = {name: (name, {}) for name in ARCHITECTURES} | VARIANTS


def reference(folder):
    # Only the eager path applies Gemma 2's cap on attention scores.
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def as_parameters(updates, form):
    """Updates by our layers' names, as changes to transformers' parameters."""
    changes = {f"{name}.weight": update for name, update in updates.items() if update.ndim == 2}
    for name in (name for name in updates if name.endswith(f"{form.stacks}.down_proj")):
        stem = name.removesuffix(".down_proj")
        gate, up, down = (updates[f"{stem}.{part}_proj"] for part in ("gate", "up", "down"))
        both = torch.cat([gate, up], 1)
        if form.layout == "interleaved":
            both, down = torch.stack([gate, up], 2).flatten(1, 2).mT, down.mT
        module = stem.replace(form.stacks, form.module)
        changes |= {f"{module}.gate_up_proj": both, f"{module}.down_proj": down}
    return changes


def ids_for(theirs):
    return LONG_IDS if theirs.config.model_type.removesuffix("_text") in tiny.HYBRIDS else IDS


def assert_same_logits(folder, theirs):
    ids = ids_for(theirs)
    with torch.no_grad():
        expected = theirs(input_ids=torch.tensor(ids, dtype=torch.long)).logits.numpy()
    ours = logits_of(mlx.load_model(folder, dtype="float32"), ids)
    print(f"largest difference {np.abs(ours - expected).max():.1e}")
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_in_the_old_and_the_current_spelling(case, tmp_path):
    architecture, settings = CASES[case]
    old = tiny.make_model(tmp_path / "old", architecture, tokenizer=False, **settings)
    theirs = reference(old)
    assert_same_logits(old, theirs)
    theirs.save_pretrained(tmp_path / "current", max_shard_size="100KB")
    assert len(list((tmp_path / "current").glob("*.safetensors"))) > 1
    assert_same_logits(tmp_path / "current", theirs)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gemma4_moe"])
def test_narrow_weights_match(architecture, dtype, tmp_path):
    folder = tiny.make_model(tmp_path, architecture, dtype, tokenizer=False)
    assert_same_logits(folder, reference(folder))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_absent_keys_take_the_defaults_of_transformers(architecture, tmp_path):
    folder = tiny.make_model(tmp_path, architecture, tokenizer=False)
    absent = """rms_norm_eps rope_theta rope_local_base_freq rope_parameters hidden_act
        hidden_activation query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping
        tie_word_embeddings sliding_window_pattern max_position_embeddings"""
    tiny.edit_json(folder / "config.json", remove=absent.split())
    assert_same_logits(folder, reference(folder))


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_the_text_part_of_a_multimodal_model_matches(family, tmp_path):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    if family == "gemma3":
        vision |= {"image_size": 28, "patch_size": 14}
    else:
        vision |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
    config = transformers.AutoConfig.for_model(
        family, text_config=tiny.make_config(family), vision_config=vision
    )
    theirs = transformers.AutoModelForImageTextToText.from_config(config).eval()
    text = reference(tiny.make_model(tmp_path / "text", family, tokenizer=False))
    theirs.model.language_model.load_state_dict(text.model.state_dict())
    theirs.save_pretrained(tmp_path / "whole")
    assert json.loads((tmp_path / "whole" / "config.json").read_text())["model_type"] == family
    assert_same_logits(tmp_path / "whole", theirs)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_adapter_gradients_match_pytorchs(architecture, tmp_path):
    folder = tiny.make_model(tmp_path, architecture, tokenizer=False)
    net, theirs = mlx.training_model(mlx.load_model(folder)), reference(folder)
    targets = [*net.projections, *["experts"] * bool(net.config.experts)]
    adapter = active_adapter(net, rank=2, target_keys=targets)
    params = adapter.all_trainable_params()
    ids = ids_for(theirs)
    rows = [mlx.TokenRow(row, np.arange(len(row), dtype=np.float32).clip(0, 1)) for row in ids]
    batch = mlx.make_batch(rows, tiny.VOCAB_SIZE)

    def mean_loss(values):
        with adapter.using(values):
            return [net.loss_sum(batch) / ids[:, 1:].size]

    (loss,), grads = mlx.value_and_grad(mean_loss, *range(len(params))).apply(*params)

    leaves = [torch.tensor(param.numpy(), requires_grad=True) for param in params]
    updates = {
        name: adapter.config.scale * b @ a
        for name, a, b in zip(adapter.sorted_names(), leaves[::2], leaves[1::2], strict=True)
    }
    changes = as_parameters(updates, net.config.family.experts)
    weights = {name: theirs.get_parameter(name) + change for name, change in changes.items()}
    ids = torch.tensor(ids, dtype=torch.long)
    expected = torch.func.functional_call(theirs, weights, (ids,), {"labels": ids}).loss
    expected.backward()
    assert loss.float() == pytest.approx(expected.item(), abs=1e-4)
    for ours, leaf in zip(grads, leaves, strict=True):
        np.testing.assert_allclose(ours.numpy(), leaf.grad.numpy(), atol=1e-4, rtol=1e-3)
