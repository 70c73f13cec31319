"""Programs on the public API, which run in a copy of a release's folder.

Their results are stored, so one that a release has used never changes: add another. Each takes
`events`, `checkpoint_dir` and `resume`, and returns arrays by name.
"""

from functools import partial
from pathlib import Path

import numpy as np

import pymlxc as mlx
from released import surface

STEPS, STOP = 6, 3  # the stored checkpoints are those of step STOP
PROMPT = "the cat is on"


def pause(event):
    if event.process.step == STOP:
        event.process.stop()


def flat(arrays):
    return np.concatenate([array.astype(mlx.DTYPE_FLOAT32).numpy().ravel() for array in arrays])


def trained(result):
    return {
        "losses": [step.loss for step in result.run.history],
        "grad_norms": [step.grad_norm for step in result.run.history],
        "weights": flat(result.adapter.all_trainable_params()),
    }


def common(run, **lora):
    config = mlx.LoRAConfig(rank=2, **lora)
    return {"lora": config, "learning_rate": 1e-2, "max_steps": STEPS, "seed": 7, **run}


def sft(events=None, **run):
    config = mlx.SFTConfig(batch_size=2, gradient_accumulation_steps=2, **common(run))
    return trained(mlx.load_model("model").train_sft("train.jsonl", config, events=events))


def sft_with_everything(dtype, events=None, **run):
    targets = ["q_proj", "o_proj", "down_proj"]
    config = mlx.SFTConfig(
        batch_size=3,
        max_grad_norm=0.5,
        schedule="cosine",
        warmup_steps=2,
        final_lr_ratio=0.1,
        eval_every=1,
        keep_best=True,
        **common(run, target_keys=targets, dtype=dtype, lambda_=0.5, dropout=0.1),
    )
    model = mlx.load_model("model")
    result = model.train_sft("train.jsonl", config, valid="valid.jsonl", events=events)
    validations = [each.metrics["loss"] for each in result.run.validations]
    return trained(result) | {"validations": validations, "best": [result.run.best.step]}


def distill(top_k, events=None, **run):
    teacher = mlx.load_model("model", adapter_path="adapter")
    runner = mlx.new_model_distill_runner(teacher, mlx.load_model("model"))
    config = mlx.DistillConfig(
        batch=mlx.DatasetBatchConfig(3),
        temperature=2.0,
        hard_label_weight=0.25,
        teacher_top_k=top_k,
        **common(run),
    )
    return trained(mlx.run_distillation(runner, "train.jsonl", config, events=events))


def even_ids(context):
    return sum(token % 2 == 0 for token in context.rollout.token_ids)


def grpo(events=None, **run):
    config = mlx.GRPOConfig(
        reward_funcs=[even_ids],
        batch_size=2,
        max_tokens=4,
        kl_coefficient=0.1,
        updates_per_step=2,
        **common(run),
    )
    result = mlx.train_grpo(mlx.load_model("model"), "prompts.jsonl", config, events=events)
    return trained(result) | {"rewards": [step.metrics["reward"] for step in result.run.history]}


def distill_callbacks(events=None, **run):
    def logits(batch, *teacher):
        rows = batch.sft.batch.tokens
        return [np.sin(np.outer(row, range(8)) + len(teacher) * batch.step) for row in rows]

    runner = mlx.DistillRunner(
        tokenizer=mlx.load_model("model").tokenizer, teacher_logits=logits, student_logits=logits
    )
    config = mlx.DistillConfig(batch=mlx.DatasetBatchConfig(4), epochs=3, temperature=2.0, **run)
    result = mlx.run_distillation(runner, "train.jsonl", config, events=events)
    metrics = result.metrics
    return {
        "losses": [loss.value for loss in result.losses],
        "counts": [metrics.steps, metrics.samples, metrics.tokens],
        "means": [metrics.loss, metrics.kl, metrics.teacher_entropy],
    }


def grpo_callbacks(events=None, **run):
    def rollout(request):
        size = len(request.sample.prompt)
        return [
            mlx.GRPORollout(token_ids=[index, 2 * index], log_prob=-size / (index + request.step))
            for index in range(request.group_size)
        ]

    runner = mlx.GRPORunner(rollout=rollout, reference_log_prob=lambda request, rollout: -1.0)
    config = mlx.GRPOConfig(reward_funcs=[even_ids], kl_coefficient=0.1, epochs=2, **run)
    result = mlx.run_grpo_reasoning_training(runner, "prompts.jsonl", config, events=events)
    metrics = result.metrics
    return {
        "losses": [update.loss for update in result.updates],
        "counts": [metrics.steps, metrics.samples, metrics.rollouts],
    }


JOB_ROWS = np.arange(30, dtype=np.float32).reshape(10, 3) % 7 / 4
JOB_ARGUMENTS = {
    "data": JOB_ROWS,
    "target": JOB_ROWS[:, 0] - 2 * JOB_ROWS[:, 1],
    "plan_inputs": [
        *({"type": name} for name in ("data", "target", "batchSize")),
        {"type": "clientConfigParam", "name": "lr"},
        {"type": "modelParameter", "index": 0},
    ],
    "plan_outputs": [{"type": "loss"}, {"type": "modelParameter", "index": 0}],
}


