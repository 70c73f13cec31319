"""The settings that every method of training shares."""

import os
from dataclasses import dataclass, field

from pymlxc.common.adamw_config import AdamWConfig
from pymlxc.common.checks import FRACTION, POSITIVE_AMOUNT, POSITIVE_COUNT, check_type, one_of
from pymlxc.common.records import OMITEMPTY, StrPath
from pymlxc.common.settings import check_settings, setting


@dataclass(kw_only=True)
class RunSettings:
    """How a run is optimised, validated and saved. docs/runs.md describes each field."""

    epochs: int = setting(
        1,
        "passes over the data",
        POSITIVE_COUNT,
        flag="--epochs",
        one_of="length",
        zero_is_default=True,
    )
    max_steps: int = setting(
        0,
        "train for this many steps, over as many epochs as they take",
        flag="--steps",
        one_of="length",
        cli_kind=POSITIVE_COUNT,
    )
    gradient_accumulation_steps: int = setting(
        1,
        "batches in one optimiser step",
        POSITIVE_COUNT,
        flag="--grad-accum",
        zero_is_default=True,
        resume=True,
    )
    gradient_checkpointing: bool = setting(
        False,
        "compute each layer again in the backward pass, to use less memory",
        flag="--grad-checkpoint",
    )
    seed: int = setting(
        0,
        "decides the first weights, the order of rows, dropout and sampling",
        flag="--seed",
        resume=True,
    )
    shuffle: bool = setting(
        True, "shuffle the rows for each epoch", flag="--no-shuffle", resume=True
    )
    adamw: AdamWConfig = field(default_factory=AdamWConfig)
    schedule: str = setting(
        "constant",
        "how the rate falls after warm-up",
        one_of("constant", "linear", "cosine"),
        flag="--schedule",
        resume=True,
    )
    warmup_steps: int = setting(
        0, "steps in which the rate rises to its peak", flag="--warmup", resume=True
    )
    final_lr_ratio: float = setting(
        0.0, "where a falling rate ends, as a share of the peak", FRACTION, flag="--final-lr-ratio"
    )
    max_grad_norm: float = setting(
        0.0,
        "clip the gradient to this norm; 0 does not clip",
        flag="--max-grad-norm",
        cli_default=1.0,
        resume=True,
    )
    max_skipped_steps: int = setting(
        3, "non-finite steps in a row that are skipped before the run fails with `NonFiniteError`"
    )
    eval_every: int = setting(
        0, "steps between validations; 0 validates at the end", flag="--eval-every"
    )
    keep_best: bool = setting(
        False, "end with the weights that validated best", flag="--keep-best", resume=True
    )
    patience: int = setting(
        0, "stop after this many validations without a new best; 0 never does", flag="--patience"
    )
    checkpoint_dir: StrPath = setting(
        "",
        "the folder for the result, the log and checkpoints",
        tags=OMITEMPTY,
        flag="--out",
        required=True,
    )
    checkpoint_every: int = setting(
        0,
        "steps between checkpoints; the end and every stop save too",
        flag="--save-every",
        cli_default=100,
    )
    keep_checkpoints: int = setting(
        0, "delete all but this many of the latest; 0 keeps all", flag="--keep-checkpoints"
    )
    resume: bool = setting(False, "continue the run in `checkpoint_dir`", flag="--resume")
    resume_path: StrPath = setting(
        "", "continue from this checkpoint or a file in it, or from this run's last", tags=OMITEMPTY
    )
    distributed: str = setting(
        "auto",
        "MLX's back end for data-parallel training; `auto` follows the launcher",
        one_of("auto", "off", "ring", "mpi", "nccl"),
        flag="--distributed",
    )
    distributed_timeout: float = setting(
        120.0, "seconds to wait for the other ranks", POSITIVE_AMOUNT, flag="--distributed-timeout"
    )
    cache_limit: int = setting(
        0,
        "bytes of freed buffers that MLX may keep; 0 keeps the limit in force, up to 128 MiB on "
        "a CPU and 8 GiB on a GPU",
    )

    def __post_init__(self) -> None:
        self.checkpoint_dir = expand_home(self.checkpoint_dir)
        self.resume_path = expand_home(self.resume_path)

    def peak_learning_rate(self) -> float:
        """The learning rate after warm-up and before decay."""
        return self.adamw.learning_rate

    def check(self) -> None:
        """Raise if a setting is out of range."""
        check_type("adamw", self.adamw, AdamWConfig, "for a rate alone, set learning_rate")
        check_settings(self)
        if self.resume and not (self.checkpoint_dir or self.resume_path):
            raise ValueError("resume needs checkpoint_dir, the folder of the run to continue")


def expand_home(path: StrPath) -> StrPath:
    """`path` with a leading `~` expanded, as the paths of models and data are. None is unset."""
    text = os.fspath(path or "")
    return os.path.expanduser(text) if text.startswith("~") else path or ""
