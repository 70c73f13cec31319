"""What to use in place of each of mlx-lm's flags and keys."""

#: The settings of `mlx_lm.lora` that nothing here acts on.
WITHOUT_EFFECT = {
    "steps_per_report": "leave it out, as every step is logged",
    "test": "run pymlxc eval on the test rows afterwards",
    "test_batches": "use pymlxc eval --max-samples",
    "clear_cache_threshold": "leave it out, as the cache is always bounded, by cache_limit",
    "trust_remote_code": "leave it out, as a model's own code is never run",
}
#: The flags of `mlx_lm.lora` that `pymlxc train` does not have by the same name.
TRAINING = {
    "iters": "use --steps, which counts updates and not batches",
    "learning_rate": "use --lr",
    "adapter_path": "use --out",
    "fine_tune_type": "use --method",
    "num_layers": "use --layers",
    "grad_accumulation_steps": "use --grad-accum",
    "max_seq_length": "use --max-seq-len",
    "steps_per_eval": "use --eval-every",
    "resume_adapter_file": "use --adapter, or --resume",
    "mask_prompt": "leave it out, as prompts are masked unless you give --train-on all",
    "optimizer": "leave it out, as the optimiser is AdamW",
    "val_batches": "leave it out, or set valid_samples in a config",
    **WITHOUT_EFFECT,
    "train": "leave it out",
}
SWITCHES = ("train", "test", "mask_prompt", "trust_remote_code")
_KEYS = {
    "lora_parameters": "use rank, alpha, dropout and targets",
    "lr_schedule": "use schedule and warmup",
    "optimizer_config": "use weight_decay, beta1, beta2 and eps",
    "hf_dataset": "use data and valid",
    **{f"{name}_feature": "use columns" for name in ("prompt", "completion", "chat", "text")},
}
# Those of its other commands, each with ours.
_ELSEWHERE = {
    "adapter_path": "--adapter",
    "temp": "--temperature",
    "system_prompt": "--system",
    "ignore_chat_template": "--raw",
    "max_kv_size": "--context-length",
    "max_seq_length": "--max-seq-len",
    "test_batches": "--max-samples",
    "save_path": "--out",
    "mlx_path": "--out",
    "hf_path": "--model",
    "q_bits": "--bits",
    "q_group_size": "--group-size",
}


def advice(name: str, trains: bool = True) -> str:
    """What to do about a flag or a key of mlx-lm's, in a command that `trains` or another."""
    key = name.partition("=")[0].removeprefix("--").replace("-", "_")
    if trains:
        return (TRAINING | _KEYS).get(key, "")
    return f"use {_ELSEWHERE[key]}" if key in _ELSEWHERE else ""
