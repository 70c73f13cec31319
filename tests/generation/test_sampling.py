import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.generation.sampling import TokenChooser

PROBABILITIES = np.array([0.15, 0.5, 0.05, 0.3], np.float32)
LOGITS = np.log(PROBABILITIES)


@pytest.mark.parametrize(
    ("sampler", "kept"),
    [
        (mlx.TopKSampler(2), [1, 3]),
        (mlx.TopKSampler(0), [0, 1, 2, 3]),
        (mlx.TopKSampler(9), [0, 1, 2, 3]),
        (mlx.TopP(0.01), [1]),
        (mlx.TopP(0.6), [1, 3]),
        (mlx.TopP(0.81), [0, 1, 3]),
        (mlx.TopP(1), [0, 1, 2, 3]),
        (mlx.MinPSampler(0.25), [0, 1, 3]),
        (mlx.MinPSampler(1), [1]),
        (mlx.Temperature(0), [1]),
    ],
)
def test_filters_keep_the_right_tokens_of_each_row(sampler, kept):
    expected = np.full(4, -np.inf, np.float32)
    expected[kept] = LOGITS[kept]
    filtered = sampler.sample(mlx.from_numpy(np.stack([LOGITS, LOGITS[::-1]]))).numpy()
    np.testing.assert_array_equal(filtered, [expected, expected[::-1]])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1, "top_k": 2}, [0, 0.5, 0, 0.3]),
        # Cooled first, the likeliest token alone has 68%.
        ({"temperature": 0.5, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"temperature": 2, "min_p": 0.5}, np.sqrt([0.15, 0.5, 0, 0.3])),
        ({"temperature": 0, "top_k": 3, "top_p": 0.9, "min_p": 0.1}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    draws, expected = 8000, np.array(weights) / np.sum(weights)
    chooser = TokenChooser(mlx.GenerateConfig(seed=0, **settings), draws, 4)
    ids = chooser.choose(mlx.from_numpy(np.tile(LOGITS, (draws, 1))), position=0).ints()
    shares = np.bincount(ids, minlength=4) / draws
    np.testing.assert_allclose(shares, expected, atol=0.02)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("logits", [[3.0, 2.0, 1.2, 0.0], [-1.0, -1.5, -2.5, -9.0]])
def test_the_penalty_lowers_a_generated_token_once_whatever_its_sign(logits):
    chooser = TokenChooser(mlx.GenerateConfig(repeat_penalty=2.0), 1, 4)
    assert [chooser.choose(mlx.array([logits]), step).item() for step in range(4)] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": -1},
        {"temperature": -1},
        {"top_p": 1.5},
        {"top_k": 0.5},
        {"seed": "1"},
        {"stop_tokens": 5},
    ],
)
def test_settings_out_of_range_are_refused_by_name(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        mlx.GenerateConfig(**settings)
