import json
import math

import numpy as np
import pytest

import pymlxc as mlx
from pymlxc.cli.main import main
from pymlxc.models.decoder import Decoder
from support.chats import write_jsonl
from support.methods import pairs

RUN = {"batch_size": 2, "learning_rate": 5e-3}
TRAINERS = {"dpo": mlx.train_dpo, "kto": mlx.train_kto}


def log_prob(decoder, prompt, reply):
    logits = decoder.forward(mlx.array([prompt + reply])).numpy()[0].astype(np.float64)
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    return log_probs[np.arange(len(reply)) + len(prompt) - 1, reply].sum()


def gaps(model, rows):
    decoder = model.internal()
    both = [
        [log_prob(decoder, r["prompt_ids"], r[f"{side}_ids"]) for side in ("chosen", "rejected")]
        for r in rows
    ]
    return np.subtract(*np.transpose(both))


@pytest.mark.usefixtures("layout")
def test_held_out_figures_are_numpys(model):
    rows = pairs(12)
    before = gaps(model, rows[8:])
    result = mlx.train_dpo(model, rows[:8], valid=rows[8:], epochs=3, beta=0.3, **RUN)
    margins = 0.3 * (gaps(model, rows[8:]) - before)
    assert result.losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert result.metrics["eval_loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), abs=1e-4)
    assert result.metrics["eval_rewards/margins"] == pytest.approx(margins.mean(), abs=1e-4)
    assert result.metrics["eval_rewards/accuracies"] == (margins > 0).mean() > 0.5


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "start"), [("dpo", "new"), ("dpo", "tuned"), ("dpo", "full"), ("kto", "new")]
)
def test_a_resume_in_a_later_epoch_is_exact(pack, tmp_path, name, start):
    if start == "tuned":
        mlx.load_model(pack()).train_sft(
            [{"input_ids": [5, 6, 7]}], learning_rate=0.05, save_path=tmp_path / "sft"
        )

    def train(**keywords):
        model = mlx.load_model(pack(), adapter_path=tmp_path / "sft" if start == "tuned" else "")
        more = {"method": "full"} if start == "full" else {}
        return TRAINERS[name](model, pairs(4), epochs=4, **RUN, **more, **keywords)

    whole = train()
    # The reference is the model as it was at the start, tuned or not.
    assert whole.losses[0] == pytest.approx(math.log(2) if name == "dpo" else 0.5, abs=1e-5)
    pause = {"batchEnd": lambda event: event.step == 4 and event.process.stop()}
    assert train(checkpoint_dir=tmp_path / "run", events=pause).stopped
    assert train(checkpoint_dir=tmp_path / "run", resume=True).losses == whole.losses[5:]
    with pytest.raises(ValueError, match=r"beta was 0\.1"):
        train(checkpoint_dir=tmp_path / "run", resume=True, beta=0.2)


def test_the_reference_scores_each_pair_once_and_a_prompt_is_computed_once(model, monkeypatch):
    scored, original = [], Decoder.row_log_probs

    def counting(self, batch, count):
        scored.append(count)
        assert self.layout.pads or batch.distinct.size < batch.tokens.size
        return original(self, batch, count)

    monkeypatch.setattr(Decoder, "row_log_probs", counting)
    mlx.train_dpo(model, pairs(6), epochs=3, **RUN)
    assert sum(scored) == 12
    mlx.train_dpo(model, pairs(6), loss="simpo", **RUN)
    assert sum(scored) == 12


def test_packing_accumulation_and_recomputing_change_nothing(pack):
    def losses(**settings):
        model = mlx.load_model(pack())
        return mlx.train_dpo(model, pairs(4), epochs=3, learning_rate=1e-3, **settings).losses

    whole = pytest.approx(losses(batch_size=4), abs=1e-5)
    assert losses(batch_size=1, gradient_accumulation_steps=4, gradient_checkpointing=True) == whole
    assert losses(batch_size=4, sequence_packing=True, max_seq_len=40) == whole


