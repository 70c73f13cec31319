import gc
import math
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.api.models.adapter import load_adapter
from pymlxc.api.models.loading import load_internal
from pymlxc.api.models.lora_config import LoRAConfig
from pymlxc.common.probe import ProbeRecorder
from pymlxc.core.kernels import table
from pymlxc.core.native import live_handles
from pymlxc.models.batch import make_batch
from pymlxc.nn.optim import AdamWConfig
from pymlxc.train.loop import updater
from pymlxc.train.loop.gradients import Gradients
from pymlxc.train.loop.objective import MicroBatch, Objective
from pymlxc.train.loop.resume import STATE_KIND
from pymlxc.train.loop.schedule import learning_rate_at
from pymlxc.train.loop.settings import RunSettings
from pymlxc.train.loop.statefile import read_state
from pymlxc.train.loop.updater import NonFiniteError
from support.runs import NextToken, logged, make_rows, make_trainer, weights


class Scripted(Objective):
    """An item is (targets, loss of each, slope): the gradient is the slope for all of one B."""

    def __init__(self, decoder):
        self.decoder = decoder
        self.batch = make_batch(make_rows(1), decoder.config.vocab_size)

    def prepare(self, items, training):
        ((count, loss, slope),) = items
        extras = [mx.array(float(count * loss)), mx.array(float(count * slope))]
        return MicroBatch(self.batch, count, count, 1, extras)

    def loss(self, batch, extras):
        total = self.decoder.adapter.all_trainable_params()[1].sum()
        return [extras[0] + extras[1] * (total - mx.stop_gradient(total))]


def scripted(model, items, **settings):
    return make_trainer(model, items, 1, objective=Scripted, shuffle=False, **settings)


def test_accumulation_weighs_each_target_alike(model):
    trainer = scripted(model, [(1, 4, 4), (3, 1, 1)], gradient_accumulation_steps=2).run()
    (record,) = trainer.report.history
    size = trainer.adapter.all_trainable_params()[1].size
    assert record.loss == 1.75
    assert record.grad_norm == pytest.approx(1.75 * math.sqrt(size))


@pytest.mark.usefixtures("layout")
def test_accumulation_equals_one_large_batch(model):
    large = make_trainer(model, 8, batch_size=4, epochs=2).run()
    small = make_trainer(model, 8, batch_size=1, gradient_accumulation_steps=4, epochs=2).run()
    for one, other in zip(large.report.history, small.report.history, strict=True):
        assert (one.loss, one.grad_norm) == pytest.approx((other.loss, other.grad_norm), rel=1e-4)
    np.testing.assert_allclose(weights(small), weights(large), atol=1e-4)


def test_a_part_window_at_the_end_is_trained(model):
    report = make_trainer(model, 5, batch_size=1, gradient_accumulation_steps=2).run().report
    assert (report.updates, report.samples) == (3, 5)


def test_max_steps_runs_over_epochs(model):
    report = make_trainer(model, 4, max_steps=5).run().report
    assert [record.epoch for record in report.history] == [1, 1, 2, 2, 3]
    assert (report.epochs, report.epochs_trained, report.samples) == (3, 2.5, 10)


def test_a_final_rate_that_the_schedule_never_reaches_is_reported(model):
    with pytest.warns(UserWarning, match="final_lr_ratio has no effect"):
        make_trainer(model, final_lr_ratio=0.1)


@pytest.mark.cpu_only
def test_memory_is_linear_in_the_rows_with_plain_ops(model, monkeypatch):
    monkeypatch.setattr(table, "enabled", False)
    peaks = []
    for count in (2, 16):
        trainer = make_trainer(model, make_rows(count, longest=120), count)
        gc.collect()  # Earlier tests' arrays, if freed during the run, would hide its own.
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        tokens = trainer.run().report.tokens
        peaks.append((mx.get_peak_memory() - before) / tokens)
    assert peaks[1] < 1.5 * peaks[0]


def test_clipping_scales_the_gradient_that_the_optimiser_sees(model, tmp_path):
    scripted(model, [(2, 1, 100)], max_grad_norm=0.5, checkpoint_dir=tmp_path).run()
    first_moments = read_state(tmp_path / "step-000001/resume.state", STATE_KIND).arrays["m"]
    assert np.linalg.norm(first_moments[1].numpy()) == pytest.approx(0.1 * 0.5, rel=1e-5)


