"""What a GPU's step holds. Its graph and MLX's order of work are the same with the ops on a CPU."""

import gc

import pytest

import pymlxc as mlx
from pymlxc import core as mx
from pymlxc.core.kernels import cuda
from pymlxc.nn import attention
from support import tiny
from support.arrays import gradient, rand
from support.backends import choose, pretended_cuda_machine

pytestmark = [pytest.mark.cpu_only, pytest.mark.bundled_only]

HIDDEN, INNER, TOKENS = 64, 1024, 128
MLP_WEIGHTS = 3 * HIDDEN * INNER * 4  # The bytes of one layer's, when dense.
GATE = TOKENS * INNER * 4  # Those of one array as wide as the MLP.


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    """By their layers and bits."""
    folder, made = tmp_path_factory.mktemp("packs"), {}
    for layers in (2, 10):
        shape = {"num_hidden_layers": layers, "intermediate_size": INNER}
        made[layers, 0] = tiny.make_model(folder / f"{layers}", tokenizer=False, **shape)
        made[layers, 4] = folder / f"{layers}-4bit"
        mlx.quantize_model_pack(model_path=made[layers, 0], output_path=made[layers, 4])
    return made


@pytest.fixture(autouse=True)
def machine(packs, monkeypatch):
    # Under its limit, MLX allocates for as many as a hundred ops before the first has run.
    limit = mx.set_memory_limit(1)
    with pretended_cuda_machine(monkeypatch):
        yield
    mx.set_memory_limit(limit)


def held():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


def step_bytes(pack, checkpoint, rows=1, dtype=None):
    """The peak of one step, above the model."""
    lora = mlx.LoRAConfig(rank=1, target_keys=["all-linear"])
    config = mlx.SFTConfig(lora=lora, batch_size=rows, gradient_checkpointing=checkpoint)
    with mlx.load_model(pack, dtype=dtype) as model:
        before = held()
        mx.reset_peak_memory()
        model.train_sft([{"input_ids": list(range(TOKENS + 1))}] * rows, config)
        return mx.get_peak_memory() - before


def for_each_layer(packs, bits, checkpoint):
    few, many = (step_bytes(packs[layers, bits], checkpoint) for layers in (2, 10))
    return (many - few) / 8


def test_a_checkpointed_quantised_step_holds_a_few_layers_temporaries(packs):
    # A layer has its dense weights, and gate, up and their product with a gradient for each.
    assert step_bytes(packs[10, 4], True) < 2.5 * (MLP_WEIGHTS + 6 * GATE)
    assert for_each_layer(packs, 4, True) < MLP_WEIGHTS / 2


@pytest.mark.parametrize("bits", [0, 4])
def test_a_plain_step_keeps_gate_and_up_but_not_their_product_or_dense_weights(packs, bits):
    scores = 4 * TOKENS**2 * 4  # which a CPU's attention keeps
    assert for_each_layer(packs, bits, False) < 2.9 * GATE + scores


def test_weights_of_another_dtype_are_cast_a_layer_at_a_time(tmp_path):
    def peak(layers):
        shape = {"num_hidden_layers": layers, "intermediate_size": INNER}
        pack = tiny.make_model(tmp_path / f"{layers}", dtype="float16", tokenizer=False, **shape)
        return step_bytes(pack, True, dtype="float32")

    assert (peak(10) - peak(2)) / 8 < MLP_WEIGHTS / 2


def test_attentions_blocks_share_one_gradient_of_the_keys_and_values(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 0)
    monkeypatch.setattr(attention, "_BLOCK_SCORES", 2**13)  # 64 blocks
    q, k, v = (rand(1, heads, 512, 256, seed=seed) for seed, heads in enumerate((2, 1, 1)))
    step = mx.compile_shapeless(
        lambda qkv: gradient(lambda *each: attention.attention(*each, 0.1), *qkv)
    )
    before = held()
    mx.reset_peak_memory()
    mx.eval(*step(q, k, v))
    assert mx.get_peak_memory() - before < 24 * k.num_bytes()


def test_a_checkpointed_mlp_holds_one_tile_of_a_long_batch(packs, monkeypatch):
    whole = step_bytes(packs[2, 0], True, rows=8)
    choose(monkeypatch, tile_elements=2 * TOKENS * 2 * INNER)
    assert step_bytes(packs[2, 0], True, rows=8) < 0.6 * whole


@pytest.mark.parametrize("bits", [0, 4])
def test_stacking_holds_no_weight_twice(packs, monkeypatch, bits):
    def loaded():
        before = held()
        with mlx.load_model(packs[10, bits]):
            return held() - before

    stacked = loaded()
    assert cuda.CHOICES.stack_multiple
    choose(monkeypatch, stack_multiple=0)
    assert stacked < 1.02 * loaded()


@pytest.mark.parametrize("targets", [["gate_proj"], ["gate_proj", "up_proj"]])
def test_merging_frees_the_stacked_weights(packs, targets):
    with mlx.load_model(packs[10, 0]) as model:
        before, tokens = held(), mx.arange(5)[None]
        adapter = mlx.new_lora(model, mlx.LoRAConfig(target_keys=targets))
        expected = mlx.training_model(model).forward(tokens).numpy()
        adapter.merge()
        assert held() - before < MLP_WEIGHTS
        assert mlx.training_model(model).forward(tokens).numpy() == pytest.approx(
            expected, abs=1e-4
        )
