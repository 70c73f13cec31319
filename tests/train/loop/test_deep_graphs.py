"""A model whose graph is deeper than the caller's stack allows."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.train.loop import gradients
from support import tiny
from support.backends import pretended_cuda_machine
from support.memory import rows

pytestmark = [pytest.mark.cpu_only, pytest.mark.bundled_only]


def on_a_small_stack(function):
    usual = threading.stack_size(256 << 10)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(function)
        threading.stack_size(usual)
        return future.result()


@pytest.mark.parametrize(("compiled", "layers"), [(False, 128), (True, 8)])
def test_it_trains_as_on_a_large_stack(tmp_path, monkeypatch, compiled, layers):
    folder = tiny.make_model(tmp_path, tokenizer=False, num_hidden_layers=layers)

    def train():
        settings = {"batch_size": 1, "dropout": 0.2, "targets": ["all-linear"]}
        adapter = mlx.train_sft(mlx.load_model(folder), rows(9, 8, 9), **settings).adapter
        return np.concatenate([value.numpy().ravel() for value in adapter.values()])

    with pretended_cuda_machine(monkeypatch) if compiled else contextlib.nullcontext():
        assert np.array_equal(on_a_small_stack(train), train())
        assert threading.stack_size() == 0
        monkeypatch.setattr(gradients, "WithRoomOnTheStack", lambda function: function)
        with pytest.raises(mlx.MLXError, match="chains more ops"):
            on_a_small_stack(train)
