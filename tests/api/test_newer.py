"""What go-mlx's later packages added, and details that its own tests rely on."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import pymlxc as mlx
from pymlxc.packs import gguf_types
from support import tiny

ROWS = [{"text": f"row {i} of the data"} for i in range(40)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("newer") / "model")


@pytest.fixture
def loaded(root):
    return mlx.load_model(root)


def test_valid_data_gives_a_curve_from_step_0_on_32_samples(loaded, tmp_path):
    def loss():
        return pytest.approx(mlx.run_model_eval(loaded, ROWS[:32]).metrics.loss, rel=1e-4)

    before, config = loss(), mlx.SFTConfig(max_steps=4, learning_rate=1e-2, checkpoint_dir=tmp_path)
    config.valid_data, config.val_every = ROWS, 2
    config.eval_every, config.eval_prompts, config.eval_max_tokens = 3, ["row"], 1
    result = loaded.train_sft(ROWS, config)
    assert [point.step for point in result.val_losses] == [0, 2, 4]
    assert [each.step for each in result.evaluations] == [3]
    assert (result.val_losses[0].loss, result.last_val_loss) == (before, loss())
    assert mlx.load_sft_checkpoint_metadata(tmp_path).val_loss == result.last_val_loss


@pytest.mark.parametrize(
    "settings",
    [{"val_every": 2}, {"valid": ROWS, "valid_data": ROWS}, {"valid": 0.5, "valid_samples": 2}],
)
def test_a_validation_setting_that_cannot_apply_is_refused(loaded, settings):
    with pytest.raises(ValueError, match="valid"):
        loaded.train_sft(ROWS, **settings)


def test_eval_temperature_samples_from_the_seed(root):
    def text(temperature):
        settings = {"max_steps": 1, "eval_every": 1, "eval_prompts": ["row"], "eval_max_tokens": 8}
        result = mlx.load_model(root).train_sft(ROWS, eval_temperature=temperature, **settings)
        return result.evaluations[0].text

    assert text(0) != text(5.0) == text(5.0)


def characters():
    own = SimpleNamespace(
        encode=lambda text: [1, *map(ord, text)],
        decode=lambda ids: "".join(map(chr, ids)),
        token_id=lambda text: (0, False),
        id_token=chr,
        bos=lambda: 1,
        eos=lambda: 2,
        has_bos_token=lambda: True,
    )
    return mlx.new_tokenizer(own)


def test_a_tokenizer_of_ones_own_builds_batches():
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    samples = [mlx.SFTSample("ab", "c"), mlx.SFTSample(messages=turns)]
    pair, chat = mlx.build_sft_batches(characters(), samples, mlx.SFTConfig(max_seq_len=99))
    assert (pair.batch.tokens, pair.targets) == ([[97, 98, 99]], [[98, 99, 2]])
    assert pair.batch.loss_mask == [[0, 1, 1]]
    trained = np.compress(chat.batch.loss_mask[0], chat.targets[0])
    assert characters().decode(trained).strip("\n\2") == "b"
    with pytest.raises(TypeError, match="needs decode"):
        mlx.new_tokenizer("a path")


def test_ssd_trains_on_bare_prompts_without_the_shortest_replies():
    asked, trained = [], []
    runner = mlx.SSDRunner(
        generate=lambda prompt, config: asked.append((prompt, config.top_k)) or prompt.upper(),
        train_sft=lambda data, config: trained.extend([*data, config.eval_temperature]),
    )
    samples = [mlx.SFTSample("ccc", "old"), mlx.SFTSample(text="a"), mlx.SFTSample("bb", "old")]
    settings = {"kernel_prefix": "k", "filter_shortest_percent": 10, "decode_temperature": 0.25}
    result = mlx.run_ssd(runner, samples, sample_top_k=0, **settings)
    assert asked == [("kccc", 64), ("ka", 64), ("kbb", 64)]
    assert [(row.prompt, row.response) for row in trained[:-1]] == [("ccc", "KCCC"), ("bb", "KBB")]
    assert trained[-1] == result.decode_generate_config(4).temperature == 0.25
    assert [sample.meta["ssd_source_index"] for sample in result.samples] == ["0", "1", "2"]
    with pytest.raises(ValueError, match="must not be 1"):
        mlx.run_ssd(runner, samples, sample_temperature=1)


def test_a_model_distils_itself_on_its_own_chat_replies(loaded):
    turns = [{"role": "user", "content": "a"}]
    rows = [{"messages": turns}, {"messages": [*turns, {"role": "assistant", "content": "old"}]}]
    config = mlx.SSDConfig(sample_max_tokens=6)
    expected = [loaded.chat(turns, config.sample_generate_config(), seed=seed) for seed in (0, 1)]
    result = loaded.run_ssd(rows, config)
    assert [sample.response for sample in result.samples] == expected
    assert result.sft.steps == 2


def test_compare_packs_agrees_with_numpy(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(np.float32)
    base = {"changed": a, "same": a, "gone": a, "shape": a, "dtype": a}
    tuned = {"changed": b, "same": a, "new": a, "shape": a[:1], "dtype": a.astype(np.float16)}
    for name, tensors in (("base", base), ("tuned", tuned)):
        (tmp_path / name).mkdir()
        save_file(tensors, tmp_path / name / "model.safetensors")
    result = mlx.compare_packs(base=tmp_path / "base", fine_tuned=tmp_path / "tuned")
    assert {delta.name: delta.status.value for delta in result.tensors} == {
        "changed": "changed",
        "gone": "missing_in_fine_tuned",
        "new": "extra_in_fine_tuned",
        "shape": "shape_mismatch",
        "dtype": "dtype_mismatch",
    }
    delta, norm = result.tensors[0], np.linalg.norm
    expected = (norm(b - a), abs(b - a).max(), (a * b).sum() / norm(a) / norm(b))
    assert (delta.l2_delta, delta.max_abs_delta, delta.cosine) == pytest.approx(expected, rel=1e-5)
    assert (result.tensor_count, result.elements_compared) == (6, 30)
    expected = (abs(b - a).sum() / 30, norm(b - a) / 30**0.5)
    assert (result.mean_abs_delta, result.rms_delta) == pytest.approx(expected, rel=1e-5)


def test_gguf_types_are_those_of_llama_cpp():
    gguf = pytest.importorskip("gguf")
    for number, name in gguf_types.TENSOR_TYPES.items():
        kind = gguf.GGMLQuantizationType(number)
        assert kind.name.lower() == name
        assert gguf.GGML_QUANT_SIZES[kind][0] == (gguf_types.bits_and_block(name)[1] or 1)
    for number, name in list(gguf_types.FILE_TYPES.items())[:-1]:  # the package lacks the last
        assert gguf.LlamaFileType(number).name.lower().partition("_")[2] == name
    ragged = gguf_types.tensor_issues(gguf_types.tensor_info("w", [31], 8, 0))
    assert not mlx.GGUFInfo(validation_issues=ragged).valid()


def test_a_gguf_format_has_gos_spellings_and_is_read_back(root, tmp_path):
    pytest.importorskip("gguf")
    info = mlx.quantize_model_pack_to_gguf(mlx.QuantizeGGUFOptions(root, tmp_path, " Q8-0")).info
    assert (info.quant_type, info.quant_family, info.valid()) == ("q8_0", "q8", True)
    assert {(each.dtype, each.block_size) for each in info.tensors} == {
        ("ggml_q8_0", 32),
        ("float32", 0),
    }


@pytest.mark.parametrize("cache", [mlx.new_kv_cache, lambda: mlx.new_rotating_kv_cache(4)])
def test_a_reset_frees_the_state_but_not_a_copy(cache):
    cache, ones = cache(), mlx.ones((1, 1, 2, 1))
    cache.update(ones, ones, 2)
    state, twin = cache.state(), pickle.loads(pickle.dumps(cache)).copy()
    cache.reset()
    assert not any(array.valid() for array in state)
    assert twin.contents()[0].floats() == ones.floats()


@pytest.mark.parametrize("batch", [mlx.SFTBatch(), mlx.SFTBatch(mlx.Batch([[]]), [[]])])
def test_an_empty_batch_cannot_be_evaluated(loaded, batch):
    with pytest.raises(ValueError, match="empty"):
        mlx.new_model_eval_runner(loaded).evaluate_batch(batch)


@pytest.mark.parametrize("kind", ["callbacks", "models"])
def test_a_distillation_probe_says_whether_the_teacher_was_cached(root, kind):
    def logits(batch, *_):
        return np.zeros((1, len(batch.sft.targets[0]), 2))

    runner = mlx.DistillRunner(
        tokenizer=characters,
        teacher_logits=logits,
        student_logits=logits,
        teacher_cache=mlx.new_memory_distill_logit_cache(),
    )
    if kind == "models":
        runner = mlx.new_model_distill_runner(mlx.load_model(root), mlx.load_model(root))
    recorder = mlx.new_probe_recorder()
    mlx.run_distillation(runner, ROWS[:1], epochs=2, probe_sink=recorder)
    assert [event.meta["teacher_cache"] for event in recorder.events()] == ["miss", "hit"]


def test_a_zero_that_is_assigned_is_recorded_as_its_default():
    distill, grpo = mlx.DistillConfig(), mlx.GRPOConfig()
    distill.temperature = grpo.group_size = 0
    recorded = mlx.new_distill_checkpoint_metadata("p", distill, None, mlx.DistillLoss(), 1)
    assert recorded.temperature == 1
    assert mlx.new_grpo_checkpoint_metadata("p", grpo, None, mlx.GRPOUpdate()).group_size == 4


def test_a_layer_without_a_base_steps_with_a_model_of_ones_own():
    layer = mlx.LoRALinear(None, mlx.zeros((1, 1)), mlx.zeros((1, 1)), scale=1, rank=1, alpha=1)
    model = SimpleNamespace(
        forward_masked=lambda *_: mlx.concatenate([layer.a, layer.b], 1)[None], new_cache=list
    )
    adapter = mlx.LoRAAdapter({"model.layers.0.self_attn.q_proj": layer}, model=model)
    loss = adapter.step(mlx.Batch([[0]]), [[1]], mlx.new_adamw(0.5))
    assert (loss.item(), layer.b.item()) == pytest.approx((np.log(2), 0.5), rel=1e-4)
