"""The settings that supervised fine-tuning, distillation and GRPO share."""

import os
from dataclasses import dataclass, field

from pymlxc.api.models.adapter import LoRAConfig
from pymlxc.common.checks import check_amount, check_count, check_type
from pymlxc.common.probe import ProbeSink
from pymlxc.common.records import OMITEMPTY, SKIP, StrPath
from pymlxc.nn.optim import AdamWConfig

SCHEDULES = ("constant", "linear", "cosine")
DISTRIBUTED_BACKENDS = ("auto", "off", "ring", "mpi", "nccl")

_COUNTS = (
    "epochs",
    "max_steps",
    "gradient_accumulation_steps",
    "warmup_steps",
    "max_skipped_steps",
    "seed",
    "checkpoint_every",
    "keep_checkpoints",
    "eval_every",
    "patience",
    "cache_limit",
)
_AMOUNTS = ("learning_rate", "max_grad_norm", "distributed_timeout")


@dataclass(kw_only=True)
class RunSettings:
    """How a LoRA run is optimised, validated and saved. docs/runs.md describes each field."""

    lora: LoRAConfig = field(default_factory=LoRAConfig, metadata=SKIP)
    adamw: AdamWConfig = field(default_factory=AdamWConfig)
    learning_rate: float = 0.0  # 0 takes adamw.learning_rate
    epochs: int = 1
    max_steps: int = 0  # above 0, the run has this many steps whatever `epochs` says
    gradient_accumulation_steps: int = 1
    schedule: str = "constant"
    warmup_steps: int = 0
    final_lr_ratio: float = 0.0
    max_grad_norm: float = 0.0  # 0 does not clip
    max_skipped_steps: int = 3  # non-finite steps in a row that are skipped before giving up
    gradient_checkpointing: bool = False
    seed: int = 0
    shuffle: bool = True
    checkpoint_dir: StrPath = field(default="", metadata=OMITEMPTY)
    checkpoint_every: int = 0
    keep_checkpoints: int = 0  # 0 keeps them all
    resume: bool = False  # continue the run in checkpoint_dir
    resume_path: StrPath = field(default="", metadata=OMITEMPTY)
    eval_every: int = 0
    keep_best: bool = False
    patience: int = 0  # 0 never stops early
    distributed: str = "auto"
    distributed_timeout: float = 120.0
    cache_limit: int = 0  # bytes of freed buffers that MLX may keep; 0 chooses by device
    probe_sink: ProbeSink | None = field(default=None, metadata=SKIP)

    def __post_init__(self) -> None:
        self.checkpoint_dir = expand_home(self.checkpoint_dir)
        self.resume_path = expand_home(self.resume_path)

    def peak_learning_rate(self) -> float:
        """The learning rate after warm-up and before decay."""
        return self.learning_rate or self.adamw.learning_rate

    def check(self) -> None:
        """Raise if a shared setting is out of range."""
        check_type("lora", self.lora, LoRAConfig, "use pymlxc.LoRAConfig")
        check_type("adamw", self.adamw, AdamWConfig, "for a rate alone, set learning_rate")
        for name in _COUNTS:
            check_count(name, getattr(self, name))
        for name in _AMOUNTS:
            check_amount(name, getattr(self, name))
        _check_choice("schedule", self.schedule, SCHEDULES)
        _check_choice("distributed", self.distributed, DISTRIBUTED_BACKENDS)
        check_amount("final_lr_ratio", self.final_lr_ratio, maximum=1)
        if self.distributed_timeout == 0:
            raise ValueError("distributed_timeout must be positive, got 0")
        if self.resume and not (self.checkpoint_dir or self.resume_path):
            raise ValueError("resume needs checkpoint_dir, the folder of the run to continue")
        if self.probe_sink is not None and not isinstance(self.probe_sink, ProbeSink):
            raise TypeError("probe_sink needs emit_probe(event); wrap a function in ProbeSinkFunc")


def expand_home(path: StrPath) -> StrPath:
    """`path` with a leading `~` expanded, as the paths of models and data are. None is unset."""
    text = os.fspath(path or "")
    return os.path.expanduser(text) if text.startswith("~") else path or ""


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
