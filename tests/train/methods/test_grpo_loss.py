import math
from types import SimpleNamespace

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.api.models.loading import load_internal
from pymlxc.models.batch import TokenRow, make_batch
from pymlxc.nn import Linear
from pymlxc.train.methods.grpo.loss import batch_log_probs, token_terms
from support.tiny import make_model


def terms_and_gradient(log_probs, old, reference, advantages, beta):
    constants = [mx.array(np.array(a, np.float32)) for a in (old, reference, advantages)]

    def total(arrays):
        terms = token_terms(arrays[0], *constants, 0.2, beta)
        return [terms.loss.sum(), *terms]

    (_, *terms), (gradient,) = mx.value_and_grad(total).apply(mx.array(np.float32(log_probs)))
    return [array.numpy() for array in (*terms, gradient)]


def test_loss_and_gradient_match_the_formula():
    rng = np.random.default_rng(0)
    ours, old, reference = -rng.uniform(0.5, 1.5, (3, 200))
    advantages, beta = rng.normal(size=200), 0.3
    ratio, gap = np.exp(ours - old), reference - ours
    surrogate = np.minimum(ratio * advantages, np.clip(ratio, 0.8, 1.2) * advantages)
    held = np.where(advantages > 0, ratio > 1.2, ratio < 0.8)
    slope = np.where(held, 0, -ratio * advantages) + beta * (1 - np.exp(gap))
    kl = np.exp(gap) - gap - 1
    assert 20 < held.sum() < 180
    found = terms_and_gradient(ours, old, reference, advantages, beta)
    for array, expected in zip(found, (beta * kl - surrogate, kl, held, slope), strict=True):
        np.testing.assert_allclose(array, expected, atol=1e-5, rtol=0)


def test_a_ratio_of_one_has_loss_zero_and_a_gradient():
    same = [-1.0, -2.0]
    loss, _, _, gradient = terms_and_gradient(same, same, same, [1, -1], 0.1)
    assert loss.sum() == 0 and gradient.tolist() == [-1, 1]


def test_a_log_ratio_of_a_hundred_stays_finite():
    ours, other = [0, 0, -100, -100], [-100, -100, 0, 0]
    for array in terms_and_gradient(ours, other, other, [1, -1, 1, -1], 0.1):
        assert np.isfinite(array * array).all()


def test_probabilities_are_those_of_the_sampling_temperature():
    logits = mx.array([[0.0, math.log(2)]] * 2)
    decoder = SimpleNamespace(
        hidden_states=lambda batch, checkpoint: logits,
        head=Linear(mx.from_numpy(np.eye(2, dtype=np.float32))),
        logit_softcap=0.0,
    )
    log_probs = batch_log_probs(decoder, SimpleNamespace(targets=mx.array([0, 1])), 0.5)
    assert np.exp(log_probs.numpy()) == pytest.approx([0.2, 0.8])


def test_the_temperature_applies_after_a_soft_cap(tmp_path):
    decoder = load_internal(make_model(tmp_path, "gemma2", final_logit_softcapping=0.7))
    ids = np.array([5, 9, 7, 3], np.int32)
    logits = decoder.forward(mx.from_numpy(ids[None, :-1])).numpy()[0].astype(np.float64) / 0.5
    expected = logits[range(3), ids[1:]] - np.log(np.exp(logits).sum(-1))
    batch = make_batch([TokenRow(ids, np.float32([0, 1, 1, 1]))], decoder.config.vocab_size)
    np.testing.assert_allclose(
        batch_log_probs(decoder, batch, 0.5).numpy()[:3], expected, atol=1e-5
    )
