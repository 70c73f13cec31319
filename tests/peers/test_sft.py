"""Fine-tuning and evaluation against PyTorch with PEFT."""

import numpy as np
import pytest

import pymlxc as mlx
from support import tiny
from support.chats import echo_chats

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def padded_batch(tokenizer, rows):
    """Single-turn chats as transformers' trainer takes them, with -100 on all but the reply."""
    ids, labels = [], []
    for row in rows:
        question, answer = row["messages"]
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(answer["content"] + "<|im_end|>", add_special_tokens=False)
        ids.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([-100] * len(prompt) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(ids, True, 0), "labels": pad(labels, True, -100)}


def test_a_run_follows_pytorch_step_by_step(tmp_path):
    folder, rows = tiny.make_model(tmp_path / "model"), echo_chats(10)
    model = mlx.load_model(folder)
    mlx.new_lora(model, mlx.LoRAConfig()).save(tmp_path / "start", format="peft")
    result = model.train_sft(
        rows,
        batch_size=2,
        gradient_accumulation_steps=2,
        epochs=2,
        learning_rate=3e-3,
        max_grad_norm=1.0,
        shuffle=False,
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peer = peft.PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True)
    params = [param for param in peer.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=3e-3, weight_decay=0.01)
    losses = []
    for start in (0, 4, 8) * 2:
        loss = peer(**padded_batch(tokenizer, rows[start : start + 4])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    assert result.losses == pytest.approx(losses, abs=1e-4)
    theirs = peer.base_model.model.model.layers[1].self_attn.v_proj.lora_B["default"].weight
    ours = result.adapter.layers["model.layers.1.self_attn.v_proj"].b
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), atol=1e-4)


def test_the_real_models_loss_equals_that_of_transformers():
    name, rows = "HuggingFaceTB/SmolLM2-135M-Instruct", echo_chats(3)
    ours = mlx.run_model_eval(mlx.load_model(name, device="cpu"), rows).metrics
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batch = padded_batch(transformers.AutoTokenizer.from_pretrained(name), rows)
    with torch.no_grad():
        assert ours.loss == pytest.approx(peer(**batch).loss.item(), abs=1e-4)
    assert ours.tokens == (batch["labels"] != -100).sum()
