import numpy as np
import pytest

import pymlxc as mlx
from support import packs, tiny
from support.decoding import active_adapter, logits_of, quantize_in_place, random_ids

IDS = random_ids(2, 9)
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Q_PROJ = "model.layers.0.self_attn.q_proj"


def batch_of(*rows):
    return mlx.Batch(tokens=[list(row[:-1]) for row in rows]), [list(row[1:]) for row in rows]


def values_of(adapter):
    params = adapter.all_trainable_params()
    return np.concatenate([param.astype(mlx.DTYPE_FLOAT32).numpy().ravel() for param in params])


@pytest.mark.parametrize(
    ("settings", "alpha", "scale"),
    [({}, 16, 2), ({"scale": 20}, 160, 20), ({"rank": 4}, 16, 4), ({"alpha": 8, "scale": 5}, 8, 1)],
)
def test_alpha_and_scale_follow_each_other(model, settings, alpha, scale):
    adapter = mlx.new_lora(model, mlx.LoRAConfig(**settings))
    assert (adapter.config.alpha, adapter.layers[Q_PROJ].scale) == (alpha, scale)
    assert (model.adapter().alpha, model.adapter().scale) == (alpha, scale)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"rank": 0}, ValueError, "lora rank must be positive, got 0"),
        ({"rank": 2.5}, TypeError, "whole number"),
        ({"alpha": float("nan")}, ValueError, "lora alpha"),
        ({"dropout": 1.0}, ValueError, "below 1"),
        ({"dtype": mlx.DTYPE_INT8}, ValueError, "lora dtype"),
        ({"target_keys": "q_proj"}, TypeError, "list of names"),
    ],
)
def test_bad_settings_are_refused_also_when_set_later(model, settings, error, message):
    with pytest.raises(error, match=message):
        mlx.LoRAConfig(**settings)
    config = mlx.default_lora_config()
    vars(config).update(settings)
    with pytest.raises(error, match=message):
        mlx.new_lora(model, config)


def test_a_new_adapter_changes_nothing_and_orders_its_parameters_as_go_does(tmp_path):
    model = mlx.load_model(tiny.make_model(tmp_path, num_hidden_layers=11, tokenizer=False))
    before = logits_of(model, IDS)
    adapter = mlx.new_lora(model, mlx.LoRAConfig(rank=2, target_layers=["v_proj", "up_proj"]))
    np.testing.assert_allclose(logits_of(model, IDS), before, atol=1e-6)
    assert [name.split(".")[2] for name in adapter.sorted_names()[:8:2]] == ["0", "1", "10", "2"]
    shapes = [param.shape for param in adapter.all_trainable_params()[:4]]
    assert shapes == [(2, 64), (128, 2), (2, 64), (32, 2)]
    assert adapter.total_params() == 11 * 2 * (64 + 128 + 64 + 32)


@pytest.mark.parametrize(
    ("target", "count"), [("q_proj", 2), ("self_attn.q_proj", 2), ("0.self_attn.q_proj", 1)]
)
def test_a_target_is_the_end_of_a_name(model, target, count):
    adapter = mlx.new_lora(model, mlx.LoRAConfig(target_keys=[target]))
    assert len(adapter.layers) == count
    assert Q_PROJ in adapter.layers


