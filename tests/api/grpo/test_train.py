import json
import math

import numpy as np
import pytest

from pymlxc.api.data import (
    ChatTemplateConfig,
    DataError,
    DatasetConfig,
    format_chat_messages,
    load_dataset,
)
from pymlxc.api.grpo import (
    GRPOConfig,
    GRPOEvalResult,
    GRPORewardError,
    GRPORollout,
    grpo_reward_exact_answer,
    load_grpo_checkpoint_metadata,
    mean_grpo_reward,
    new_grpo_runner,
    run_grpo_reasoning_training,
    train_grpo,
)
from pymlxc.api.models.lora_config import LoRAConfig
from pymlxc.cli.main import main
from pymlxc.model import load_model
from pymlxc.train.methods.grpo.sampler import Sampler
from pymlxc.train.methods.grpo.samples import read_prompts
from support.runs import logged
from support.tiny import edit_json, make_model

PROMPTS = [f"say {word}" for word in ("a", "bb", "ccc", "dd", "e", "ff")]
HELD_OUT = ["say g", "say hh", "say iii"]
ASK, GEMMA = [{"role": "user", "content": "a"}], ChatTemplateConfig(template="gemma")


def low_ids(context):
    """The share of tokens from the lowest quarter of the vocabulary, which chance gives 0.25."""
    return np.mean([3 <= token < 75 for token in context.rollout.token_ids])


def config(**changes):
    lora = LoRAConfig(target_keys=["v_proj", "down_proj"])
    defaults = {"reward_funcs": [low_ids], "max_tokens": 3, "batch_size": 2, "max_steps": 3}
    return GRPOConfig(**defaults | {"learning_rate": 0.02, "lora": lora} | changes)


def test_held_out_reward_rises(model):
    policy, settings = load_model(model), config(group_size=16, max_steps=25)
    before = mean_grpo_reward(policy, HELD_OUT, settings)
    result = train_grpo(policy, PROMPTS, settings, valid=HELD_OUT)
    assert mean_grpo_reward(policy, HELD_OUT, settings) > before + 0.3
    greedy = mean_grpo_reward(policy, HELD_OUT, settings, greedy=True)
    assert result.evaluations == [GRPOEvalResult(25, 9, "validation", pytest.approx(greedy))]


def test_the_first_step_has_no_kl_and_the_log_agrees_with_the_rollouts(model, tmp_path):
    result = train_grpo(load_model(model), PROMPTS, config(checkpoint_dir=tmp_path))
    first, _, last = logged(tmp_path)
    assert first["kl"] == pytest.approx(0, abs=1e-6) and first["grad_norm"] > 0
    groups = result.updates[-2:]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    tokens = sum(len(rollout.token_ids) for rollout in rollouts)
    assert last["kl"] == pytest.approx(sum(r.kl for r in rollouts) / tokens, rel=1e-4)
    assert last["kl"] > 1e-4
    assert last["reward"] == pytest.approx(np.mean([r.reward for r in rollouts]))
    assert last["completion_length"] == tokens / 8
    assert last["tied_share"] == np.mean([group.reward_std == 0 for group in groups])
    assert (result.metrics.samples, result.metrics.rollouts) == (6, 24)


def test_tied_groups_teach_nothing(model):
    with pytest.warns(RuntimeWarning, match="taught nothing"):
        result = train_grpo(load_model(model), PROMPTS, config(reward_funcs=[lambda c: 1]))
    assert result.metrics.tied_share == 1 and result.run.history[0].grad_norm == 0


def test_the_kl_penalty_holds_the_policy_near_the_base(model):
    free, held = (
        train_grpo(
            load_model(model), PROMPTS, config(max_steps=8, kl_coefficient=beta), learning_rate=3e-3
        )
        for beta in (0, 20)
    )
    assert held.run.last_metrics["kl"] < free.run.last_metrics["kl"] / 2


