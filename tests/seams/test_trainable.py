"""A `Trainable` that is no adapter: the gains of the model's norms."""

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.models.decoder import Decoder
from pymlxc.models.loading import load_decoder
from pymlxc.train.data.examples import plan_examples
from pymlxc.train.data.settings import DatasetBatchConfig
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.trainer import Hooks, fit
from pymlxc.train.methods.sft import NextTokenObjective
from pymlxc.tuning.trainable import Trainable
from support import tiny
from support.runs import make_rows


class Norms(Trainable):
    def __init__(self, model):
        self.model = model
        self.names = [name for name in model.parameters() if "norm" in name]
        self.assign([gain.astype(mx.DTYPE_FLOAT32) for gain in self.values()])
        self.start = self.values()

    def parameters(self):
        everything = self.model.parameters()
        return {name: everything[name] for name in self.names}

    def _install(self, params):
        self.model.assign(params)

    def reference(self):
        return self.using(self.start)

    def identity(self):
        return {"norms": self.names}

    def save(self, path):
        np.savez(path / "norms.npz", **{k: v.numpy() for k, v in self.parameters().items()})


def train(folder, stop_after=None, **settings):
    norms = Norms(load_decoder(Decoder, folder))
    settings = RunSettings(adamw=AdamWConfig(0.02), epochs=4, schedule="cosine", **settings)
    batching = DatasetBatchConfig(2)
    data = plan_examples(norms.model, make_rows(4), [], batching, settings)
    stop = {"batchEnd": lambda event: event.step == stop_after and event.process.stop()}
    objective = NextTokenObjective(norms.model, settings, batching)
    return norms, fit(norms, objective, data, settings, Hooks([stop]))


@pytest.mark.cpu_only
@pytest.mark.parametrize(("architecture", "recompute"), [("llama", False), ("gemma3", True)])
def test_a_resumed_run_of_the_norms_equals_an_unbroken_one(tmp_path, architecture, recompute):
    model, out = tiny.make_model(tmp_path / "model", architecture), tmp_path / "run"
    whole, report = train(model, gradient_checkpointing=recompute)
    assert train(model, 2, checkpoint_dir=out, gradient_checkpointing=recompute)[1].stopped
    _, resumed = train(model, checkpoint_dir=out, resume=True, gradient_checkpointing=recompute)
    assert [step.loss for step in resumed.history] == [step.loss for step in report.history[3:]]
    saved = np.load(out / "norms.npz")
    for (name, gain), start in zip(whole.parameters().items(), whole.start, strict=True):
        assert np.array_equal(saved[name], gain.numpy())
        assert not np.array_equal(saved[name], start.numpy())

    batch = whole.model.make_batch(make_rows(4))
    with whole.reference():
        before = whole.model.loss_sum(batch).item()
    assert before == load_decoder(Decoder, model).loss_sum(batch).item()
    assert whole.model.loss_sum(batch).item() < before