def test_lambda_adds_the_mean_squares_and_their_gradient(model):
    trainer = scripted(model, [(3, 1, 0)], lora=LoRAConfig(rank=2, lambda_=0.5))
    params = [p.numpy() for p in trainer.adapter.all_trainable_params()]
    (record,) = trainer.run().report.history
    assert record.loss == pytest.approx(1 + 0.5 * sum((p**2).mean() for p in params))
    assert record.grad_norm == pytest.approx(
        math.hypot(*(np.linalg.norm(p / p.size) for p in params))
    )


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.775, 0.55, 0.325]),
        ("cosine", [0.5, 1, 1, 0.868198, 0.55, 0.231802]),
    ],
)
def test_schedules(schedule, expected):
    settings = RunSettings(
        adamw=AdamWConfig(1), schedule=schedule, warmup_steps=2, final_lr_ratio=0.1
    )
    assert [learning_rate_at(settings, step, 6) for step in range(6)] == pytest.approx(expected)


def test_the_scheduled_rate_is_the_one_applied(model):
    adamw = AdamWConfig(learning_rate=0.4, weight_decay=0)
    trainer = scripted(model, [(1, 1, 1)] * 2, learning_rate=0, adamw=adamw, warmup_steps=4).run()
    # With a constant gradient, Adam moves by exactly the rate at each step.
    np.testing.assert_allclose(trainer.adapter.all_trainable_params()[1].numpy(), -0.3, rtol=1e-5)


def test_bfloat16_parameters_take_small_updates_and_resume_exactly(model, tmp_path):
    def run(steps, **settings):
        adamw, lora = AdamWConfig(1e-3, weight_decay=0), LoRAConfig(rank=2, dtype="bfloat16")
        settings |= {"learning_rate": 0, "adamw": adamw, "lora": lora, "max_steps": steps}
        trainer = scripted(model, [(1, 1, 1)], **settings)
        if not settings.get("resume"):
            trainer.adapter.assign([mx.ones_like(p) for p in trainer.adapter.values()])
        return trainer.run().adapter.values()[1]

    run(7, checkpoint_dir=tmp_path)
    expected = mx.array(1 - 20 * 1e-3).astype(mx.DTYPE_BFLOAT16).item()
    for found in (run(20), run(20, checkpoint_dir=tmp_path, resume=True)):
        assert found.dtype is mx.DTYPE_BFLOAT16 and set(found.floats()) == {expected}


@pytest.mark.parametrize("bad", [(1, 1, math.inf), (1, math.nan, 1)])
def test_a_non_finite_step_changes_nothing_and_is_reported(model, tmp_path, bad):
    good = [(1, 1, 1), (1, 1, -3), (1, 1, 2)]
    settings = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "warmup_steps": 9}
    with pytest.warns(RuntimeWarning, match="step 3 .* skipped"):
        trainer = scripted(model, [*good[:2], bad, good[2]], **settings).run()
    before, after = (read_state(tmp_path / f"step-00000{n}/resume.state", STATE_KIND) for n in "23")
    for group in ("params", "m", "v"):
        for old, new in zip(before.arrays[group], after.arrays[group], strict=True):
            assert old.bytes() == new.bytes()
    assert after.values["report"]["updates"] == 2
    assert [entry["skipped"] for entry in logged(tmp_path)] == [False, False, True, False]
    without_it = scripted(model, good, warmup_steps=9).run()
    np.testing.assert_allclose(weights(trainer), weights(without_it), atol=1e-7)


@pytest.mark.filterwarnings("ignore:step")
def test_repeated_skips_raise_and_leave_a_good_adapter(model, tmp_path):
    items = [(1, 1, 1)] + [(1, 1, math.inf)] * 6
    with pytest.raises(NonFiniteError, match="4 steps in a row"):
        scripted(model, items, checkpoint_dir=tmp_path, checkpoint_every=1).run()
    saved = load_adapter(load_internal(model), tmp_path).all_trainable_params()
    np.testing.assert_allclose(saved[1].numpy(), -0.01, rtol=1e-5)
    with pytest.raises(NonFiniteError, match="every step"):
        scripted(model, items[1:3]).run()


def test_weights_that_overflowed_are_not_saved(model, tmp_path):
    lora = LoRAConfig(rank=2, dtype="float16")
    adamw = AdamWConfig(learning_rate=4e4, weight_decay=0)
    settings = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "learning_rate": 0}
    trainer = make_trainer(
        model, [(1, 1, 1)] * 2, 1, objective=Linear, lora=lora, adamw=adamw, **settings
    )
    with pytest.raises(NonFiniteError, match="not finite after step 2"):
        trainer.run()
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000001"]


