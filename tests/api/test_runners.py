"""What the callbacks of each kind of run are told, and what its result then counts."""

import threading
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from tokenizers import Tokenizer, processors

import pymlxc as mlx
from support import runs, tiny
from support.chats import write_jsonl

# A run reads the first three, which have 2, 3 and 4 targets, and stops in its third epoch.
ROWS = [[3, 4, 5], [6, 7, 8, 9], [10, 11, 12, 13, 14], [15, 16]]
STEPS = [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2), (7, 3)]
TOKENS = [2, 3, 4, 2, 3, 4, 2]
SMALL, LARGE = mlx.ModelInfo("small"), mlx.ModelInfo("large")
PARTS = ("kl", "soft_cross_entropy", "teacher_entropy")


def rollout(request):
    return [
        mlx.GRPORollout(token_ids=[5 + n], log_prob=-1.0 - n) for n in range(request.group_size)
    ]


def distillation(pack, trains):
    if trains:
        runner = mlx.new_model_distill_runner(mlx.load_model(pack("qwen2")), mlx.load_model(pack()))
    else:
        runner = mlx.DistillRunner(
            teacher_info=lambda: LARGE,
            student_info=lambda: SMALL,
            build_batches=lambda rows, config: mlx.build_dataset_batches(None, rows, config),
            teacher_logits=lambda batch: [[[0.0, token / 9] for token in batch.sft.targets[0]]],
            student_logits=lambda batch, taught: np.zeros_like(taught),
            teacher_cache=mlx.new_memory_distill_logit_cache(),
        )
    return runner, lambda **more: mlx.run_distillation(runner, ROWS, temperature=2.0, **more)


def grpo(pack, trains):
    if trains:
        runner = mlx.GRPORunner(policy=mlx.load_model(pack()))
    else:
        runner = mlx.GRPORunner(lambda: SMALL, reference_log_prob=lambda *_: -2.5)
    runner.rollout = rollout
    settings = {"group_size": 2, "batch_size": 1, "kl_coefficient": 0.25}
    settings["reward_funcs"] = [lambda context: 1 + 4 * context.index]
    prompts = ["a", "b", "c", "d"]
    return runner, lambda **more: mlx.run_grpo_reasoning_training(
        runner, prompts, **settings | more
    )


def fine_tuning(pack, trains):
    return None, lambda max_samples, **more: mlx.train_sft(
        mlx.load_model(pack()), ROWS[:max_samples], **more
    )


def record(runner, name, returns=None):
    """Keeps all that a runner's callback is given."""
    calls = []
    returns = returns or (lambda given: None)
    setattr(runner, name, lambda given: calls.append(given) or returns(given))
    return calls


def places(records):
    return [(each.step, each.epoch) for each in records]


def seven_steps(run, folder, **more):
    """The result, once what is common to all methods has been checked."""
    probe = mlx.ProbeRecorder()
    settings = {"max_samples": 3, "max_steps": 7, "shuffle": False, "learning_rate": 0.01}
    result = run(checkpoint_dir=folder, checkpoint_every=5, probe_sink=probe, **settings | more)
    events = [event.training for event in probe.events()]
    assert places(events) == STEPS
    assert {event.learning_rate for event in events} == {0.01}
    assert places(result.checkpoint_metadata)[0] == (5, 2)
    assert result.checkpoint_metadata[0].loss == pytest.approx(events[4].loss)
    assert (
        result.checkpoints[0] == result.checkpoint_metadata[0].path == str(folder / "step-000005")
    )
    return result, events