def test_a_four_bit_base_learns(pack, tmp_path):
    mlx.quantize_model_pack(model_path=pack(), output_path=tmp_path / "q", group_size=32)
    result = mlx.train_kto(mlx.load_model(tmp_path / "q"), pairs(6), valid=0.3, epochs=4, **RUN)
    assert result.metrics["eval_rewards/chosen"] > result.metrics["eval_rewards/rejected"]
    assert result.run.samples == 4 * 8  # both replies of a pair are held out together


def test_kto_reports_that_all_labels_are_the_same(model):
    rows = [{"input_ids": [5, 6, last], "label": False} for last in (7, 8)]
    with pytest.warns(mlx.DataWarning, match="every reply in .* is bad"):
        metrics = mlx.train_kto(model, rows).metrics
    assert math.isnan(metrics["logps/chosen"]) and type(metrics["entropy"]) is float


def test_kto_leaves_out_a_pair_of_equal_replies(model):
    rows = [{"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [last]} for last in (6, 7)]
    with pytest.warns(mlx.DataWarning, match="two replies are equal"):
        result = mlx.train_kto(model, rows)
    assert (result.data.equal, result.run.samples) == (1, 2)


def test_a_first_token_that_nothing_predicts_is_reported(model):
    with pytest.warns(mlx.DataWarning, match="first token of each reply is not scored"):
        mlx.train_dpo(model, [{"chosen_ids": [6, 8], "rejected_ids": [7, 8]}])


def test_a_loss_of_ones_own(pack):
    def hinge(chosen, rejected):
        ratios = [side.log_probs - side.reference_log_probs for side in (chosen, rejected)]
        return mlx.maximum(1 - 0.1 * (ratios[0] - ratios[1]), 0.0)

    own, named = (
        mlx.train_dpo(mlx.load_model(pack()), pairs(), loss=loss, **RUN)
        for loss in (hinge, "hinge")
    )
    assert own.losses == pytest.approx(named.losses, abs=1e-6) and len(set(own.losses)) > 1


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dpo", {"label_smoothing": 0.1}, "only with the loss robust or simpo"),
        ("dpo", {"loss": "robust", "label_smoothing": 0.5}, "below 0.5"),
        ("dpo", {"simpo_gamma": 1.0}, "only with the loss simpo"),
        ("dpo", {"loss": "kto"}, "one of sigmoid"),
        ("kto", {"batch_size": 1}, "at least 2"),
        ("kto", {"batch_size": 1, "sequence_packing": True}, "at least 2"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(model, name, settings, message):
    with pytest.raises(ValueError, match=message):
        TRAINERS[name](model, pairs(), **settings)


@pytest.mark.parametrize("line", ["dpo --loss orpo", "kto --undesirable-weight 3"])
def test_the_commands_equal_the_library(pack, tmp_path, capsys, line):
    write_jsonl(tmp_path / "rows.jsonl", pairs())
    files = f"--model {pack()} --data {tmp_path}/rows.jsonl --out {tmp_path}/run"
    assert main(f"{line} {files} --valid 0.3 --json --quiet".split()) == 0
    found = json.loads(capsys.readouterr().out)
    own = {"loss": "orpo"} if line.startswith("dpo") else {"undesirable_weight": 3}
    settings = {"valid": 0.3, "batch_size": 4, "learning_rate": 2e-5, "max_grad_norm": 1, **own}
    metrics = TRAINERS[line[:3]](mlx.load_model(pack()), pairs(), **settings).metrics
    assert found["valid_loss"] == pytest.approx(metrics["eval_loss"], abs=1e-6)
    assert found["logps/chosen"] == pytest.approx(metrics["logps/chosen"])
    assert mlx.load_model(pack(), adapter_path=tmp_path / "run").adapter().rank == 8
