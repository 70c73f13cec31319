"""Each field of a checkpoint's metadata comes from its own source. No two sources are equal."""

from dataclasses import replace

import pymlxc as mlx

ADAMW = mlx.AdamWConfig(learning_rate=0.01, beta1=0.7, beta2=0.8, eps=0.001, weight_decay=0.2)
SMALL, LARGE = mlx.ModelInfo("small"), mlx.ModelInfo("large")


def test_fine_tuning():
    lora = mlx.LoRAConfig(4, 10.0, 0, ["k_proj"], ["o_proj"], 0.3)
    batching = {"batch_size": 2, "gradient_accumulation_steps": 3, "max_seq_len": 64}
    config = mlx.SFTConfig(
        lora=lora, adamw=ADAMW, sequence_packing=True, eval_prompts=["hi"], **batching
    )
    counts = {"steps": 12, "epochs": 5, "samples": 70}
    result = mlx.SFTResult(
        **counts, optimizer_steps=11, last_loss=1.5, checkpoints=["a"], evaluations=[None] * 4
    )
    shared = {"samples": 70, "learning_rate": 0.01, "effective_batch_size": 6}
    assert vars(result.metrics(config)) == counts | shared | {
        "optimizer_steps": 11,
        "last_loss": 1.5,
        "batch_size": 2,
        "gradient_accumulation_steps": 3,
        "checkpoint_count": 1,
        "evaluation_count": 4,
    }
    expected = mlx.SFTCheckpointMetadata(
        path="out",
        adapter_path="out",
        model="llama",
        step=12,
        optimizer_step=11,
        epoch=9,
        loss=1.5,
        sequence_packing=True,
        eval_prompts=["hi"],
        lora=mlx.SFTLoRAMetadata(4, 10.0, 2.5, ["k_proj"], ["o_proj"], 0.3, "float32"),
        adamw=mlx.SFTAdamWMetadata(0.01, 0.7, 0.8, 0.001, 0.2),
        **shared | batching,
    )
    assert mlx.new_sft_checkpoint_metadata("out", "llama", config, result, 9) == expected
    finished = mlx.new_sft_artifact_metadata("out", "llama", config, result)
    assert finished == replace(expected, epoch=5)
    assert mlx.SFTResult(steps=3).metrics(config).optimizer_steps == 3


def test_distillation():
    settings = {"temperature": 3.0, "batch": mlx.DatasetBatchConfig(7)}
    counts = {"samples": 70, "tokens": 300, "teacher_cache_hits": 8, "teacher_cache_misses": 4}
    parts = {"kl": 0.25, "soft_cross_entropy": 2.0, "teacher_entropy": 1.75}
    metrics = mlx.DistillMetrics(steps=12, epochs=5, **counts)
    metadata = mlx.new_distill_checkpoint_metadata(
        "out",
        mlx.DistillConfig(loss="soft_cross_entropy", **settings),
        mlx.DistillResult(teacher=LARGE, student=SMALL, metrics=metrics),
        mlx.DistillLoss(1.5, **parts),
        9,
    )
    sources = settings | counts | parts | {"teacher": LARGE, "student": SMALL, "metrics": metrics}
    assert metadata == mlx.DistillCheckpointMetadata(
        path="out", step=12, epoch=9, loss=1.5, loss_kind="soft_cross_entropy", **sources
    )


def test_grpo():
    settings, counts = {"group_size": 6, "kl_coefficient": 0.3}, {"samples": 70, "rollouts": 420}
    means = {"reward_mean": 0.5, "reward_std": 0.25, "kl_mean": 0.125, "loss": 1.5}
    metadata = mlx.new_grpo_checkpoint_metadata(
        "out",
        mlx.GRPOConfig(adamw=ADAMW, **settings),
        mlx.GRPOResult(policy=SMALL, metrics=mlx.GRPOMetrics(**counts)),
        mlx.GRPOUpdate(12, 9, **means),
    )
    assert metadata == mlx.GRPOCheckpointMetadata(
        path="out", step=12, epoch=9, learning_rate=0.01, policy=SMALL, **settings | counts | means
    )


def test_the_resume_path_is_the_configs_or_else_the_results():
    for asked, found in [("old", ""), ("", "old")]:
        cfg, result = {"resume_path": asked}, {"resume_path": found}
        records = [
            mlx.new_sft_checkpoint_metadata(
                "out", "", mlx.SFTConfig(**cfg), mlx.SFTResult(**result), 1
            ),
            mlx.new_distill_checkpoint_metadata(
                "out", mlx.DistillConfig(**cfg), mlx.DistillResult(**result), mlx.DistillLoss(), 1
            ),
            mlx.new_grpo_checkpoint_metadata(
                "out", mlx.GRPOConfig(**cfg), mlx.GRPOResult(**result), mlx.GRPOUpdate()
            ),
        ]
        assert [record.resume_path for record in records] == ["old"] * 3