class Linear(Scripted):
    def loss(self, batch, extras):
        return [self.decoder.adapter.all_trainable_params()[1][0, 0].astype(mx.DTYPE_FLOAT32)]


@pytest.mark.usefixtures("layout")
def test_keep_best_and_early_stopping(model, tmp_path):
    # Training on other random rows soon makes the held-out loss worse.
    valid = [make_rows(3, seed=9)]
    settings = {"eval_every": 2, "keep_best": True, "patience": 2, "checkpoint_every": 2}
    trainer = make_trainer(
        model, 4, valid=valid, max_steps=80, learning_rate=0.1, checkpoint_dir=tmp_path, **settings
    ).run()
    report = trainer.report
    losses = [entry["loss"] for entry in logged(tmp_path, "validation")]
    assert report.stopped_early and report.steps == report.best.step + 4 < 80
    assert report.best.metrics["loss"] == min(losses) < losses[-1]
    assert trainer.validate()["loss"] == pytest.approx(min(losses))
    best = tmp_path / f"step-{report.best.step:06d}" / "adapter.safetensors"
    assert (tmp_path / "adapter.safetensors").read_bytes() == best.read_bytes()


def test_keep_best_without_a_cadence_validates_after_each_epoch(model):
    trainer = make_trainer(model, 4, valid=[make_rows(1)], epochs=2, keep_best=True).run()
    assert [validation.step for validation in trainer.report.validations] == [2, 4]


@pytest.mark.usefixtures("layout")
def test_validation_is_weighted_by_tokens_and_has_no_dropout(model):
    rows = make_rows(4, seed=5)
    trainer = make_trainer(model, valid=[rows[:1], rows[1:]], dropout=0.5).run()
    whole = NextToken(trainer.adapter.model).prepare(rows, False)
    expected = trainer.adapter.model.loss_sum(whole.batch).item() / whole.weight
    assert trainer.report.validations[-1].metrics["loss"] == pytest.approx(expected, rel=1e-5)


def test_outputs_of_a_run(model, tmp_path, capsys):
    probes = ProbeRecorder()
    settings = {"checkpoint_every": 2, "keep_checkpoints": 2, "probe_sink": probes, "eval_every": 3}
    trainer = make_trainer(
        model, valid=[make_rows(1)], max_steps=7, checkpoint_dir=tmp_path, progress=True, **settings
    ).run()
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "adapter.safetensors",
        "adapter_config.json",
        "loss.svg",
        "metrics.jsonl",
        "step-000006",
        "step-000007",
    ]
    losses = [record.loss for record in trainer.report.history]
    assert [entry["loss"] for entry in logged(tmp_path)] == losses
    assert [event.training.loss for event in probes.events()] == losses
    assert {"active_memory", "cache_memory", "peak_memory"} <= logged(tmp_path)[0].keys()
    lines = ElementTree.parse(tmp_path / "loss.svg").findall(".//{*}polyline")
    train, valid = ([point.split(",") for point in line.get("points").split()] for line in lines)
    assert (len(train), len(valid)) == (7, 4)
    assert np.corrcoef([float(y) for _, y in train], losses)[0, 1] < -0.999
    shown = capsys.readouterr()
    assert not shown.out
    assert all(part in shown.err for part in ("7/7", "loss=", "tok/s=", "mem=", "left=00:00"))