@pytest.mark.parametrize("typo", ["q_prj", "proj", "_proj", ""])
def test_a_target_that_matches_nothing_lists_the_real_names(model, typo):
    with pytest.raises(ValueError, match=rf"'{typo}' matches no.*mlp\.up_proj.*self_attn\.q_proj"):
        mlx.new_lora(model, mlx.LoRAConfig(target_keys=["v_proj", typo]))
    assert all(layer.lora is None for layer in mlx.training_model(model).projections.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("base", ["float32", "bfloat16", "float16", 4, 8])
def test_all_seven_projections_train_and_reload_on_any_base(base, dtype, tmp_path):
    is_dense = isinstance(base, str)
    folder = tiny.make_model(tmp_path / "m", dtype=base if is_dense else "float32", tokenizer=False)
    model = mlx.load_model(folder if is_dense else quantize_in_place(folder, base))
    config = mlx.LoRAConfig(rank=4, target_keys=SEVEN, dtype=dtype, dropout=0.05)
    adapter, optimizer = mlx.new_lora(model, config), mlx.new_adamw(1e-2)
    losses = [adapter.step(*batch_of(*IDS), optimizer).float() for _ in range(5)]
    assert losses[-1] < losses[0] - 1
    assert {str(param.dtype) for param in adapter.all_trainable_params()} == {dtype}
    assert all(layer.delta().numpy().any() for layer in adapter.layers.values())
    adapter.save(tmp_path / "adapter")
    reloaded = mlx.load_model(folder, adapter_path=tmp_path / "adapter")
    np.testing.assert_array_equal(logits_of(reloaded, IDS), logits_of(model, IDS))


@pytest.mark.parametrize("bits", [0, 4])
def test_merging_keeps_the_logits_and_empties_the_adapter(bits, tmp_path):
    folder = tiny.make_model(tmp_path, "qwen2", tokenizer=False)
    model = mlx.load_model(quantize_in_place(folder, bits) if bits else folder)
    adapter = active_adapter(model, target_keys=SEVEN)
    adapted = logits_of(model, IDS)
    assert model.merge_lora(adapter) is model
    np.testing.assert_allclose(logits_of(model, IDS), adapted, atol=1e-4)
    assert (adapter.total_params(), model.adapter()) == (0, mlx.LoRAAdapterInfo())
    with pytest.raises(ValueError, match="merged"):
        adapter.save(tmp_path / "adapter")


@pytest.mark.parametrize("format", ["go-mlx", "mlx-lm", "peft"])
def test_load_swap_and_unload(model, format, tmp_path):
    logits = {"base": logits_of(model, IDS)}
    for seed, target in enumerate(["q_proj", "down_proj"]):
        adapter = active_adapter(model, seed, rank=3, alpha=5, target_keys=[target])
        logits[target] = logits_of(model, IDS)
        assert np.abs(logits[target] - logits["base"]).max() > 0.05
        model.unload_lora()
        adapter.save(tmp_path / target, format=format)
    model.load_lora(tmp_path / "q_proj")
    np.testing.assert_allclose(logits_of(model, IDS), logits["q_proj"], atol=1e-5)
    adapter = model.swap_lora(tmp_path / "down_proj")
    np.testing.assert_allclose(logits_of(model, IDS), logits["down_proj"], atol=1e-5)
    assert model.info().adapter == mlx.inspect_lora_adapter(tmp_path / "down_proj")
    adapter.step(*batch_of(*IDS), mlx.new_adamw(1e-3))
    assert (model.adapter().hash, model.adapter().rank) == ("", 3)
    model.unload_lora()
    np.testing.assert_array_equal(logits_of(model, IDS), logits["base"])


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"model.layers.7.mlp.up_proj": [(8, 64), (128, 8)]}, "model.layers.7.mlp.up_proj"),
        ({"model.layers.1.mlp.up_prj": [(8, 64), (128, 8)]}, "up_prj"),
        ({"model.layers.1.mlp.up_proj": [(8, 64), (64, 8)]}, "model.layers.1.mlp.up_proj"),
        ({"model.layers.1.mlp.up_proj": [(8, 64)]}, "model.layers.1.mlp.up_proj"),
        (None, "no LoRA tensors"),
    ],
)
def test_a_bad_adapter_leaves_the_model_untouched(model, tensors, named, tmp_path):
    current = active_adapter(model)
    current.save(tmp_path)
    before = logits_of(model, IDS)
    stored = {
        f"{name}.lora_{half}": np.ones(shape, np.float32)
        for name, shapes in ({Q_PROJ: [(8, 64), (64, 8)], **tensors} if tensors else {}).items()
        for half, shape in zip("ab", shapes, strict=False)
    }
    tiny.save_weights(tmp_path / "adapter.safetensors", stored)
    with pytest.raises(ValueError, match=named):
        model.swap_lora(tmp_path)
    assert mlx.training_model(model).adapter is current
    np.testing.assert_array_equal(logits_of(model, IDS), before)


def test_disabling_nests_and_survives_an_exception(model):
    base = logits_of(model, IDS)
    adapter = active_adapter(model)
    adapted = logits_of(model, IDS)
    with pytest.raises(ValueError, match="disabled"), adapter.disabled():
        with adapter.disabled():
            pass
        np.testing.assert_array_equal(logits_of(model, IDS), base)
        adapter.step(*batch_of(*IDS), mlx.new_adamw(1e-3))
    np.testing.assert_array_equal(logits_of(model, IDS), adapted)


def test_borrowed_parameters_are_given_back_after_an_exception(model):
    adapter = active_adapter(model)
    own = adapter.all_trainable_params()

    def failing(params):
        with adapter.using(params):
            raise KeyError("loss")

    with pytest.raises(KeyError):
        mlx.value_and_grad(failing).apply(*own)
    assert all(a is b for a, b in zip(adapter.all_trainable_params(), own, strict=True))


