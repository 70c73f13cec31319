import numpy as np
import pytest

import pymlxc as mlx
from support import tiny
from support.decoding import active_adapter, logits_of, quantize_in_place, random_ids

IDS = random_ids(7)
ROWS = [mlx.TokenRow(ids, np.float32([0, 1, 1, 1, 1, 1, 1])) for ids in (IDS, IDS[::-1])]


def stored(net):
    return tiny.load_weights(net.root / "model.safetensors")


def test_parameters_are_the_checkpoints_tensors(any_model):
    net = mlx.training_model(any_model)
    expected = stored(net)
    for name in [name for name in expected if name.endswith("_proj")]:  # mlx-lm's three stacks
        owner, _, joined = name.rpartition(".")
        parts = joined.split("_")[:-1]
        for part, stack in zip(parts, np.split(expected.pop(name), len(parts), 1), strict=True):
            expected[f"{owner}.switch_glu.{part}_proj.weight"] = stack
    assert net.parameters().keys() == expected.keys()
    for name, array in net.parameters().items():
        np.testing.assert_array_equal(array.numpy(), expected[name])
    matrices = {name.removesuffix(".weight") for name in expected if expected[name].ndim > 1}
    assert net.sites().keys() == matrices | {"lm_head"}


def test_a_quantised_layer_lists_its_three_arrays_until_it_is_merged(tmp_path):
    net = mlx.training_model(mlx.load_model(quantize_in_place(tiny.make_model(tmp_path), 4)))
    assert net.parameters().keys() == stored(net).keys()
    active_adapter(net, target_keys=["layers.0.mlp.up_proj"]).merge()
    gone = {f"model.layers.0.mlp.up_proj.{part}" for part in ("scales", "biases")}
    assert net.parameters().keys() == stored(net).keys() - gone


def test_a_tied_table_that_is_stored_twice_is_one_parameter(tmp_path):
    path = tiny.make_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    weights = tiny.load_weights(path)
    tiny.save_weights(path, {**weights, "lm_head.weight": weights["model.embed_tokens.weight"]})
    assert mlx.training_model(mlx.load_model(tmp_path)).parameters().keys() == weights.keys()


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_another_models_parameters_give_its_logits(pack, architecture, tmp_path):
    net = mlx.training_model(mlx.load_model(pack(architecture)))
    other = mlx.load_model(tiny.make_model(tmp_path, architecture, seed=1, tokenizer=False))
    net.assign(mlx.training_model(other).parameters())
    np.testing.assert_allclose(logits_of(net, IDS), logits_of(other, IDS), atol=1e-5)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("architecture", ["qwen2", "gemma3", "gemma4_moe"])
def test_assigned_parameters_get_their_gradients(pack, architecture, checkpoint):
    net = mlx.training_model(mlx.load_model(pack(architecture)))
    own, batch = net.parameters(), net.make_batch(ROWS)
    own.pop("model.layers.1.layer_scalar", None)  # the final norm cancels it

    def loss(values):
        net.assign(dict(zip(own, values, strict=True)))
        total = net.loss_sum(batch, checkpoint)
        net.assign(own)
        return [total]

    _, grads = mlx.value_and_grad(loss, *range(len(own))).apply(*own.values())
    assert all(grad.numpy().any() for grad in grads)
    # Along a direction in which every parameter should raise the loss by 1 for a unit step.
    steps = [grad / (grad * grad).sum() * 1e-4 for grad in grads]
    up, down = (
        loss([param + sign * step for param, step in zip(own.values(), steps, strict=True)])[0]
        for sign in (1, -1)
    )
    assert (up - down).float() / 2e-4 == pytest.approx(len(own), abs=0.4)


@pytest.mark.parametrize("name", ["model.norm", "model.embed_tokens.weight"])
def test_a_wrong_name_or_shape_changes_nothing(model, name):
    net, before = mlx.training_model(model), logits_of(model, IDS)
    with pytest.raises(ValueError, match=rf"no parameter {name} of shape \[64\]"):
        net.assign({"model.norm.weight": mlx.zeros(64), name: mlx.zeros(64)})
    np.testing.assert_array_equal(logits_of(model, IDS), before)