@pytest.mark.parametrize("trains", [False, True])
def test_distillation(pack, tmp_path, trains):
    runner, run = distillation(pack, trains)
    saves = record(runner, "save_checkpoint")
    evaluations = record(runner, "evaluate", lambda given: mlx.DistillEvalResult())
    result, events = seven_steps(run, tmp_path, eval_every=4)
    names = ("qwen2", "llama") if trains else ("large", "small")
    for each in (result, *evaluations):
        assert (each.teacher.architecture, each.student.architecture) == names
        assert each.config.temperature == each.metrics.temperature == 2
    assert places(evaluations) == places(result.evaluations) == [(4, 2)]
    assert evaluations[0].metrics.steps == 4
    assert (saves[0].batch.step, saves[0].batch.epoch, saves[0].batch.temperature) == (5, 2, 2)
    assert (saves[0].loss, saves[0].metadata) == (result.losses[4], result.checkpoint_metadata[0])

    assert [(each.tokens, each.temperature, each.kind) for each in result.losses] == [
        (count, 2, "kl") for count in TOKENS
    ]
    for loss, event in zip(result.losses, events, strict=True):
        assert loss.kl == pytest.approx(loss.soft_cross_entropy - loss.teacher_entropy, abs=1e-5)
        assert loss.value == event.loss == pytest.approx(loss.kl * (4 if trains else 1), abs=1e-5)
    means = {
        name: np.average([getattr(loss, part) for loss in result.losses], weights=TOKENS)
        for name, part in {"loss": "value", **{name: name for name in PARTS}}.items()
    }
    assert vars(result.metrics) == pytest.approx(
        means
        | {"steps": 7, "epochs": 3, "samples": 7, "batches": 7, "tokens": 20, "temperature": 2}
        | {"last_loss": events[-1].loss, "checkpoint_count": 1, "evaluation_count": 1}
        | {"teacher_cache_hits": 4, "teacher_cache_misses": 3}
    )
    assert result.duration > 0


@pytest.mark.parametrize("trains", [False, True])
def test_grpo(pack, tmp_path, trains):
    runner, run = grpo(pack, trains)
    requests, applied = record(runner, "rollout", rollout), record(runner, "apply_update")
    saves = record(runner, "save_checkpoint")
    evaluations = record(runner, "evaluate", lambda given: mlx.GRPOEvalResult())
    result, events = seven_steps(run, tmp_path, eval_every=4)
    assert places(requests) == places(applied) == places(result.updates) == STEPS
    assert "".join(request.sample.prompt for request in requests) == "abcabca"
    assert {(each.group_size, each.config.kl_coefficient) for each in requests} == {(2, 0.25)}
    assert places(evaluations) == places(result.evaluations) == [(4, 2)]
    for each in (result, *evaluations):
        assert each.policy.architecture == ("llama" if trains else "small")
        assert each.config.kl_coefficient == each.metrics.kl_coefficient == 0.25

    saved, update = result.checkpoint_metadata[0], result.updates[4]
    assert (saves[0].update, saves[0].metadata) == (update, saved)
    assert (saved.samples, saved.rollouts, saved.reward_mean, saved.reward_std) == (5, 10, 3, 2)
    assert saved.kl_mean == pytest.approx(update.kl_mean) != 0
    assert vars(result.metrics) == pytest.approx(
        {"steps": 7, "epochs": 3, "samples": 7, "rollouts": 14, "kl_coefficient": 0.25}
        | {"reward_mean": 3, "reward_std": 2, "completion_length": 1, "tied_share": 0}
        | {"kl_mean": fmean(update.kl_mean for update in result.updates)}
        | {"loss": fmean(event.loss for event in events), "last_loss": events[-1].loss}
        | {"checkpoint_count": 1, "evaluation_count": 1}
    )
    assert result.duration > 0


def test_fine_tuning(pack, tmp_path):
    _, run = fine_tuning(pack, True)
    result, events = seven_steps(run, tmp_path)
    assert (result.steps, result.optimizer_steps, result.epochs, result.samples) == (7, 7, 3, 7)
    assert result.losses == [event.loss for event in events]
    assert (result.last_loss, Path(result.adapter_path)) == (events[-1].loss, tmp_path)


@pytest.mark.parametrize(
    ("method", "trains"),
    [(fine_tuning, True), (distillation, True), (distillation, False), (grpo, True), (grpo, False)],
)
def test_a_handler_can_cancel_a_run_which_shows_progress_and_resumes(
    pack, tmp_path, capsys, method, trains
):
    cancel, settings = threading.Event(), {"max_samples": 3, "checkpoint_dir": tmp_path}
    events = {"batchEnd": lambda event: event.step == 1 and cancel.set()}
    with pytest.raises(mlx.Cancelled):
        method(pack, trains)[1](events=events, cancel=cancel, progress=True, **settings)
    assert "loss" in capsys.readouterr().err

    resumed = method(pack, trains)[1](resume=True, **settings)
    assert places([resumed.resumed_from]) == [(2, 1)]
    counts = resumed if method is fine_tuning else resumed.metrics
    assert (counts.steps, counts.epochs, counts.samples, resumed.stopped) == (3, 1, 3, False)


