"""The program that holds a W&B run. It answers each line of JSON on stdin with one on stdout.

In a process of its own, W&B cannot prompt for a login, take over the trainer's output or hold
up its exit. This file is run by its path, and imports nothing of pymlxc.
"""

import importlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

# W&B's own step may never go back, which a resume after a kill does.
AXIS = "train/step"


def define_axis(run: Any) -> None:
    """Have W&B draw our figures against the training step."""
    run.define_metric(AXIS)
    for figures in ("train/*", "validation/*"):
        run.define_metric(figures, step_metric=AXIS)


def log_points(run: Any, points: Iterable[tuple[int, Mapping[str, float]]]) -> None:
    """Log each step's figures."""
    for step, figures in points:
        run.log({**figures, AXIS: step})


def _start(request: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    wandb, trouble = importlib.import_module("wandb"), ""
    try:
        run = wandb.init(**request)
    except Exception as error:  # no login, or no server; any other fault comes up again
        trouble = str(error) or type(error).__name__
        run = wandb.init(**request, mode="offline")
    define_axis(run)
    place = "" if run.disabled else os.path.dirname(run.dir) if run.offline else run.url
    return run, {"place": place, "offline": run.offline, "trouble": trouble}


def _serve() -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # What W&B prints is no answer.
        run = None
        try:
            for line in sys.stdin:
                request = json.loads(line)
                answer: dict[str, Any] = {}
                if "start" in request:
                    run, answer = _start(request["start"])
                elif "points" in request:
                    log_points(run, request["points"])
                elif run is not None:
                    run.finish(exit_code=request["exit_code"])
                    run = None
                print(json.dumps(answer), file=answers)
        except Exception as error:
            print(json.dumps({"error": str(error) or type(error).__name__}), file=answers)
        if run is not None:  # The trainer was killed.
            run.finish(exit_code=1)


if __name__ == "__main__":
    _serve()
