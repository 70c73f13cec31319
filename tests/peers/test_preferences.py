"""Each preference loss, its gradient and its metrics against TRL's own trainers."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from trl.experimental import cpo, orpo

import pymlxc as mlx
from pymlxc.train.loop.resume import STATE_KIND
from pymlxc.train.loop.statefile import read_state
from support.tiny import make_model

BETA = 0.4
SEED = 0  # one for which KTO's estimate of the KL is above 0
TEXTS = [
    ("The sky is", " blue today", " a green and noisy thing"),
    ("Two and two make", " four", " five"),
    ("Say hello to the harbour", " hello there harbour", " no"),
]
PAIRS = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in TEXTS]
LABELLED = [
    {"prompt": prompt, "completion": reply, "label": good}
    for prompt, *replies in TEXTS[:2]
    for reply, good in zip(replies, (True, False), strict=True)
]
# Ours, then TRL's trainer and its settings.
CASES = {
    **{
        name: ({"loss": name}, "DPO", {"loss_type": [name]}) for name in ("sigmoid", "ipo", "hinge")
    },
    "robust": (
        {"loss": "robust", "label_smoothing": 0.2},
        "DPO",
        {"loss_type": ["robust"], "label_smoothing": 0.2},
    ),
    "orpo": ({"loss": "orpo"}, "ORPO", {}),
    "simpo": (
        {"loss": "simpo", "label_smoothing": 0.1, "simpo_gamma": 0.7},
        "CPO",
        {"loss_type": "simpo", "cpo_alpha": 0.0, "label_smoothing": 0.1, "simpo_gamma": 0.7},
    ),
    "kto": (
        {"desirable_weight": 2.0, "undesirable_weight": 0.5},
        "KTO",
        {"desirable_weight": 2.0, "undesirable_weight": 0.5},
    ),
}


def our_step(folder, name, rows, tmp_path):
    """One step from a moved adapter, against the base. AdamW's first moment gives the gradient."""
    model, rng = mlx.load_model(folder), np.random.default_rng(SEED)

    def move(event):
        adapter = event.process.trainable
        adapter.assign(
            [p + mlx.array(np.float32(rng.normal(0, 0.05, p.shape))) for p in adapter.values()]
        )
        adapter.save(tmp_path / "peft", format="peft")

    train = mlx.train_kto if name == "kto" else mlx.train_dpo
    settings = {"batch_size": len(rows), "shuffle": False, "checkpoint_dir": tmp_path / "run"}
    result = train(model, rows, beta=BETA, events={"start": move}, **settings, **CASES[name][0])
    moments = read_state(result.run.last_checkpoint / "resume.state", STATE_KIND).arrays["m"]
    return result, dict(
        zip(result.adapter.parameters(), (10 * m.numpy() for m in moments), strict=True)
    )


def their_step(folder, name, rows, tmp_path):
    _, kind, settings = CASES[name]
    home = {"ORPO": orpo, "CPO": cpo}.get(kind, trl)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "peft", is_trainable=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # TRL's ORPO and SimPO would add a BOS although this tokenizer does not.
    tokenizer.pad_token, tokenizer.bos_token = tokenizer.eos_token, None
    common = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    arguments = getattr(home, f"{kind}Config")(
        str(tmp_path / "trl"),
        beta=BETA,
        per_device_train_batch_size=len(rows),
        **common,
        **settings,
    )
    if name == "kto":  # TRL shuffles before it pairs rows; this order comes out of that as ours
        places = datasets.Dataset.from_dict({"at": range(len(rows))}).shuffle(arguments.seed)["at"]
        rows = [rows[at] for at in np.argsort(list(places))]
    trainer = getattr(home, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    with torch.no_grad():  # TRL's reference is a copy of the adapter, and ours was the base
        for key, weight in model.named_parameters():
            if "lora_B.ref" in key:
                weight.zero_()
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    logged = (trainer._metrics if home is trl else trainer._stored_metrics)["train"]
    return loss.item(), {key: values[-1] for key, values in logged.items()}, model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_the_loss_its_gradient_and_its_metrics_are_trls(tmp_path, name):
    folder, rows = make_model(tmp_path / "model"), LABELLED if name == "kto" else PAIRS
    result, gradients = our_step(folder, name, rows, tmp_path)
    loss, metrics, model = their_step(folder, name, rows, tmp_path)
    assert result.last_loss == pytest.approx(loss, abs=1e-4)
    for key, gradient in gradients.items():
        theirs = f"base_model.model.{key[:-1]}{key[-1].upper()}.default.weight"
        expected = model.get_parameter(theirs).grad.numpy()
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_allclose(gradient, expected, atol=1e-4, rtol=0)
    if name in ("orpo", "simpo"):
        # TRL's mean logits there take in prompts and padding, and it skips SimPO's cross-entropy.
        metrics = {k: v for k, v in metrics.items() if not k.startswith("logits/") and v != 0}
    assert len(metrics) >= 5 and (name != "kto" or metrics["kl"] > 0)
    assert {key: result.metrics[key] for key in metrics} == pytest.approx(metrics, abs=1e-4)