def test_an_evaluation_tells_its_probes_and_its_report_the_same():
    contexts, adapter = [], mlx.LoRAAdapterInfo(name="tuned")
    runner = mlx.EvalRunner(
        info=lambda: SMALL,
        load_adapter={"path": adapter}.get,
        build_batches=lambda rows, config: mlx.build_dataset_batches(None, rows, config),
        evaluate_batch=lambda batch: mlx.EvalBatchMetrics(loss=2.0),
    )
    probes = [
        mlx.EvalQualityProbe(
            "a", lambda given: contexts.append(given) or mlx.EvalQualityCheck("b")
        ),
        mlx.EvalQualityProbe("empty"),
    ]
    config = mlx.EvalConfig(mlx.DatasetBatchConfig(2), "path", 3, probes)
    report = mlx.run_dataset_eval(runner, ROWS, config)
    for each in (report, *contexts):
        assert (each.config, each.adapter) == (config, adapter)
        assert each.model_info == mlx.ModelInfo("small", adapter=adapter)
        assert each.metrics == mlx.EvalMetrics(3, 2, 9, 2.0, pytest.approx(np.e**2))
    assert (len(contexts[0].samples), report.data.target_tokens) == (3, 9)
    named, empty = report.quality.checks[-2:]
    assert (named.name, empty.name, empty.pass_) == ("b", "empty", False)
    assert report.quality.checks[0].pass_ is True
    assert "no check" in empty.detail and report.duration > 0


def test_an_evaluation_reads_a_folders_valid_file_and_names_the_models_adapter(model, tmp_path):
    for split, row in [("train", ROWS[0]), ("valid", ROWS[2])]:
        write_jsonl(tmp_path / f"{split}.jsonl", [{"input_ids": row}])
    mlx.new_lora(model, mlx.LoRAConfig(rank=3))
    report = mlx.run_model_eval(model, tmp_path)
    assert (report.metrics.tokens, report.adapter.rank) == (4, 3)


@pytest.mark.parametrize(
    ("method", "outcome"), [(distillation, mlx.DistillEvalResult), (grpo, mlx.GRPOEvalResult)]
)
def test_an_evaluation_keeps_a_step_and_epoch_of_its_own(pack, method, outcome):
    runner, run = method(pack, False)
    runner.evaluate = lambda given: outcome(20, 30)
    assert places(run(max_steps=1, eval_every=1).evaluations) == [(20, 30)]


def test_distillation_resumes_from_the_counts_in_go_mlxs_checkpoint(pack, tmp_path):
    saved = mlx.DistillCheckpointMetadata(step=4, epoch=2, samples=50)
    mlx.save_distill_checkpoint_metadata(tmp_path, saved)
    metrics = distillation(pack, False)[1](resume_path=tmp_path, max_steps=4).metrics
    assert (metrics.steps, metrics.epochs, metrics.samples, metrics.batches) == (4, 2, 50, 4)


def test_distillation_cuts_rows_to_the_teachers_context(model, tmp_path):
    teacher = mlx.load_model(tiny.make_model(tmp_path, max_position_embeddings=3))
    with pytest.warns(mlx.DataWarning, match="limit of 3 tokens"):
        mlx.run_distillation(mlx.new_model_distill_runner(teacher, model), ROWS)


def test_a_model_runner_offers_the_models_tokenizer(model):
    assert mlx.new_grpo_runner(model).tokenizer().encode("hi") == model.tokenizer().encode("hi")


def test_a_trainer_of_ones_own_objective_shows_progress_and_can_be_cancelled(pack, capsys):
    runs.make_trainer(pack(), max_steps=1, progress=True).run()
    assert "loss" in capsys.readouterr().err
    (cancel := threading.Event()).set()
    with pytest.raises(mlx.Cancelled):
        runs.make_trainer(pack(), cancel=cancel).run()


def test_a_batch_states_the_length_of_each_row():
    (batch,) = mlx.build_dataset_batches(None, ROWS, mlx.DatasetBatchConfig(4))
    assert batch.batch.length == [2, 3, 4, 1]