def test_accumulation_and_checkpointing_change_no_gradient(model):
    def gradient_norm(**changes):
        runner = new_grpo_runner(load_model(model))
        runner.rollout = lambda request: [
            GRPORollout(token_ids=[10 + 90 * n] * len(request.sample.prompt)) for n in range(2)
        ]
        settings = config(group_size=2, max_steps=1, shuffle=False, **changes)
        return run_grpo_reasoning_training(runner, PROMPTS, settings).run.history[0].grad_norm

    lean = gradient_norm(batch_size=1, gradient_accumulation_steps=2, gradient_checkpointing=True)
    assert lean == pytest.approx(gradient_norm(), rel=1e-5) and lean > 0


def test_repeated_updates_are_clipped(model):
    result = train_grpo(load_model(model), PROMPTS, config(updates_per_step=3, max_steps=1))
    assert result.run.updates == 3 and result.run.last_metrics["clipped_share"] > 0


@pytest.mark.cpu_only
@pytest.mark.parametrize("outcome", [lambda: 1 / 0, lambda: math.nan, lambda: None])
def test_a_bad_reward_names_the_sample_and_the_run_resumes_exactly(model, tmp_path, outcome):
    broken = True

    def reward(context):
        return outcome() if broken and context.sample.prompt == "say e" else low_ids(context)

    def run(folder, **changes):
        settings = config(reward_funcs=[reward], shuffle=False, checkpoint_every=1, **changes)
        return train_grpo(load_model(model), PROMPTS, settings, checkpoint_dir=tmp_path / folder)

    with pytest.raises(GRPORewardError, match=r"completion 1 of row 5 \('say e'\)"):
        run("broken")
    assert load_grpo_checkpoint_metadata(tmp_path / "broken" / "step-000002").rollouts == 16
    broken = False
    with pytest.raises(ValueError, match="temperature was 1"):
        run("broken", resume=True, temperature=0.5)
    assert run("broken", resume=True).resumed_from.step == 2
    run("whole")
    resumed, whole = (tmp_path / name / "adapter.safetensors" for name in ("broken", "whole"))
    assert resumed.read_bytes() == whole.read_bytes()


def test_a_ready_runner_takes_callbacks(model, tmp_path):
    runner, seen = new_grpo_runner(load_model(model)), []
    runner.rollout = lambda request: [GRPORollout(token_ids=[10 + 90 * n]) for n in range(2)]
    runner.apply_update = seen.append
    runner.evaluate = lambda context: GRPOEvalResult(name="own")
    runner.save_checkpoint = lambda context: seen.append(context.metadata.step)
    settings = config(group_size=2, eval_every=3, batch_size=1, checkpoint_dir=tmp_path)
    result = run_grpo_reasoning_training(runner, PROMPTS[:1], settings)
    first, _, last, saved_step = seen
    assert last.rollouts[0].log_prob > first.rollouts[0].log_prob
    assert last.rollouts[1].log_prob < first.rollouts[1].log_prob
    assert last.rollouts[0].reference_log_prob == pytest.approx(first.rollouts[0].log_prob)
    assert saved_step == 3 and result.evaluations == [GRPOEvalResult(3, 3, "own")]


def test_token_ids_need_no_tokenizer(tmp_path):
    policy = load_model(make_model(tmp_path, tokenizer=False))
    result = train_grpo(policy, [{"input_ids": [5, 6]}], config(max_steps=1))
    assert result.run.history[0].grad_norm > 0


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"group_size": 1}, ValueError, "at least 2"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"reward_weights": [1, 2]}, ValueError, "2 reward_weights for 1"),
        ({"reward_funcs": []}, DataError, "row 1 has no expected answer"),
        ({"reward_funcs": [low_ids, grpo_reward_exact_answer()]}, DataError, "no expected answer"),
        ({"max_tokens": 10**6}, DataError, "row 1: .* do not fit"),
    ],
)
def test_a_run_that_could_not_learn_is_refused(model, changes, kind, message):
    with pytest.raises(kind, match=message):
        train_grpo(load_model(model), PROMPTS, config(**changes))


