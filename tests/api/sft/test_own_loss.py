import numpy as np
import pytest

import pymlxc as mlx

ROWS = [{"input_ids": [5, 9, 11, 4], "labels": [-100, -100, 11, 4]}, {"input_ids": [7, 3, 8]}]


def with_z_loss(logits, targets):
    return mlx.token_cross_entropy(logits, targets) + 0.1 * mlx.square(mlx.logsumexp(logits, -1))


def test_the_reported_loss_is_the_functions_mean_over_the_targets(model):
    terms = []
    for row in ROWS:
        logits = model.internal().forward(mlx.array([row["input_ids"]])).numpy()[0]
        for place, target in enumerate(row.get("labels", row["input_ids"])[1:]):
            total = np.log(np.exp(logits[place].astype(np.float64)).sum())
            terms += [total - logits[place, target] + 0.1 * total**2] * (target != -100)
    result = model.train_sft(ROWS, loss=with_z_loss, batch_size=2, max_steps=3, learning_rate=1e-2)
    assert result.losses[0] == pytest.approx(np.mean(terms), rel=1e-5)
    assert result.losses[-1] < result.losses[0]


def test_the_cross_entropy_as_ones_own_trains_as_the_built_in_one(pack):
    own, usual = (
        mlx.load_model(pack("gemma2")).train_sft(ROWS, loss=loss, epochs=2, learning_rate=1e-2)
        for loss in (mlx.token_cross_entropy, None)
    )
    assert own.losses == pytest.approx(usual.losses, rel=1e-5)


def test_a_mean_is_refused_and_so_is_a_resume_with_another_loss(pack, tmp_path):
    with pytest.raises(ValueError, match=r"a value for each token.* got shape \(\)"):
        mlx.load_model(pack()).train_sft(ROWS, loss=mlx.cross_entropy_loss)
    mlx.load_model(pack()).train_sft(ROWS, loss=with_z_loss, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="loss was 'with_z_loss'"):
        mlx.load_model(pack()).train_sft(ROWS, checkpoint_dir=tmp_path, resume=True, epochs=2)