def test_an_eval_prompt_gets_one_bos_whether_or_not_it_has_one(tmp_path):
    bos, file = "<|im_start|>", str(tiny.make_model(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, 1)])
    tokenizer.save(file)
    settings = {"eval_prompts": ["hi", bos + "hi"], "eval_every": 1, "eval_max_tokens": 8}
    bare, marked = mlx.load_model(tmp_path).train_sft(ROWS, max_steps=1, **settings).evaluations
    assert bare.text == marked.text != ""


def test_the_lora_configs_probe_serves_a_run_that_has_none(model):
    probe = mlx.ProbeRecorder()
    model.train_sft(ROWS, max_steps=2, lora=mlx.LoRAConfig(probe_sink=probe))
    assert [event.step for event in probe.events()] == [1, 2]


def test_a_models_eval_runner_groups_rows_by_length_only_if_it_pads(model, layout):
    runner, rows = mlx.new_model_eval_runner(model), [ROWS[n] for n in (2, 3, 1, 0)]
    batches = runner.build_batches(rows, mlx.DatasetBatchConfig(2))
    pairs = sorted(sorted(batch.batch.length) for batch in batches)
    assert pairs == ([[1, 2], [3, 4]] if layout.pads else [[1, 4], [2, 3]])
    masked = mlx.SFTBatch(mlx.Batch([[3, 4]], [2], [[0.0, 0.0]]), [[4, 5]])
    assert runner.evaluate_batch(masked) == mlx.EvalBatchMetrics(samples=1)


def test_a_checkpoint_saved_before_any_new_step_describes_the_resumed_one(pack, tmp_path):
    grpo(pack, True)[1](max_steps=2, checkpoint_dir=tmp_path / "old")
    runner, run = grpo(pack, True)
    saves = record(runner, "save_checkpoint")
    run(max_steps=2, resume_path=tmp_path / "old", checkpoint_dir=tmp_path / "new")
    assert [(each.update.step, each.update.reward_mean) for each in saves] == [(2, 3)]


@pytest.mark.parametrize("setting", [{"hard_label_weight": 0.5}, {"teacher_top_k": 2}])
def test_callbacks_refuse_a_setting_that_only_a_model_runner_acts_on(pack, setting):
    with pytest.raises(ValueError, match="need new_model_distill_runner"):
        distillation(pack, False)[1](**setting)


def test_distillation_is_cancelled_before_it_reaches_a_bad_row(pack):
    (cancel := threading.Event()).set()
    with pytest.raises(mlx.Cancelled):
        mlx.run_distillation(distillation(pack, True)[0], [[3, tiny.VOCAB_SIZE]], cancel=cancel)


def test_a_text_or_a_response_counts_as_an_answer(model):
    samples = [mlx.SFTSample(text="some text"), mlx.SFTSample("a prompt", "a response")]
    checks = {check.name: check for check in mlx.run_model_eval(model, samples).quality.checks}
    assert checks["response_coverage"].detail == "2/2"


def test_the_mean_reward_is_that_of_a_folders_valid_file(model, tmp_path):
    for split, prompt in [("train", "a"), ("valid", "abc")]:
        write_jsonl(tmp_path / f"{split}.jsonl", [{"prompt": prompt}])
    rewards = [lambda context: len(context.sample.prompt)]
    assert mlx.mean_grpo_reward(model, tmp_path, reward_funcs=rewards, max_tokens=1) == 3


@pytest.mark.filterwarnings("ignore")
def test_a_skipped_step_is_no_optimizer_step(model):
    overflowing = mlx.SFTSample(ids=ROWS[0], weights=[0, 1e38, 1e38])
    result = model.train_sft([mlx.SFTSample(ids=ROWS[1]), overflowing], shuffle=False)
    assert (result.steps, result.optimizer_steps) == (2, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", [distillation, grpo])
def test_callbacks_prune_checkpoints_and_report_the_rate(pack, tmp_path, method):
    probe = mlx.ProbeRecorder()
    method(pack, False)[1](
        checkpoint_dir=tmp_path,
        checkpoint_every=1,
        keep_checkpoints=2,
        adamw=mlx.AdamWConfig(3e-4),
        lora=mlx.LoRAConfig(probe_sink=probe),
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000003", "step-000004"]
    assert [event.training.learning_rate for event in probe.events()] == [3e-4] * 4


UNAPPLIED = [
    {"keep_best": True, "patience": 2},
    {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "max_skipped_steps": 1},
    {"schedule": "step", "decay_steps": 2, "decay_factor": 0.1, "final_lr_ratio": 0.1},
    {"warmup_steps": 2, "warmup_start": 0.5, "max_grad_norm": 1.0, "bias_correction": False},
    {"precision": "float32", "cache_limit": 1, "distributed": "ring", "distributed_timeout": 1.0},
    {"checkpoint_every": 1, "keep_checkpoints": 1},
    {"project_name": "a", "run_name": "b"},
    {"eval_every": 1},
    {"lora": mlx.LoRAConfig(rank=3)},
]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, each) for method in (distillation, grpo) for each in UNAPPLIED),
        (distillation, {"seed": 1, "teacher_cache_bytes": 1}),
        (grpo, {"batch_size": 2, "clip_epsilon": 0.1, "updates_per_step": 2}),
    ],
)
def test_callbacks_name_each_setting_that_is_not_applied(pack, method, settings):
    with pytest.warns(UserWarning) as caught:
        method(pack, False)[1](**settings)
    said = " ".join(str(each.message) for each in caught)
    assert [name for name in settings if name not in said] == []


