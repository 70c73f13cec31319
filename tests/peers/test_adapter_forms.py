"""DoRA, rsLoRA, adapted tables, trained tokens and whole models, to and from the peers."""

import numpy as np
import pytest

import pymlxc
from pymlxc.api.models.batch import mean_loss_and_gradient
from support import peer_logits as logits, tiny
from support.peer_adapters import train_with_mlx_lm, train_with_peft

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:peft", "error:.*(missing adapter keys|did not match)"
)

GROWN = tiny.VOCAB_SIZE + 2
BOTH = ["embed_tokens", "lm_head"]
THEIRS = {
    "DoRA": {"use_dora": True, "use_rslora": True, "target_modules": ["v_proj", "lm_head"]},
    "LoRA on the table": {"target_modules": ["v_proj", "embed_tokens"]},
    "LoRA on both": {"target_modules": BOTH},
    "LoRA on both, tied": {"target_modules": BOTH, "ensure_weight_tying": True},
    "a whole head": {"modules_to_save": ["lm_head"]},
    "both whole, tied": {"modules_to_save": BOTH, "ensure_weight_tying": True},
    "both whole, cut short": {"modules_to_save": BOTH, "vocab_size": 280},
    "tokens": {"trainable_token_indices": [45, 17]},
    "tokens of each": {"trainable_token_indices": {"embed_tokens": [45, 17], "lm_head": [3]}},
    "new tokens": {"trainable_token_indices": [17, GROWN - 1], "vocab_size": GROWN},
    "LoRA on grown tables": {"target_modules": BOTH, "vocab_size": GROWN},
}
OURS = {
    "DoRA": {"method": "dora", "target_keys": ["all-linear"]},
    "rsLoRA": {"rslora": True, "layers": 1},
    "LoRA on both": {"target_keys": ["v_proj", *BOTH]},
    "tokens": {"train_tokens": [45, 17], "add_tokens": ["<a>", "<b>"]},
    "all tokens": {"train_tokens": ["all-tokens"]},
    "LoRA on new tokens": {"target_keys": BOTH, "add_tokens": ["<a>", "<b>"]},
}


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    architecture = "gemma3" if request.param else "qwen2"  # scaled embeddings; biases
    return tiny.make_model(folder, architecture, tie_word_embeddings=request.param)


def with_peft(model, adapter, vocab_size):
    base = logits.load_transformers(model)
    base.resize_token_embeddings(vocab_size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)


def assert_fuses_and_exports(model, adapter, expected):
    assert np.abs(expected[:, :280] - logits.ours(model)[:, :280]).max() > 0.01
    logits.assert_agree(logits.ours(model, adapter), expected)
    pymlxc.fuse_lora_into_model_pack(
        model_path=model, adapter_path=adapter, output_path=adapter / "fused"
    )
    logits.assert_agree(logits.transformers(adapter / "fused"), expected)
    pymlxc.convert_lora_adapter(adapter, adapter / "own", "pymlxc", model)
    pymlxc.convert_lora_adapter(adapter / "own", adapter / "peft", "peft", model)
    tuned = with_peft(model, adapter / "peft", expected.shape[1])
    logits.assert_agree(logits.of_torch_model(tuned), expected)
    logits.assert_agree(logits.ours(model, adapter / "peft"), expected)
    return tuned


@pytest.mark.parametrize("case", THEIRS)
def test_from_peft(model, tmp_path, case):
    assert_fuses_and_exports(model, tmp_path, train_with_peft(model, tmp_path, **THEIRS[case]))


@pytest.mark.parametrize("case", OURS)
def test_to_peft_with_the_same_gradient(model, tmp_path, case):
    loaded = pymlxc.load_model(model)
    adapter = pymlxc.new_lora(loaded, pymlxc.LoRAConfig(rank=4, **OURS[case]))
    adapter.assign([p + pymlxc.random_normal(0, 0.03, p.shape) for p in adapter.values()])
    adapter.save(tmp_path)
    expected = adapter.model.forward(pymlxc.array([logits.IDS])).numpy()[0]
    tuned = assert_fuses_and_exports(model, tmp_path, expected)

    ids = torch.tensor([logits.IDS])
    loss = tuned(ids, labels=ids).loss
    loss.backward()
    batch = pymlxc.Batch([logits.IDS[:-1]])
    value, *grads = mean_loss_and_gradient(adapter, [batch], [[logits.IDS[1:]]])
    assert value.item() == pytest.approx(loss.item(), abs=1e-4)
    # PEFT has its own names and layouts, but each of its gradients must be one of ours.
    ours = [grad.numpy() for grad in grads]
    theirs = {name: p.grad.numpy() for name, p in tuned.named_parameters() if p.grad is not None}
    if adapter.weights().head_follows and "model.embed_tokens" in adapter.layers:
        for half, own in ("AB", "BA"):  # PEFT has a parameter for each use of a tied matrix
            head = theirs.pop(f"base_model.model.lm_head.lora_{half}.default.weight")
            theirs[f"base_model.model.model.embed_tokens.lora_embedding_{own}.default"] += head.T
    assert len(theirs) >= 2
    for grad in theirs.values():
        forms = [form for own in ours for form in (own, own.T) if form.shape == grad.shape]
        assert min(np.abs(form - grad).max() for form in forms) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"keys": ["self_attn.v_proj", "model.embed_tokens", "lm_head"]}],
    ids=["DoRA", "tables"],
)
def test_from_and_to_mlx_lm(model, tmp_path, settings):
    expected = train_with_mlx_lm(model, tmp_path, 2, **settings)
    assert_fuses_and_exports(model, tmp_path, expected)
    pymlxc.convert_lora_adapter(tmp_path / "peft", tmp_path / "back", "mlx-lm", model)
    logits.assert_agree(logits.mlx_lm(model, tmp_path / "back"), expected)


def test_full_fine_tuning_follows_pytorch_and_leaves_a_model_for_all(model, tmp_path):
    loaded, ids = pymlxc.load_model(model), torch.tensor([logits.IDS])
    adamw = pymlxc.AdamWConfig(1e-3, eps=1e-4)
    settings = {"epochs": 3, "adamw": adamw, "max_grad_norm": 0, "checkpoint_dir": tmp_path}
    result = loaded.train_sft([{"input_ids": logits.IDS}], method="full", **settings)
    theirs, losses = logits.load_transformers(model), []
    optimizer = torch.optim.AdamW(theirs.parameters(), 1e-3, eps=1e-4)
    for _ in range(3):
        losses.append(theirs(ids, labels=ids).loss)
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    np.testing.assert_allclose(result.losses, [loss.item() for loss in losses], atol=1e-4)
    for reader in (logits.ours, logits.transformers, logits.mlx_lm):
        np.testing.assert_allclose(reader(tmp_path), logits.of_torch_model(theirs), atol=1e-3)


def test_transformers_reads_the_grown_tokenizer(model, tmp_path):
    loaded, text = pymlxc.load_model(model), "a<new> b"
    pymlxc.new_lora(loaded, pymlxc.LoRAConfig(add_tokens=["<new>"])).save(tmp_path, format="peft")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = pymlxc.training_model(loaded).tokenizer().encode(text)
    assert theirs.encode(text) == ids and theirs.convert_tokens_to_ids("<new>") in ids