def test_parameters_that_do_not_fit_change_nothing(model):
    adapter = active_adapter(model)
    before, zeros = values_of(adapter), [p * 0 for p in adapter.all_trainable_params()]
    with pytest.raises(ValueError, match="8 matrices, got 7"):
        adapter.set_all_params(zeros[:-1])
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.v_proj\.lora_b has shape"):
        adapter.set_all_params([*zeros[:-1], zeros[-1].T])
    np.testing.assert_array_equal(values_of(adapter), before)


def test_a_second_adapter_replaces_the_first_with_a_warning(model):
    base, first = logits_of(model, IDS), active_adapter(model, target_keys=["up_proj"])
    with pytest.warns(UserWarning, match="replaces"):
        mlx.new_lora(model)
    np.testing.assert_allclose(logits_of(model, IDS), base, atol=1e-6)
    with pytest.raises(ValueError, match="no longer on its model"):
        first.merge()


def test_accumulated_batches_equal_one_large_batch(pack):
    rows = [random_ids(3), random_ids(12, seed=1), random_ids(7, seed=2)]
    whole, split = (active_adapter(mlx.load_model(pack()), lambda_=0.5) for _ in range(2))
    optimizers = [mlx.new_adamw(mlx.AdamWConfig(learning_rate=1.0, eps=1.0)) for _ in range(2)]
    loss = whole.step(*batch_of(*rows), optimizers[0])
    batches, targets = zip(batch_of(rows[0]), batch_of(*rows[1:]), strict=True)
    accumulated = split.step_accumulated(batches, targets, optimizers[1])
    assert accumulated.float() == pytest.approx(loss.float(), rel=1e-5)
    np.testing.assert_allclose(values_of(split), values_of(whole), atol=1e-5)


def test_a_step_cuts_rows_adds_the_penalty_and_reports(model):
    recorder = mlx.new_probe_recorder()
    adapter = active_adapter(model, lambda_=3.0, probe_sink=recorder)
    logits = logits_of(model, IDS[0, :4])[0]
    plain = np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(4), IDS[0, 1:5]])
    penalty = sum(np.mean(param.numpy() ** 2) for param in adapter.all_trainable_params())
    batch, targets = batch_of(IDS[0])
    batch.length = [4]
    loss = adapter.step(batch, targets, mlx.new_adamw(1e-3)).float()
    assert loss == pytest.approx(plain + 3 * penalty, rel=1e-5)
    (event,) = recorder.events()
    assert (event.step, event.training.loss, event.training.learning_rate) == (1, loss, 1e-3)


def test_a_step_that_cannot_be_taken_changes_nothing(model):
    adapter, optimizer = active_adapter(model), mlx.new_adamw(1e-3)
    before = values_of(adapter)
    with pytest.raises(ValueError, match="no token in the loss"):
        adapter.step(mlx.Batch([[5, 6]], loss_mask=[[0, 0]]), [[6, 7]], optimizer)
    with pytest.raises(ValueError, match="1 rows of tokens and 2 of targets"):
        adapter.step(mlx.Batch([[5, 6]]), [[6, 7], [8, 9]], optimizer)
    adapter.model.assign({"model.norm.weight": mlx.ones(64) * float("inf")})
    with pytest.raises(FloatingPointError, match="unchanged"):
        adapter.step(*batch_of(*IDS), optimizer)
    np.testing.assert_array_equal(values_of(adapter), before)
    assert optimizer.state().step == 0


def test_targets_may_come_from_a_generator():
    assert mlx.LoRAConfig(target_keys=(name for name in SEVEN)).target_keys == SEVEN


def test_a_peft_adapter_names_the_model_by_its_whole_path(pack, tmp_path, monkeypatch):
    monkeypatch.chdir(pack().parent)
    mlx.new_lora(mlx.load_model(pack().name)).save(tmp_path, format="peft")
    config = packs.read_json(tmp_path / "adapter_config.json")
    assert config["base_model_name_or_path"] == str(pack())


def test_pairs_on_projections_that_a_sharing_layer_never_runs_are_passed_over(pack, tmp_path):
    model, used = mlx.load_model(pack("gemma4")), packs.random_pairs(pack("gemma4"))
    unused = {"model.layers.2.self_attn.v_proj": used["model.layers.0.self_attn.v_proj"]}
    adapter = model.load_lora(packs.save_adapter(tmp_path / "all", used | unused, "peft"))
    assert adapter.sorted_names() == sorted(used)
    with pytest.raises(ValueError, match=r"layers\.2\.self_attn\.v_proj"):
        model.load_lora(packs.save_adapter(tmp_path / "idle", unused, "peft"))