@pytest.fixture
def command(model, tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer,bonus\n1+1,2,3\n2+2,4,3\n")
    (tmp_path / "mine.py").write_text(
        "def bonus(context):\n"
        "    print('noise')\n"
        "    return float(context.sample.meta['bonus']) + context.index\n"
    )
    paths = {"--model": model, "--data": tmp_path / "rows.csv", "--out": tmp_path / "out"}
    return [
        "grpo",
        *(f"{flag}={path}" for flag, path in paths.items()),
        "--max-tokens=2",
        "--quiet",
    ]


def test_the_command_trains_with_a_reward_from_a_file(command, model, tmp_path, capsys):
    rewards = [f"--reward={tmp_path}/mine.py:bonus", "--reward=exact_answer"]
    weights = ["--reward-weight=2", "--reward-weight=0"]
    assert main([*command, *rewards, *weights, "--as-chat", "--steps=2", "--json"]) == 0
    values = json.loads(capsys.readouterr().out)
    assert (values["steps"], values["reward"], values["tied_share"]) == (2, 9, 0)
    assert load_model(model, adapter_path=tmp_path / "out").adapter().rank == 8


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("exact", "exact_answer, contains_answer or file.py:function"),
        ("{}/absent.py:f", "does not exist"),
        ("{}/mine.py:bonsu", "it has bonus"),
    ],
)
def test_the_command_explains_a_mistyped_reward(command, tmp_path, capsys, reward, message):
    assert main([*command, "--reward", reward.format(tmp_path)]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_held_out_rows_without_answers_are_refused_and_not_scored_zero(model):
    settings, rows = config(reward_funcs=[]), [{"prompt": "1 + 1", "answer": 2}]
    with pytest.raises(DataError, match="no expected answer"):
        train_grpo(load_model(model), rows, settings, valid=HELD_OUT)
    with pytest.raises(DataError, match="no expected answer"):
        mean_grpo_reward(load_model(model), HELD_OUT, settings)


def test_a_run_is_not_resumed_with_another_template_or_by_another_method(tmp_path):
    folder = make_model(tmp_path / "model")
    settings = config(checkpoint_dir=tmp_path / "run", max_steps=1, chat=True)
    train_grpo(load_model(folder), PROMPTS, settings)
    with pytest.raises(ValueError, match=r"it is a run of GRPO, not of supervised fine-tuning$"):
        load_model(folder).train_sft([{"text": "ab"}], checkpoint_dir=tmp_path / "run", resume=True)
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    with pytest.raises(ValueError, match=r": the tokenizer or its chat template changed$"):
        train_grpo(load_model(folder), PROMPTS, settings, resume=True)


@pytest.mark.parametrize(
    ("row", "chat"), [({"messages": ASK}, False), ({"prompt": "a", "response": "b"}, True)]
)
def test_a_forced_chat_format_is_the_one_that_the_model_is_asked_in(model, row, chat):
    rows = load_dataset([row], DatasetConfig(GEMMA))
    decoder = load_model(model).internal()
    (prompt,) = map(Sampler(decoder, config(chat=chat)).encode, read_prompts(rows))
    assert decoder.tokenizer().decode(prompt.ids, False) == format_chat_messages(ASK, GEMMA)


def test_an_adapter_keeps_the_forced_chat_format(model, tmp_path):
    rows = load_dataset([{"messages": ASK}], DatasetConfig(GEMMA))
    train_grpo(load_model(model), rows, config(max_steps=1, checkpoint_dir=tmp_path))
    tokenizer = load_model(model, adapter_path=tmp_path).internal().tokenizer()
    assert tokenizer.render_prompt(ASK) == format_chat_messages(ASK, GEMMA)
