"""What each family adds keeps rows apart, follows a cache, and trains on a 4-bit base."""

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from pymlxc.generation import generate
from pymlxc.models.batch import Layout, make_shifted_batch, shifted
from pymlxc.packs.config import parse_config
from support import narrow, tiny
from support.arrays import close
from support.decoding import greedy_by_full_passes, logits_of, random_ids

LONGROPE = {"rope_scaling": tiny.LONGROPE, "original_max_position_embeddings": 16}
CASES = {name: (name, {}) for name in tiny.KIN} | {"longrope": ("phi3", LONGROPE)}


def load(folder, case, **settings):
    architecture, config = CASES[case]
    return mlx.load_model(tiny.make_model(folder, architecture, **config), **settings)


def log_probabilities(model, ids):
    logits = logits_of(model, ids)[0, :-1]
    return logits[np.arange(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(-1))


@pytest.mark.parametrize("case", CASES)
def test_each_row_of_a_batch_scores_as_it_does_alone(tmp_path, case):
    model = load(tmp_path, case)
    # The last three begin alike, and lie on either side of longrope's 16 positions.
    ids = [random_ids(5, seed=1), random_ids(40), random_ids(40)[:16], random_ids(40)[:17]]
    rows = [mlx.TokenRow(row, np.arange(len(row), dtype=np.float32).clip(0, 1)) for row in ids]
    expected = np.array([log_probabilities(model, row).sum() for row in ids], np.float32)
    for layout in Layout:
        batch = make_shifted_batch(shifted(rows), tiny.VOCAB_SIZE, 64, layout, by_row=True)
        close(mlx.training_model(model).row_log_probs(batch, len(rows)), expected, 2e-4)


@pytest.mark.parametrize("case", CASES)
def test_prompts_of_different_lengths_generate_as_they_do_alone(tmp_path, case, monkeypatch):
    monkeypatch.setattr(generate, "PREFILL_CHUNK", 8)
    model = load(tmp_path, case)
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 19, 7)]
    context = generate.prefill(mlx.training_model(model), prompts)
    close(context.logits, np.stack([logits_of(model, ids)[0, -1] for ids in prompts]), 5e-5)
    replies = generate.complete(context, generate.GenerateConfig(max_tokens=4))
    for reply, prompt in zip(replies, prompts, strict=True):
        reply = [token for token in reply if token != tiny.END_OF_TURN]
        assert reply == greedy_by_full_passes(model, prompt, 4)


@pytest.mark.parametrize("case", CASES)
def test_a_snapshot_goes_on_as_its_session_would(tmp_path, case):
    model, ids = load(tmp_path, case), random_ids(22).tolist()
    session, other = model.new_session(), model.new_session()
    session.prefill(ids[:19])
    session.save_kv(tmp_path / "kv.bin")
    other.load_kv(tmp_path / "kv.bin")
    other.append(ids[19:])
    close(other.logits(), logits_of(model, ids)[0, -1], 5e-5)


def test_a_cache_does_not_cross_into_longropes_long_form(tmp_path):
    model, ids = load(tmp_path, "longrope"), random_ids(20).tolist()
    session = model.new_session()
    session.prefill(ids[:16])
    with pytest.raises(ValueError, match="load it with a context_length above 16"):
        session.append(ids[16:])
    session = mlx.load_model(tmp_path, context_length=64).new_session()
    session.prefill(ids[:16])
    session.append(ids[16:])
    close(session.logits(), logits_of(model, ids)[0, -1], 5e-5)


def test_the_command_line_has_longropes_remedy(tmp_path, capsys):
    model = tiny.make_model(tmp_path, "phi3", **LONGROPE)
    command = ["generate", "--model", str(model), "--raw", "--prompt", "x" * 15, "--max-tokens=4"]
    assert main(command) == 2 and "(--context-length)" in capsys.readouterr().err
    assert main([*command, "--context-length=64"]) == 0


@pytest.mark.parametrize("case", [*tiny.KIN, "mxfp4"])
def test_a_four_bit_base_learns(tmp_path, case):
    dense = tiny.make_model(tmp_path / "dense", case.replace("mxfp4", "gpt_oss"))
    if case == "mxfp4":
        narrow.as_mxfp4(dense)
    mlx.quantize_model_pack(model_path=dense, output_path=tmp_path / "base")
    model, ids = mlx.load_model(tmp_path / "base"), random_ids(40)
    before = log_probabilities(model, ids).mean()
    model.train_sft([{"input_ids": ids.tolist()}], mlx.SFTConfig(epochs=3, learning_rate=1e-2))
    assert log_probabilities(model, ids).mean() > before + 0.1