def test_callbacks_name_a_setting_of_adamw(pack):
    with pytest.warns(UserWarning, match="does not apply weight_decay,"):
        grpo(pack, False)[1](adamw=mlx.AdamWConfig(1e-3, weight_decay=0.5))


@pytest.mark.filterwarnings("error")
def test_callbacks_take_in_silence_what_holds_for_them(pack):
    off = {"shuffle": False, "baseline": False, "memory_check": False, "distributed": "off"}
    zeros = {"epochs": 0, "gradient_accumulation_steps": 0}
    distillation(pack, False)[1](batch_size=2, loss="soft_cross_entropy", **off, **zeros)
    grpo(pack, False)[1](seed=1, temperature=0.5, max_tokens=3, chat=True, **off, **zeros)


def test_callbacks_find_an_unwritable_folder_before_the_first_step(pack, tmp_path):
    (tmp_path / "file").touch()
    runner, run = grpo(pack, False)
    updates = record(runner, "apply_update")
    with pytest.raises(NotADirectoryError):
        run(checkpoint_dir=tmp_path / "file/run", checkpoint_every=3)
    assert updates == []
    with pytest.warns(UserWarning, match="is a file, so a stop cannot be saved"):
        assert run(checkpoint_dir=tmp_path / "file/run").metrics.steps == 4


@pytest.mark.parametrize(("method", "trains"), [(fine_tuning, True), (distillation, False)])
def test_callbacks_do_not_resume_over_another_methods_run(pack, tmp_path, method, trains):
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "max_samples": 2}
    method(pack, trains)[1](**saving)
    with pytest.raises(FileExistsError, match="already holds a run"):
        grpo(pack, False)[1](resume=True, keep_checkpoints=1, **saving)
    assert (tmp_path / "step-000001").exists()


@pytest.mark.parametrize("every", [0, 3])
def test_eval_prompts_that_are_never_continued_are_reported(model, every):
    with pytest.warns(UserWarning, match="eval_prompts has no effect.*eval_every"):
        model.train_sft(ROWS, max_steps=2, eval_prompts=["a"], eval_every=every)


@pytest.mark.parametrize(
    ("name", "value", "needed"),
    [
        ("checkpoint_every", 1, "checkpoint_dir"),
        ("run_name", "a", "wandb in report_to"),
        ("eval_max_tokens", 5, "eval_prompts"),
        ("eval_temperature", 0.7, "eval_prompts"),
    ],
)
def test_a_setting_that_lacks_its_partner_is_reported(model, name, value, needed):
    with pytest.warns(UserWarning, match=f"{name} has no effect without {needed}"):
        model.train_sft(ROWS, max_steps=1, **{name: value})


def test_self_distillation_reports_only_a_temperature_for_prompts_that_was_given(model, recwarn):
    rows = [{"messages": [{"role": "user", "content": "a"}]}]
    settings = {"sample_max_tokens": 4, "decode_temperature": 0.5}
    for temperature, count in (0.0, 0), (0.7, 1):
        sft = mlx.SFTConfig(max_steps=1, eval_temperature=temperature)
        model.run_ssd(rows, mlx.SSDConfig(sft=sft), **settings)
        assert sum("eval_temperature has no" in str(each.message) for each in recwarn) == count