@pytest.mark.usefixtures("layout")
def test_the_seed_decides_the_run(model):
    first, again, other = (weights(make_trainer(model, 2, seed=s).run()) for s in (1, 1, 2))
    np.testing.assert_allclose(first, again, atol=1e-6)
    assert np.abs(first - other).max() > 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": "cos"}, "constant, linear, cosine"),
        ({"epochs": -1}, "epochs"),
        ({"learning_rate": math.nan}, "learning_rate"),
        ({"keep_best": True}, "validation data"),
        ({"resume": True}, "checkpoint_dir"),
        ({"distributed": "ring"}, "launcher"),
    ],
)
def test_bad_settings_are_refused(model, settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(model, **settings)


@pytest.mark.cpu_only
@pytest.mark.bundled_only  # MLX 0.31 has no buffer cache on a CPU.
def test_the_cache_stays_bounded_over_random_lengths(model):
    limit, cached = 1 << 18, []
    before = mx.set_cache_limit(1 << 30)
    mx.clear_cache()
    events = {"batchEnd": lambda event: cached.append(mx.get_cache_memory())}
    rows = make_rows(300, longest=48)
    make_trainer(model, rows, 1, cache_limit=limit, events=events).run()
    assert mx.set_cache_limit(before) == 1 << 30
    assert len(cached) == 300 and max(cached) <= 2 * limit


def test_handles_and_memory_stay_flat_with_unused_parameters(model):
    seen = []

    def sample(event):
        if event.step in (50, 499):
            mx.eval(*event.process.adapter.all_trainable_params())
            mx.synchronize()  # The update holds its buffers until it has run.
            seen.append((live_handles(), mx.get_active_memory()))

    scripted(model, [(1, 1, 1)], max_steps=500, events={"batchEnd": sample}).run()
    (early_handles, early_memory), (handles, memory) = seen
    assert handles <= early_handles and memory <= early_memory + 16384


@pytest.mark.usefixtures("layout")
def test_the_compiled_gradient_call_equals_the_plain_one(model):
    trainer = make_trainer(model, dropout=0.3, max_steps=1).run()
    objective = NextToken(trainer.adapter.model)
    micro_batches = [objective.prepare(make_rows(1), True)] * 2

    def summed(compiled):
        keys = iter([mx.random_key(1), mx.random_key(2)])
        gradients = Gradients(trainer.adapter, objective, compiled)
        totals, grads, wait = gradients.accumulate(micro_batches, keys.__next__)
        wait()
        return np.concatenate([[totals.sums["loss"]], *(g.numpy().ravel() for g in grads)])

    np.testing.assert_allclose(summed(True), summed(False), rtol=1e-4, atol=1e-5)


@pytest.mark.cpu_only  # A GPU traces the loss once, so its second pass does not call it.
@pytest.mark.parametrize("updates", [1, 2])
@pytest.mark.usefixtures("layout")
def test_a_step_whose_last_pass_raises_changes_nothing(model, updates):
    class Repeats(NextToken):
        passes = updates

    class FailsOnce(Repeats):
        failures = updates

        def loss(self, batch, extras):
            self.failures -= 1
            if self.failures == 0:
                raise KeyError("in the loss")
            return super().loss(batch, extras)

    trainer = make_trainer(model, objective=FailsOnce)
    before = trainer.adapter.all_trainable_params()
    with pytest.raises(KeyError, match="in the loss"):
        trainer.run()
    assert all(a is b for a, b in zip(before, trainer.adapter.all_trainable_params(), strict=True))
    expected = make_trainer(model, objective=Repeats).run()
    np.testing.assert_allclose(weights(trainer.resume()), weights(expected), atol=1e-5)
    assert trainer.report.updates == expected.report.updates


class Early(NextToken):
    is_independent = True


def test_a_batch_that_is_prepared_early_changes_nothing(model):
    def run(objective):
        order = []

        class Watched(objective):
            def prepare(self, items, training):
                order.append("prepare")
                return super().prepare(items, training)

        trainer = make_trainer(
            model,
            objective=Watched,
            dropout=0.2,
            epochs=2,
            gradient_accumulation_steps=2,
            events={"batchEnd": lambda _: order.append("end")},
        )
        return weights(trainer.run()), order

    (early, order), (usual, usual_order) = run(Early), run(NextToken)
    assert order.index("end") == usual_order.index("end") + 1
    assert sorted(order) == sorted(usual_order)
    np.testing.assert_allclose(early, usual, atol=1e-6)


def test_a_fault_in_the_next_batch_waits_for_its_own_step(model):
    rows = make_rows(3)
    rows[1].ids[1] = 10**6
    trainer = make_trainer(model, rows, 1, objective=Early, shuffle=False)
    with pytest.raises(IndexError, match="outside the vocabulary"):
        trainer.run()
    assert trainer.step == trainer.report.updates == 1


def test_a_fault_while_the_update_starts_leaves_its_step_counted(model, monkeypatch):
    unbroken, faults = make_trainer(model).run(), [MemoryError("full")]

    def start(*_):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(updater, "_start_update", start)
    trainer = make_trainer(model)
    with pytest.raises(MemoryError, match="full"):
        trainer.run()
    assert trainer.step == trainer.report.updates == 1
    np.testing.assert_allclose(weights(trainer.resume()), weights(unbroken), atol=1e-6)


def test_validating_after_a_run_leaves_the_cache_limit_alone(model, monkeypatch):
    trainer, measure = make_trainer(model, valid=[make_rows(2)]).run(), Gradients.measure
    monkeypatch.setattr(
        Gradients, "measure", lambda *call: (mx.set_cache_limit(2**35), measure(*call))[1]
    )
    usual = mx.set_cache_limit(1000)
    trainer.validate()
    assert mx.set_cache_limit(usual) == 1000