@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss"])
def test_grpo_on_the_experts_alone_raises_the_reward(tmp_path, case):
    model, rows = load(tmp_path, case), [{"prompt": "the cat"}] * 8
    mlx.seed(0)
    config = mlx.GRPOConfig(
        reward_funcs=[lambda context: -np.mean(context.rollout.token_ids) / tiny.VOCAB_SIZE],
        lora=mlx.LoRAConfig(target_keys=["experts"], dropout=0.1),
        group_size=16,
        max_tokens=2,
        learning_rate=1e-2,
        epochs=4,
    )
    before = mlx.mean_grpo_reward(model, rows, config)
    mlx.train_grpo(model, rows, config)
    assert mlx.mean_grpo_reward(model, rows, config) > before + 0.1


@pytest.mark.parametrize(
    ("architecture", "targets", "adapted"),
    [
        ("gemma4_moe", ["down_proj"], {"mlp.down_proj"}),
        ("gemma4_moe", ["experts.down_proj"], {"experts.switch_glu.down_proj"}),
        ("qwen3_moe", ["down_proj"], {"mlp.switch_mlp.down_proj"}),
        ("gpt_oss", ["gate_up_proj"], {"mlp.experts.gate_proj", "mlp.experts.up_proj"}),
        ("gpt_oss", ["all-linear"], {f"self_attn.{part}_proj" for part in "qkvo"}),
    ],
)
def test_a_target_reaches_experts_only_if_it_fits_nothing_else(
    tmp_path, architecture, targets, adapted
):
    model = mlx.load_model(tiny.make_model(tmp_path, architecture, tokenizer=False))
    adapter = mlx.new_lora(model, mlx.LoRAConfig(target_keys=targets))
    assert {name.split(".", 3)[3] for name in adapter.sorted_names()} == adapted


@pytest.mark.parametrize(
    ("architecture", "adapted"),
    [("qwen3_5", "2.linear_attn.in_proj_qkv"), ("gemma4_unified", "1.self_attn.q_proj")],
)
def test_default_targets_are_those_that_the_last_layers_have(tmp_path, architecture, adapted):
    model = mlx.load_model(tiny.make_model(tmp_path, architecture, tokenizer=False))
    adapter = mlx.new_lora(model, mlx.LoRAConfig(layers=1))
    assert adapter.sorted_names() == [f"model.layers.{adapted}"]


def test_pefts_adapters_on_single_experts_become_a_stack(tmp_path):
    model, (a, b) = load(tmp_path / "model", "qwen3_moe"), np.float32(random_ids(2, 2, 64) / 999)
    name, folder = "base_model.model.model.layers.1.mlp.experts.2.up_proj", tmp_path / "adapter"
    folder.mkdir()
    pair = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b.T}
    tiny.save_weights(folder / "adapter_model.safetensors", pair)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')
    site = mlx.training_model(model).sites()["model.layers.1.mlp.switch_mlp.up_proj"]
    expected = site.weight.numpy().copy()
    expected[2] += 3 * b.T @ a
    model.merge_lora(model.load_lora(folder))
    close(site.weight, expected)


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("qwen3_moe", "output_router_logits", True),
        ("qwen3_moe", "num_experts_per_tok", 5),
        ("qwen3_moe", "mlp_only_layers", "0"),
        ("gpt_oss", "output_router_logits", True),
        ("phi3", "resid_pdrop", 0.1),
        ("phi3", "partial_rotary_factor", 0.2),
        ("phi3", "layer_types", ["sliding_attention", "full_attention"]),
        ("smollm3", "no_rope_layers", [1]),
        ("granite", "logits_scaling", 0),
        ("gemma4_unified", "enable_moe_block", True),
        ("llama", "quantization_config", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_by_name(architecture, key, value):
    with pytest.raises(ValueError, match=key):
        parse_config(tiny.make_config(architecture, **{key: value}))


@pytest.mark.parametrize("architecture", ["llama", "gemma4_moe"])
def test_another_familys_keys_change_nothing(architecture):
    others = {"output_router_logits": True, "resid_pdrop": 0.1, "kv_sharing_modes": [None, None]}
    off = {"logits_scaling": 0, "query_pre_attn_scalar": None}
    plain = parse_config(tiny.make_config(architecture))
    assert parse_config(tiny.make_config(architecture, **others, **off)) == plain


def test_a_missing_expert_is_named(tmp_path):
    file = tiny.make_model(tmp_path, "qwen3_moe") / "model.safetensors"
    weights = tiny.load_weights(file)
    del weights["model.layers.1.mlp.experts.2.up_proj.weight"]
    tiny.save_weights(file, weights)
    with pytest.raises(ValueError, match=r"expert 2 of model.layers.1.*up_proj.weight is missing"):
        mlx.load_model(tmp_path)
