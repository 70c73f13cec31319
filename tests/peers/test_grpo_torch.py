"""One GRPO step's loss and gradient, against transformers and PEFT with autograd."""

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.api.grpo import GRPOConfig, GRPORollout, GRPOSample
from pymlxc.api.models.loading import load_internal
from pymlxc.api.models.lora_config import LoRAConfig
from pymlxc.nn.joined import part
from pymlxc.train.loop.gradients import Gradients
from pymlxc.train.methods.grpo.objective import GRPOObjective
from pymlxc.train.methods.grpo.sampler import Prompt
from support.tiny import make_model

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TEMPERATURE, CLIP, BETA = 0.7, 0.2, 0.3
# Completions of different lengths, one of them twice. A reward is the first token's id.
GROUPS = {
    (5, 6, 7): [[20, 21, 2], [30], [20, 21, 2], [11, 12, 13, 14]],
    (8, 9): [[40, 41], [15, 2], [16], [17, 18, 19]],
}


def rollouts(sample):
    return [GRPORollout(token_ids=ids) for ids in GROUPS[tuple(sample.ids)]]


def perturb(adapter, seed):
    rng = np.random.default_rng(seed)
    params = adapter.all_trainable_params()
    adapter.set_all_params([p + mx.array(np.float32(rng.normal(0, 0.05, p.shape))) for p in params])


def log_probs(model, prompt, completion):
    logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / TEMPERATURE, -1)[range(len(completion)), completion]


def torch_loss(model):
    """The mean over tokens, and how many were clipped."""
    terms, clipped = [], 0
    for prompt, completions in GROUPS.items():
        rewards = np.array([ids[0] for ids in completions])
        for ids, advantage in zip(
            completions, (rewards - rewards.mean()) / rewards.std(), strict=True
        ):
            with torch.no_grad():
                with model.disable_adapter():
                    reference = log_probs(model, prompt, ids)
                model.set_adapter("sampling")
                old = log_probs(model, prompt, ids)
            model.set_adapter("default")
            ours = log_probs(model, prompt, ids)
            ratio = torch.exp(ours - old)
            limited = ratio.clamp(1 - CLIP, 1 + CLIP) * advantage
            kl = torch.exp(reference - ours) - (reference - ours) - 1
            terms.append(BETA * kl - torch.minimum(ratio * advantage, limited))
            clipped += int((limited < ratio * advantage).sum())
    return torch.cat(terms).mean(), clipped


@pytest.mark.parametrize(("architecture", "updates"), [("llama", 1), ("llama", 2), ("gemma2", 2)])
def test_loss_and_gradient_match_pytorch(tmp_path, architecture, updates):
    folder = make_model(tmp_path / "model", architecture)
    decoder = load_internal(folder)
    with mx.random_stream(mx.random_key(0)):
        adapter = decoder.apply_lora(LoRAConfig(rank=4))
    perturb(adapter, 1)
    adapter.save(tmp_path / "sampling", format="peft")
    config = GRPOConfig(
        temperature=TEMPERATURE, clip_epsilon=CLIP, kl_coefficient=BETA, updates_per_step=updates
    )
    config.reward_funcs = [lambda context: context.rollout.token_ids[0]]
    objective = GRPOObjective(adapter, config, rollouts)
    prepared = [objective.prepare([Prompt(GRPOSample(ids=ids), list(ids))], True) for ids in GROUPS]
    if updates > 1:
        perturb(adapter, 2)
    adapter.save(tmp_path / "now", format="peft")
    totals, grads, wait = Gradients(adapter, objective, False).accumulate(
        prepared, lambda: mx.random_key(0)
    )
    wait()
    grads = part(grads, [param.shape for param in adapter.all_trainable_params()])

    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager"
    )
    model = peft.PeftModel.from_pretrained(base, tmp_path / "now", is_trainable=True)
    model.load_adapter(tmp_path / "sampling", "sampling")
    loss, clipped = torch_loss(model.eval())
    loss.backward()

    assert (clipped > 0) == (updates > 1) and totals.sums["clipped_share"] == clipped
    assert totals.means()["loss"] == pytest.approx(loss.item(), abs=1e-5)
    names = [f"{layer}.lora_{part}" for layer in adapter.sorted_names() for part in "AB"]
    for name, gradient in zip(names, grads, strict=True):
        expected = model.get_parameter(f"base_model.model.{name}.default.weight").grad.numpy()
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_allclose(gradient.numpy() / totals.weight, expected, atol=1e-5, rtol=0)
