"""Rank 16 on every projection, on 2 and on 16 CPU cores, against PyTorch in both precisions."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest
import workloads
from bench_training import BATCH_SIZE, BFLOAT16_TOLERANCE, OURS, TORCH, Race, among, race as race
from contest import Contest

RANK = 16
OURS_FLOAT32 = OURS._replace(name="pymlxc, `--precision float32`", precision="float32")
TWO_THREADS = OURS._replace(name="pymlxc, 2 threads", threads=2)
EIGHT_RUNS = TWO_THREADS._replace(
    name="pymlxc, 8 separate runs of 2 threads", worker="side_by_side", copies=8
)
TORCH_FLOAT32 = TORCH._replace(name="PyTorch + PEFT, float32")
TORCH_BFLOAT16 = TORCH._replace(
    name="PyTorch + PEFT, bfloat16", precision="bfloat16", mixed=True, tolerance=BFLOAT16_TOLERANCE
)
TORCHES_SORTED = [
    each._replace(name=f"{each.name}, length-sorted", sort=True)
    for each in (TORCH_FLOAT32, TORCH_BFLOAT16)
]
pytestmark = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this is not Linux")


def _place_in_core(cpu: int) -> int:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return int(siblings.exists() and not siblings.read_text().startswith(str(cpu)))


@pytest.fixture
def cores(request: pytest.FixtureRequest) -> Iterator[int]:
    """Confines the contenders to this many CPUs, taking hyperthreads last."""
    allowed, count = os.sched_getaffinity(0), request.param
    if len(allowed) < count:
        pytest.skip(f"there are not {count} CPUs")
    os.sched_setaffinity(0, sorted(sorted(allowed), key=_place_in_core)[:count])
    yield count
    os.sched_setaffinity(0, allowed)


def _full_rows() -> list[workloads.Row]:
    return workloads.random_rows([256] * BATCH_SIZE, [1] * BATCH_SIZE, 49152)


def _run(race: Race, contest: Contest, name: str, rows: list[workloads.Row]) -> None:
    model = workloads.smol_shape(contest.folder)
    race.run(name, "cpu", model, rows, BATCH_SIZE, workloads.EVERY_PROJECTION, RANK)


@among(OURS, OURS_FLOAT32, TORCH_FLOAT32, TORCH_BFLOAT16)
@pytest.mark.parametrize("cores", [2, 16], indirect=True)
def bench_full_rows(race: Race, contest: Contest, cores: int) -> None:
    _run(race, contest, f"{cores} cores, every projection, 4 x 256", _full_rows())


@among(*(each._replace(rounds=9) for each in (OURS, TWO_THREADS)), EIGHT_RUNS)
@pytest.mark.parametrize("cores", [16], indirect=True)
def bench_threads(race: Race, contest: Contest, cores: int) -> None:
    _run(race, contest, f"{cores} threads against 2, every projection, 4 x 256", _full_rows())


@among(OURS, *TORCHES_SORTED)
@pytest.mark.parametrize("cores", [2], indirect=True)
def bench_chats(race: Race, contest: Contest, cores: int) -> None:
    rows = workloads.wikisql_chats(16)
    _run(race, contest, f"{cores} cores, every projection, WikiSQL chats", rows)
