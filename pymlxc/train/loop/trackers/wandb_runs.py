"""Weights & Biases: the run that the program has open, or else one of our own."""

import json
import os
import secrets
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pymlxc.common.atomic import write_json
from pymlxc.common.records import from_json, read_json
from pymlxc.train.loop.trackers import wandb_process
from pymlxc.train.loop.trackers.tracker import Point, TrackedRun, Tracker

ADDRESS_FILE = "wandb_run.json"
_DEFAULTS = {
    "WANDB_CONSOLE": "off",
    "WANDB_ERROR_REPORTING": "false",  # It uses the network even in an offline run.
    "WANDB_INIT_TIMEOUT": "20",  # so that a short run still has time to record offline
}


@dataclass
class _Address:
    """What a resume needs to find the same run."""

    id: str
    project: str
    entity: str = ""
    version: int = 1


class WandbRun(Tracker):
    """Reports to `wandb.run` if there is one, and leaves it open."""

    def __init__(self) -> None:
        self._address: _Address | None = None
        self._process: subprocess.Popen[str] | None = None

    def start(self, run: TrackedRun) -> bool:
        file = run.folder / ADDRESS_FILE if run.folder else None
        if run.step and file and file.exists():
            self._address = from_json(_Address, read_json(file))
            if self._address.version > 1:
                raise ValueError(f"{file} is from a later release of pymlxc")
        earlier = self._address if run.step else None
        self._users = getattr(sys.modules.get("wandb"), "run", None)
        self._address = self._join(run) if self._users else self._open(run, earlier)
        if file:
            write_json(file, self._address)
        return earlier is not None and earlier.id == self._address.id

    def write(self, points: Sequence[Point]) -> None:
        if self._users:
            wandb_process.log_points(self._users, points)
        else:
            self._ask(points=points)

    def finish(self, failed: bool) -> None:
        if self._process is not None and not self._users:
            self._ask(exit_code=int(failed))
            self._process.communicate()

    def abandon(self) -> None:
        if self._process is not None:
            self._process.kill()

    def _join(self, run: TrackedRun) -> _Address:
        users: Any = self._users
        if (run.project or users.project, run.name or users.name) != (users.project, users.name):
            run.warn("project_name and run_name do not apply to a W&B run that is already open")
        wandb_process.define_axis(users)
        users.config.setdefaults(run.settings)
        return _Address(users.id, users.project or "", users.entity or "")

    def _open(self, run: TrackedRun, earlier: _Address | None) -> _Address:
        given = os.environ.get
        address = earlier
        if address is None or run.project not in ("", address.project):
            address = _Address(
                given("WANDB_RUN_ID") or secrets.token_hex(4),
                run.project or given("WANDB_PROJECT") or "pymlxc",
                given("WANDB_ENTITY", ""),
            )
        folder = run.folder.resolve() if run.folder else None
        usual_name = folder.name if folder and address is not earlier else None
        self._process = subprocess.Popen(
            [sys.executable, wandb_process.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**_DEFAULTS, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the trainer, which then ends the run properly.
        )
        answer = self._ask(
            start={
                "id": address.id,
                "project": address.project or None,
                "entity": address.entity or None,
                "name": run.name or given("WANDB_NAME") or usual_name,
                "dir": given("WANDB_DIR") or (folder and str(folder)),
                "resume": "allow" if address is earlier else None,
                "config": run.settings,
            }
        )
        place = answer["place"]
        upload = f"upload it with: wandb sync {shlex.quote(place or '')}"
        if answer["trouble"]:
            cause = " ".join(answer["trouble"].split())
            run.warn(f"wandb could not start ({cause}), so it records the run offline; {upload}")
        elif place:
            run.say(
                f"wandb: recording offline; {upload}" if answer["offline"] else f"wandb: {place}"
            )
        return address

    def _ask(self, **request: object) -> dict[str, Any]:
        process, line = self._process, ""
        assert process and process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=process.stdin, flush=True)
            line = process.stdout.readline()
        answer: dict[str, Any] = json.loads(line) if line else {"error": "its process has ended"}
        if "error" in answer:
            with suppress(BrokenPipeError), process:  # which closes its pipes
                process.kill()
            raise RuntimeError(answer["error"])
        return answer
