"""The flags and the summary that train, distill and grpo share."""

from __future__ import annotations

import argparse
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pymlxc.cli import flags
from pymlxc.cli.command import Report, note

if TYPE_CHECKING:
    from pymlxc.train.loop.report import RunReport

DEFAULT_RANK, DEFAULT_ALPHA, DEFAULT_TARGETS = 8, 16.0, ["q_proj", "v_proj"]


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `run_settings` reads, and `--batch-size`."""
    _add_length_flags(parser.add_argument_group("the run"))
    _add_adapter_flags(parser.add_argument_group("a new adapter"))
    _add_optimiser_flags(parser.add_argument_group("the optimiser"))
    _add_saving_flags(parser.add_argument_group("validation and checkpoints"))
    group = parser.add_argument_group("several machines")
    group.add_argument(
        "--distributed",
        choices=["auto", "off", "ring", "mpi", "nccl"],
        default="auto",
        help="MLX's back end for data-parallel training; auto follows the launcher",
    )
    group.add_argument(
        "--distributed-timeout",
        type=flags.positive_float,
        default=120.0,
        metavar="SECONDS",
        help="give up after waiting this long for the other ranks",
    )


def _add_length_flags(group: argparse._ArgumentGroup) -> None:
    count = {"type": flags.positive_int, "metavar": "N"}
    group.add_argument(
        "--out",
        required=True,
        type=flags.path,
        metavar="DIR",
        help="the folder for the adapter and checkpoints",
    )
    length = group.add_mutually_exclusive_group()
    _add(length, "--steps", "train for this many steps, over as many epochs as they take", count)
    _add(length, "--epochs", "train for this many passes over the data (default: 1)", count)
    _add(group, "--batch-size", "rows in one forward pass", count, 4)
    _add(group, "--grad-accum", "batches in one optimiser step", count, 1)
    group.add_argument(
        "--grad-checkpoint", action="store_true", help="recompute each layer, to use less memory"
    )
    seed = {"type": flags.non_negative_int, "metavar": "N"}
    _add(group, "--seed", "decides the first weights, the order of rows and dropout", seed, 0)
    group.add_argument(
        "--no-shuffle", dest="shuffle", action="store_false", help="keep the data's own order"
    )


def _add_adapter_flags(group: argparse._ArgumentGroup) -> None:
    rank = {"type": flags.positive_int, "metavar": "N"}
    alpha = {"type": flags.positive_float, "metavar": "X"}
    names = {"type": flags.name_list, "metavar": "NAMES"}
    share = {"type": flags.fraction, "metavar": "P"}
    _add(group, "--rank", "the rank of each update", rank, DEFAULT_RANK)
    _add(group, "--alpha", "updates are scaled by alpha / rank", alpha, DEFAULT_ALPHA)
    _add(group, "--targets", "the layers to adapt, separated by commas", names, DEFAULT_TARGETS)
    _add(group, "--dropout", "dropout on the adapter's input", share, 0.0)


def _add_optimiser_flags(group: argparse._ArgumentGroup) -> None:
    amount = {"type": flags.non_negative_float, "metavar": "X"}
    rate = {"type": flags.positive_float, "metavar": "X"}
    steps = {"type": flags.non_negative_int, "metavar": "N"}
    shapes = {"choices": ["constant", "linear", "cosine"]}
    share = {"type": flags.fraction, "metavar": "P"}
    _add(group, "--lr", "AdamW's peak learning rate", rate, 2e-4)
    _add(group, "--schedule", "how the rate falls after warm-up", shapes, "constant")
    _add(group, "--warmup", "steps in which the rate rises to its peak", steps, 0)
    _add(group, "--final-lr-ratio", "the last rate as a share of the peak", share, 0.0)
    _add(group, "--weight-decay", "AdamW's decoupled weight decay", amount, 0.01)
    _add(group, "--max-grad-norm", "clip gradients to this norm; 0 does not clip", amount, 1.0)


def _add_saving_flags(group: argparse._ArgumentGroup) -> None:
    count = {"type": flags.non_negative_int, "metavar": "N"}
    _add(group, "--eval-every", "steps between validations; 0 validates at the end", count, 0)
    group.add_argument(
        "--keep-best", action="store_true", help="keep the adapter that validated best"
    )
    _add(group, "--patience", "stop after N validations without progress; 0 never", count, 0)
    _add(group, "--save-every", "steps between checkpoints; 0 saves at the end", count, 100)
    _add(group, "--keep-checkpoints", "delete all but the last N; 0 keeps all", count, 0)
    group.add_argument("--resume", action="store_true", help="continue the run in --out")


def _add(
    group: argparse._ActionsContainer,
    flag: str,
    text: str,
    kind: Mapping[str, Any],
    default: object = None,
) -> None:
    group.add_argument(flag, help=text, default=default, **kind)


def run_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `RunSettings`, from the flags of `add_run_flags`."""
    from pymlxc.api.models.adapter import LoRAConfig
    from pymlxc.nn.optim import AdamWConfig

    shape = (args.rank, args.alpha, args.targets, args.dropout)
    if args.adapter and shape != (DEFAULT_RANK, DEFAULT_ALPHA, DEFAULT_TARGETS, 0.0):
        raise ValueError(
            "--adapter goes on training that adapter as it is, so --rank, --alpha, --targets "
            "and --dropout do not apply"
        )
    return {
        "lora": LoRAConfig(args.rank, args.alpha, target_keys=args.targets, dropout=args.dropout),
        "adamw": AdamWConfig(weight_decay=args.weight_decay),
        "learning_rate": args.lr,
        "epochs": args.epochs or 1,
        "max_steps": args.steps or 0,
        "gradient_accumulation_steps": args.grad_accum,
        "schedule": args.schedule,
        "warmup_steps": args.warmup,
        "final_lr_ratio": args.final_lr_ratio,
        "max_grad_norm": args.max_grad_norm,
        "gradient_checkpointing": args.grad_checkpoint,
        "seed": args.seed,
        "shuffle": args.shuffle,
        "checkpoint_dir": args.out,
        "checkpoint_every": args.save_every,
        "keep_checkpoints": args.keep_checkpoints,
        "resume": args.resume,
        "eval_every": args.eval_every,
        "keep_best": args.keep_best,
        "patience": args.patience,
        "distributed": args.distributed,
        "distributed_timeout": args.distributed_timeout,
    }


