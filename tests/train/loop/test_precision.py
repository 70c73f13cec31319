import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.api.models.loading import load_internal
from pymlxc.core.kernels import cpu
from pymlxc.train.loop import precision
from pymlxc.train.loop.resume import STATE_KIND
from pymlxc.train.loop.statefile import read_state, write_state
from support.runs import make_rows, make_trainer
from support.tiny import make_model

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(not cpu.in_use(), reason="the CPU kernels are absent or off"),
]


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("narrow"), dtype="bfloat16", tokenizer=False)


@pytest.fixture(autouse=True)
def a_cpu_with_bfloat16(monkeypatch):
    monkeypatch.setattr(cpu, "fastest_precision", lambda: "bfloat16")


def train(model, steps=2, **settings):
    trainer = make_trainer(model, make_rows(8, longest=30), 4, max_steps=steps, **settings).run()
    trained = np.concatenate([array.numpy().ravel() for array in trainer.trainable.values()])
    return trainer.report, trained.tobytes()


def test_auto_takes_bfloat16_only_for_narrow_weights_on_a_cpu_that_has_it(
    model, narrow_model, monkeypatch
):
    (wide, wide_weights), (auto, auto_weights) = (
        train(narrow_model, precision=name) for name in ("float32", "auto")
    )
    assert (wide.precision, auto.precision) == ("float32", "bfloat16")
    assert auto_weights != wide_weights
    assert auto.last_loss == pytest.approx(wide.last_loss, rel=1e-2)
    assert train(model)[1] == train(model, precision="float32")[1]
    monkeypatch.setattr(cpu, "fastest_precision", lambda: "float32")
    assert train(narrow_model)[1] == wide_weights
    assert train(narrow_model, precision="bfloat16")[1] == auto_weights


@pytest.mark.parametrize(("first", "other"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_resume_keeps_its_precision_on_any_cpu(narrow_model, tmp_path, monkeypatch, first, other):
    train(narrow_model, 1, precision=first, checkpoint_dir=tmp_path)
    monkeypatch.setattr(cpu, "fastest_precision", lambda: other)
    with pytest.raises(ValueError, match=f"precision was '{first}' and is now '{other}'"):
        train(narrow_model, precision=other, checkpoint_dir=tmp_path, resume=True)
    resumed = train(narrow_model, checkpoint_dir=tmp_path, resume=True)
    assert resumed[1] == train(narrow_model, precision=first)[1]


def test_a_checkpoint_that_names_no_precision_resumes_in_float32(narrow_model, tmp_path):
    report, _ = train(narrow_model, 1, precision="float32", checkpoint_dir=tmp_path)
    (path,) = report.last_checkpoint.glob("*state*")
    state = read_state(path, STATE_KIND)
    del state.values["report"]["precision"]
    write_state(path, STATE_KIND, state)
    resumed = train(narrow_model, checkpoint_dir=tmp_path, resume=True)
    assert resumed[1] == train(narrow_model, precision="float32")[1]


def test_a_float32_teacher_keeps_its_arithmetic(model, narrow_model):
    for folder, is_kept in ((model, True), (narrow_model, False)):
        teacher, tokens = load_internal(folder), mx.arange(20).reshape(1, 20)
        with mx.cpu_precision("bfloat16"), precision.as_teacher(teacher):
            logits = teacher.forward(tokens).numpy()
        assert np.array_equal(logits, teacher.forward(tokens).numpy()) == is_kept


def test_a_precision_that_cannot_apply_is_refused(model, monkeypatch):
    with pytest.raises(ValueError, match="precision"):
        train(model, precision="float16")
    with pytest.raises(ValueError, match="float32, bfloat16 or int8"), mx.cpu_precision("auto"):
        pass
    monkeypatch.setattr(cpu, "in_use", lambda: False)
    with pytest.raises(ValueError, match="needs the CPU kernels"):
        train(model, precision="bfloat16")
    decoder = load_internal(model)
    decoder.device = mx.DEVICE_GPU
    with pytest.raises(ValueError, match="is for a CPU"):
        precision.precision_for("float32", decoder, None)
