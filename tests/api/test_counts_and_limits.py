import pytest

import pymlxc as mlx
from support.tiny import make_model


def test_an_evaluation_counts_only_the_rows_that_it_scored(tmp_path):
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [5]}, {"input_ids": [8, 9]}]
    with pytest.warns(UserWarning, match="left out"):
        report = mlx.run_model_eval(mlx.load_model(make_model(tmp_path)), rows)
    assert (report.metrics.samples, report.metrics.tokens, report.data.samples) == (2, 3, 3)


def test_a_group_has_a_largest_size():
    mlx.GRPOConfig(group_size=4096).check()
    with pytest.raises(ValueError, match="group_size must be positive and at most 4,096"):
        mlx.GRPOConfig(group_size=4097).check()