@contextmanager
def stop_message(args: argparse.Namespace) -> Iterator[None]:
    """After Ctrl-C or SIGTERM, which the trainer saves for, say how to go on."""
    from pymlxc.train.loop.folder import list_checkpoints

    def terminate(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, terminate) if on_main_thread else None
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if saved := list_checkpoints(args.out):
            note(f"pymlxc: the last checkpoint is {saved[-1]}; add --resume to go on from it")
        raise
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def check_validation(args: argparse.Namespace, has_data: bool) -> None:
    """Refuse the flags that do nothing without validation data."""
    for name in ("eval_every", "keep_best", "patience"):
        if getattr(args, name) and not has_data:
            raise ValueError(f"--{name.replace('_', '-')} needs validation data; add --valid FILE")


def run_report(report: RunReport, args: argparse.Namespace, own: Mapping[str, Any]) -> Report:
    """What every training command reports, then its `own` values. Only rank 0 prints it.

    Validation figures are those of the kept adapter.
    """
    values: dict[str, Any] = {
        "steps": report.steps,
        "loss": report.last_loss,
        "tokens_per_second": report.tokens_per_second,
        "epochs": report.epochs,
        "tokens": report.tokens,
        "seconds": report.seconds,
        "skipped_steps": report.skipped,
        "stopped_early": report.stopped_early,
        "peak_memory": report.peak_memory,
    }
    if kept := report.kept_validation(args.keep_best):
        values["valid_step"] = kept.step
        values.update({f"valid_{name}": value for name, value in kept.metrics.items()})
    return Report({**values, "adapter": args.out, **own}, silent=report.rank > 0)
