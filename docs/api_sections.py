"""The sections of the API reference, and which name goes in which."""

import re
from typing import Any, NamedTuple


class Section(NamedTuple):
    """`first` is the names that lead it. The others come by their `names` or their `modules`."""

    title: str
    guide: str
    first: str = ""
    modules: str = ""  # after `pymlxc.`; the longest that a name's module starts with wins
    names: str = "$^"  # a pattern, which wins over modules


SECTIONS = [
    Section(
        "Load a model and generate",
        "models.md",
        "load_model Model GenerateConfig",
        "api.root_model api.models generation packs.schemes",
    ),
    Section("Tokenise", "chat-formats.md", "load_tokenizer Tokenizer", "api.root_tokenizer"),
    Section(
        "Read data",
        "data.md",
        "load_dataset inspect_dataset DatasetConfig SFTSample",
        "train.data api.batches api.inspection",
        "build_sft_.*|format_gemma_prompt",
    ),
    Section("Fine-tune", "training.md", "train_sft SFTConfig LoRAConfig SFTResult", "api.sft api"),
    Section(
        "Run from a config or a record",
        "configs.md",
        "load_recipe resume_run Recipe",
        "api.recipes api.run_record",
    ),
    Section("Fit a run in memory", "memory.md", "check_model_fits", "api.sizing train.loop.sized"),
    Section(
        "Watch a run",
        "watching.md",
        "TrainingEvent RunReport",
        "train.loop common.probe",
    ),
    Section("Evaluate", "evaluation.md", "run_model_eval EvalConfig EvalReport", "api.eval"),
    Section(
        "Train on preferences",
        "preferences.md",
        "train_dpo train_kto",
        "api.preference train.methods.preference",
    ),
    Section(
        "Train on rewards",
        "grpo.md",
        "train_grpo GRPOConfig",
        "api.grpo train.methods.grpo",
        "GRPORewardFunc",
    ),
    Section(
        "Distil",
        "distillation.md",
        "new_model_distill_runner run_distillation DistillConfig",
        "api.distill train.methods.distill api.sft.ssd",
        "DistillLogits",
    ),
    Section(
        "Fuse, export and convert",
        "export.md",
        "fuse_lora_into_model_pack quantize_model_pack_to_gguf ExportChecker quantize_model_pack",
        "packs api.export",
        ".*_PROVENANCE_FILE",
    ),
    Section(
        "Inspect model files",
        "model-operations.md",
        "inspect_model_pack inspect_lora_adapter read_gguf_info compare_packs",
        "packs.pack packs.pack_types packs.gguf_info packs.gguf_types packs.compare "
        "packs.adapters.files api.models.discovery",
    ),
    Section(
        "Keep a session",
        "sessions.md",
        "ModelSession",
        "generation.session generation.snapshot",
        "KV_SNAPSHOT_.*",
    ),
    Section("Run a job", "job.md", "Job TrainingProcess", "train.job"),
    Section(
        "Write a training loop",
        "embedding.md",
        "new_lora LoRAAdapter training_model InternalModel AdamW",
        "nn models api.models.adapter api.models.batch api.models.lora_config common.adamw_config",
    ),
    Section(
        "Make and read arrays",
        "arrays.md",
        "array Array eval",
        "core.arrays core.evaluation core.host core.dtype core.creation core.io core.gguf_io",
        "ArrayElement",
    ),
    Section(
        "Differentiate, map and compile",
        "arrays.md#transforms",
        "value_and_grad grad vjp jvp checkpoint vmap",
        "core.grad core.extra.gradient core.custom_grad core.vectorize core.compiled core.export "
        "core.trees",
        "KwargsFunc|UnaryFunc",
    ),
    Section("Draw random numbers", "arrays.md#random-numbers", "seed", "core.random", "random_.*"),
    Section("Ops", "ops.md", "", "core", "slice"),
    Section(
        "Devices, memory and errors",
        "embedding.md",
        "",
        "common core.device core.memory core.native core.closure core.kernels",
    ),
    Section("Custom kernels", "ops.md#custom-kernels", "", "core.extra.custom_kernel"),
    Section(
        "Other names from go-mlx",
        "porting.md",
        "",
        "core.vectors api.models.inference_adapter api.models.text_model",
        r"(?!.*\.)(with_.*|default_\w+_config|.*Option|TokenCallback|.*(?i:metadata).*|.*_VERSION)",
    ),
    Section("`pymlxc.linalg`", "ops.md#linear-algebra", names=r"linalg\..*"),
    Section("`pymlxc.fft`", "ops.md#fourier-transforms", names=r"fft\..*"),
    Section("`pymlxc.distributed`", "ops.md#collectives", names=r"distributed\..*"),
    Section("`pymlxc.metal`", "porting.md", names=r"metal\..*"),
    Section("`pymlxc.inference`", "porting.md", names=r"inference\..*"),
]


def section_of(name: str, value: Any) -> Section:
    """Where a public name is listed."""
    leading = (each for each in SECTIONS if name in each.first.split())
    named = (each for each in SECTIONS if re.fullmatch(each.names, name))
    if section := next(leading, None) or next(named, None):
        return section
    module = getattr(value, "__module__", "").removeprefix("pymlxc.")
    homes = {home: each for each in SECTIONS for home in each.modules.split()}
    fitting = [home for home in homes if f"{module}.".startswith(f"{home}.")]
    if not fitting:
        raise LookupError(f"give {name} a section in docs/api_sections.py")
    return homes[max(fitting, key=len)]
