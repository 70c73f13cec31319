"""The settings that every method of training shares."""

import os
import warnings
from dataclasses import dataclass, field

from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.common.checks import FRACTION, POSITIVE_AMOUNT, POSITIVE_COUNT, Kind, check_type, one_of
from pymlxc.common.precisions import PRECISIONS
from pymlxc.common.records import OMITEMPTY, StrPath
from pymlxc.common.settings import Setting, check_settings
from pymlxc.common.sizes import SIZE, size_in_bytes
from pymlxc.train.loop.shares import STEPS_OR_SHARE
from pymlxc.train.loop.trackers.names import TRACKERS, check_trackers, tracker_names

_NAME = Kind("a name", str, parse=str, metavar="NAME")


@dataclass(kw_only=True)
class RunSettings:
    """How a run is optimised, validated and saved. docs/runs.md describes each field."""

    epochs: int = Setting(
        1, POSITIVE_COUNT, flag="--epochs", one_of="length", zero_is_default=True
    ).means("passes over the data")
    max_steps: int = Setting(0, flag="--steps", one_of="length", cli_kind=POSITIVE_COUNT).means(
        "train for this many steps, over as many epochs as they take"
    )
    gradient_accumulation_steps: int = Setting(
        1, POSITIVE_COUNT, flag="--grad-accum", zero_is_default=True, resume=True
    ).means("batches in one optimiser step")
    gradient_checkpointing: bool = Setting(False, flag="--grad-checkpoint").means(
        "compute each layer again in the backward pass, to use less memory"
    )
    micro_batch_tokens: int = Setting(0, tags=OMITEMPTY, flag="--micro-batch-tokens").means(
        "compute a batch in parts of up to this many tokens, to use less memory; 0 does not split"
    )
    memory_limit: int | str = Setting(0, SIZE, tags=OMITEMPTY, flag="--memory-limit").means(
        "a size such as 12GB; split batches and recompute layers as far as needed to stay within it"
    )
    memory_check: bool = Setting(True, flag="--no-memory-check").means(
        "refuse a run that seems too large for the device, before its first step"
    )
    dry_run: bool = Setting(False, tags=OMITEMPTY, flag="--dry-run").means(
        "measure the run's memory and time, and train and write nothing"
    )
    precision: str = Setting("auto", one_of("auto", *PRECISIONS), flag="--precision").means(
        "of a CPU's products; `auto` is bfloat16 where that is faster, unless the model is float32"
    )
    seed: int = Setting(0, flag="--seed", resume=True).means(
        "decides the first weights, the order of rows, dropout and sampling"
    )
    shuffle: bool = Setting(True, flag="--no-shuffle", resume=True).means(
        "shuffle the rows for each epoch"
    )
    adamw: AdamWConfig = field(default_factory=AdamWConfig)
    bias_correction: bool = Setting(True, resume=True).means(
        "correct AdamW's moments for their start at 0, as go-mlx and PyTorch do and mlx-lm does not"
    )
    schedule: str = Setting(
        "constant", one_of("constant", "linear", "cosine", "step"), flag="--schedule", resume=True
    ).means("how the rate falls after warm-up")
    warmup_steps: int | float = Setting(0, STEPS_OR_SHARE, flag="--warmup", resume=True).means(
        "steps in which the rate rises to its peak, or a share of the run, such as 0.1 or 10%"
    )
    warmup_start: float | None = Setting(None, FRACTION, tags=OMITEMPTY, resume=True).means(
        "the first step's rate as a share of the peak; without it, `1 / warmup_steps`"
    )
    decay_steps: int = Setting(0, flag="--decay-steps", resume=True).means(
        "steps after warm-up in which the rate falls; 0 is the rest of the run"
    )
    decay_factor: float = Setting(0.5, FRACTION, flag="--decay-factor", resume=True).means(
        "the schedule `step` multiplies the rate by this every `decay_steps`"
    )
    final_lr_ratio: float = Setting(0.0, FRACTION, flag="--final-lr-ratio").means(
        "where a falling rate ends, as a share of the peak"
    )
    max_grad_norm: float = Setting(0.0, flag="--max-grad-norm", cli_default=1.0, resume=True).means(
        "clip the gradient to this norm; 0 does not clip"
    )
    max_skipped_steps: int = Setting(3).means(
        "non-finite steps in a row that are skipped before the run fails with `NonFiniteError`"
    )
    eval_every: int = Setting(0, flag="--eval-every").means(
        "steps between validations; 0 validates at the end"
    )
    baseline: bool = Setting(True, flag="--no-baseline").means("validate before the first step")
    keep_best: bool = Setting(False, flag="--keep-best", resume=True).means(
        "end with the weights that validated best"
    )
    patience: int = Setting(0, flag="--patience").means(
        "stop after this many validations without a new best; 0 never does"
    )
    checkpoint_dir: StrPath = Setting("", tags=OMITEMPTY, flag="--out", required=True).means(
        "the folder for the result, the log and checkpoints"
    )
    checkpoint_every: int = Setting(0, flag="--save-every", cli_default=100).means(
        "steps between checkpoints; the end and every stop save too"
    )
    keep_checkpoints: int = Setting(0, flag="--keep-checkpoints").means(
        "delete all but this many of the latest; 0 keeps all"
    )
    resume: bool = Setting(False, flag="--resume").means("continue the run in `checkpoint_dir`")
    resume_path: StrPath = Setting("", tags=OMITEMPTY).means(
        "continue from this checkpoint or a file in it, or from this run's last"
    )
    report_to: list[str] | str = Setting([], TRACKERS, tags=OMITEMPTY, flag="--report-to").means(
        "trackers that get the run's figures: `tensorboard`, `wandb` or both"
    )
    project_name: str = Setting("", _NAME, tags=OMITEMPTY, flag="--project-name").means(
        "the W&B project; without it, WANDB_PROJECT or else pymlxc"
    )
    run_name: str = Setting("", _NAME, tags=OMITEMPTY, flag="--run-name").means(
        "the run's name in W&B; without it, WANDB_NAME or else the name of `checkpoint_dir`"
    )
    distributed: str = Setting(
        "auto", one_of("auto", "off", "ring", "mpi", "nccl"), flag="--distributed"
    ).means("MLX's back end for data-parallel training; `auto` follows the launcher")
    distributed_timeout: float = Setting(
        120.0, POSITIVE_AMOUNT, flag="--distributed-timeout"
    ).means("seconds to wait for the other ranks")
    cache_limit: int = Setting(0).means(
        "bytes of freed buffers that MLX may keep; 0 keeps the limit in force, up to 128 MiB on "
        "a CPU and 8 GiB on a GPU. CUDA keeps a recorded step's memory in any case"
    )

    def __post_init__(self) -> None:
        self.checkpoint_dir = expand_home(self.checkpoint_dir)
        self.resume_path = expand_home(self.resume_path)

    def peak_learning_rate(self) -> float:
        """The learning rate after warm-up and before decay."""
        return self.adamw.learning_rate

    def checks_memory(self) -> bool:
        """Whether a run that seems too large is refused. A limit and a dry run ask for that."""
        return bool(self.memory_check or self.dry_run or size_in_bytes(self.memory_limit))

    def tracks_best(self) -> bool:
        """Whether the best validation decides the result or the end, so that its data matters."""
        return bool(self.keep_best or self.patience)

    def follows_length(self) -> bool:
        """Whether the fall of the rate depends on how long the run is."""
        return self.schedule != "constant" and not self.decay_steps

    def warn_of_lacks(self) -> None:
        """Warn of each setting that does nothing without another. A dry run needs no folder."""
        lacks: dict[str, str] = {}
        if not (self.checkpoint_dir or self.dry_run):
            lacks |= dict.fromkeys(("checkpoint_every", "keep_checkpoints"), "checkpoint_dir")
        if "wandb" not in tracker_names(self.report_to):
            lacks |= dict.fromkeys(("project_name", "run_name"), "wandb in report_to")
        for name, needed in lacks.items():
            if getattr(self, name):
                warnings.warn(f"{name} has no effect without {needed}", stacklevel=3)

    def check(self) -> None:
        """Raise if a setting is out of range."""
        check_type("adamw", self.adamw, AdamWConfig, "for a rate alone, set learning_rate")
        check_settings(self)
        if self.schedule == "step" and not self.decay_steps:
            raise ValueError("the schedule step needs decay_steps, the steps between its falls")
        idle = {
            "decay_steps needs a schedule": self.decay_steps and self.schedule == "constant",
            "decay_factor needs the schedule step": self.schedule != "step"
            and self.decay_factor != RunSettings.decay_factor,
            "warmup_start needs warmup_steps": self.warmup_start and not self.warmup_steps,
        }
        if problem := next(filter(idle.get, idle), None):
            raise ValueError(problem)
        check_trackers(self.report_to, bool(self.checkpoint_dir) or self.dry_run)
        if self.resume and not (self.checkpoint_dir or self.resume_path):
            raise ValueError("resume needs checkpoint_dir, the folder of the run to continue")


def expand_home(path: StrPath) -> StrPath:
    """`path` with a leading `~` expanded, as the paths of models and data are. None is unset."""
    text = os.fspath(path or "")
    return os.path.expanduser(text) if text.startswith("~") else path or ""