def regression():
    def step(x, y, batch_size, lr, w):
        error = (x * w).sum(1) - y
        gradient = (x.T * error).sum(1) * (2 / batch_size)
        return (error * error).sum() / batch_size, w - gradient * lr

    config = {"lr": 0.1, "batch_size": 4}
    return mlx.Job(params=[np.ones(3)], plans={"train": step}, client_config=config)


def train_job(job, handlers=(), **keywords):
    losses = []
    events = {"batchEnd": [lambda event: losses.append(event.loss), *handlers]}
    process = job.train("train", epochs=2, shuffle=True, seed=7, events=events, **keywords)
    weights = flat(process.model_parameters)
    return process, {"losses": losses, "weights": weights, "diff": flat(process.diff())}


def job(events=None, checkpoint_dir=None, resume=False):
    file = checkpoint_dir and Path(checkpoint_dir, "job.checkpoint")
    handlers, start = (events or {}).values(), file if resume else None
    process, results = train_job(regression(), handlers, checkpoint=start, **JOB_ARGUMENTS)
    if process.stopped:
        file.parent.mkdir(parents=True)
        process.save_checkpoint(file)
    return results


RESUMABLE = {
    "sft": sft,
    "sft-float32": partial(sft_with_everything, mlx.DTYPE_FLOAT32),
    "sft-bfloat16": partial(sft_with_everything, mlx.DTYPE_BFLOAT16),
    "distill": partial(distill, 0),
    "distill-top-k": partial(distill, 8),
    "grpo": grpo,
    "distill-callbacks": distill_callbacks,
    "grpo-callbacks": grpo_callbacks,
    "job": job,
}
# These have one value for each step of the call, so a resume gives only their ends.
BY_STEP = {"losses", "grad_norms", "rewards"}


def adapter_steps(penalty):
    mlx.seed(7)
    adapter = mlx.new_lora(mlx.load_model("model"), mlx.LoRAConfig(rank=2, lambda_=penalty))
    optimizer = mlx.new_adamw(1e-2)
    batch = mlx.Batch(tokens=[[5, 6, 7, 8], [9, 10, 11]], loss_mask=[[0, 1, 1, 1], [1, 1, 0.5]])
    targets = [[6, 7, 8, 9], [10, 11, 12]]
    losses = [adapter.step(batch, targets, optimizer).float() for _ in range(STEPS)]
    return {"losses": losses, "weights": flat(adapter.all_trainable_params())}


def stored_adapter(path):
    model = mlx.load_model("model", adapter_path=path)
    return {"logits": flat([mlx.training_model(model).forward(mlx.array([[5, 6, 7]]))[0, -1]])}


def published_job():
    worker = mlx.Job("published")
    worker.request()
    return train_job(worker, data=JOB_ARGUMENTS["data"], target=JOB_ARGUMENTS["target"])[1]


def kv_snapshot(path):
    session = mlx.load_model("model").new_session_from_kv(mlx.load_kv_snapshot(path))
    session.generate(max_tokens=6)
    after = session.capture_kv()
    return {"tokens": after.tokens, "logits": np.ravel(after.logits)}


PROGRAMS = RESUMABLE | {
    "adapter-steps": partial(adapter_steps, 0.0),
    "adapter-steps-lambda": partial(adapter_steps, 0.5),
    "adapter": partial(stored_adapter, "adapter"),
    "checkpoint-as-adapter": partial(stored_adapter, "runs/sft/step-000003"),
    "published-job": published_job,
    "kv": partial(kv_snapshot, "float32.kv"),
    "kv-q8": partial(kv_snapshot, "q8.kv"),
}


def whole_surface():
    """The package's surface, and that of the objects which a program gets without naming them."""
    model, events = mlx.load_model("model"), []
    result = model.train_sft(
        "train.jsonl", max_steps=1, valid="valid.jsonl", events={"batchEnd": events.append}
    )
    reached = {
        "training_model": mlx.training_model(model),
        "run": result.run,
        "step_record": result.run.history[0],
        "validation": result.run.best,
        "event": events[0],
        "sft_process": events[0].process,
        "job_process": train_job(regression(), **JOB_ARGUMENTS)[0],
    }
    entries = {name: surface.members(type(each), each) for name, each in reached.items()}
    for entry in entries.values():  # programs only read these
        entry |= {name: "readonly" for name, text in entry.items() if text == "attribute"}
    documented = {*surface.members(mlx.InternalModel), "info", "adapter", "config"}
    documented |= {"hidden_states", "logits", "loss_sum"}
    entries["training_model"] = {
        name: text for name, text in entries["training_model"].items() if name in documented
    }
    entries["run"] = {k: text for k, text in entries["run"].items() if not k.startswith("add_")}
    return surface.describe_package() | {"reached": entries}
