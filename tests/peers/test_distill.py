"""The distillation objective's loss and gradient against PyTorch with PEFT."""

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.models.batch import TokenRow
from pymlxc.train.methods.distill.objective import DistillObjective
from pymlxc.train.methods.distill.teacher import Teacher
from support import tiny

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def reference(teacher_logits, student_logits, labels, config):
    """The loss at each position, written from the formula in float64."""
    temperature, weight = config.temperature, config.hard_label_weight
    p, q = (
        torch.softmax(logits[:, : tiny.VOCAB_SIZE].double() / temperature, -1)
        for logits in (teacher_logits, student_logits)
    )
    if config.teacher_top_k:
        top = p.topk(config.teacher_top_k).indices
        p, q = (probs.gather(1, top) for probs in (p, q))
        p, q = (torch.cat([probs, 1 - probs.sum(1, keepdim=True)], 1) for probs in (p, q))
    if config.loss == "kl":
        soft = torch.nn.functional.kl_div(q.log(), p, reduction="none").sum(1)
    else:
        soft = -(p * q.log()).sum(1)
    hard = torch.nn.functional.cross_entropy(student_logits.double(), labels, reduction="none")
    return (1 - weight) * temperature**2 * soft + weight * hard


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.0, "loss": "soft_cross_entropy"},
        {"temperature": 0.5, "hard_label_weight": 0.3, "gradient_checkpointing": True},
        {"temperature": 2.0, "teacher_top_k": 12, "hard_label_weight": 0.5},
    ],
)
def test_loss_and_gradient(tmp_path, settings):
    config, rng = mlx.DistillConfig(**settings), np.random.default_rng(0)
    teacher_folder = tiny.make_model(tmp_path / "teacher", "gemma2", seed=1, vocab_size=320)
    student_folder = tiny.make_model(tmp_path / "student", vocab_size=296)
    student = mlx.training_model(mlx.load_model(student_folder))
    adapter = student.apply_lora(mlx.LoRAConfig(rank=4))
    shapes = [param.shape for param in adapter.all_trainable_params()]
    params = [mlx.from_numpy(0.05 * rng.standard_normal(shape, np.float32)) for shape in shapes]
    adapter.set_all_params(params)
    adapter.save(tmp_path / "adapter", format="peft")
    rows = [
        TokenRow(rng.integers(0, 288, size, np.int32), (np.arange(size) >= 3).astype(np.float32))
        for size in (14, 6, 9)
    ]

    teacher = Teacher(mlx.training_model(mlx.load_model(teacher_folder)), student, config)
    teacher.chunk_rows = 7
    objective = DistillObjective(teacher, student, config)
    micro = objective.prepare(rows, training=True)

    def mean_loss(params):
        with adapter.using(params):
            return [objective.loss(micro.batch, micro.extras)[0] / micro.weight]

    (loss,), grads = mlx.value_and_grad(mean_loss, *range(len(params))).apply(*params)

    load = transformers.AutoModelForCausalLM.from_pretrained
    their_teacher = load(teacher_folder, attn_implementation="eager").requires_grad_(False)
    peer = peft.PeftModel.from_pretrained(
        load(student_folder), tmp_path / "adapter", is_trainable=True
    )
    losses = []
    for row in rows:
        ids = torch.tensor(row.ids).long()
        logits = (model(ids[None]).logits[0, 2:-1] for model in (their_teacher, peer))
        losses.append(reference(*logits, ids[3:], config))
    expected = torch.cat(losses).mean()
    expected.backward()

    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    named = dict(peer.named_parameters())
    names = [f"{name}.lora_{part}" for name in adapter.sorted_names() for part in "AB"]
    for name, grad in zip(names, grads, strict=True):
        theirs = named[f"base_model.model.{name}.default.weight"].grad.numpy()
        assert np.abs(theirs).max() > 1e-3
        np.testing.assert_allclose(grad.numpy(), theirs, atol=1e-5, rtol=0)
