"""Training against PyTorch with PEFT and against mlx-lm."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import workloads
from contest import Contest, python

import pymlxc as mlx
from pymlxc.core.kernels.cpu import fastest_precision

BATCH_SIZE = 4
BFLOAT16_TOLERANCE = 0.02


class Contender(NamedTuple):
    name: str
    worker: str
    adapter_format: str = "go-mlx"
    task: str = "train"
    sort: bool = False  # Batches rows of like length, which saves padding.
    tolerance: float | None = 1e-4  # For the first loss, against pymlxc's.
    rounds: int = 3
    checkpointed: bool = False  # Recomputes each layer in the backward pass.
    precision: str = "auto"  # Of products on a CPU. For PyTorch, auto is float32.
    fla: bool = False  # transformers may use the Triton kernels of flash-linear-attention.
    mixed: bool = False  # PyTorch multiplies in bfloat16, and keeps float32 weights.
    compiled: bool = True  # mlx-lm compiles its whole step.
    threads: int = 0  # Of pymlxc's kernels. 0 is one for each CPU.
    copies: int = 1  # Of pymlxc, for the worker that runs them side by side.


OURS = Contender("pymlxc", "with_pymlxc")
HAND_WRITTEN = Contender("pymlxc, hand-written loop", "with_pymlxc", task="hand_written_loop")
# These meet PyTorch in float32. bench_cores.py has both in bfloat16.
WIDE = OURS._replace(precision="float32")
FOUR_BIT = WIDE._replace(name="pymlxc, 4-bit base", tolerance=None)
FLOAT32 = WIDE._replace(name="pymlxc, float32 base")
TORCH = Contender("PyTorch + PEFT", "with_torch", "peft")
TORCH_SORTED = TORCH._replace(name="PyTorch + PEFT, length-sorted", sort=True)
MLX_LM = Contender("mlx-lm", "with_mlx", "mlx-lm", tolerance=BFLOAT16_TOLERANCE)
OURS_CHECKPOINTED = OURS._replace(name="pymlxc, checkpointed", checkpointed=True)
# Its delta rule is a loop over tokens, and a step unrolled from that takes minutes to compile.
MLX_LM_UNCOMPILED = MLX_LM._replace(name="mlx-lm, not compiled", compiled=False, rounds=1)
MLX_LM_CHECKPOINTED = MLX_LM_UNCOMPILED._replace(
    name="mlx-lm, not compiled, checkpointed", checkpointed=True
)
TORCH_FLA = TORCH._replace(name="PyTorch + PEFT + flash-linear-attention", fla=True)
PRODUCTS = Contender("NumPy's matrix products alone", "products_alone", tolerance=None)

needs_gpu = pytest.mark.skipif(not mlx.gpu_available(), reason="there is no GPU")


def among(*contenders: Contender) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("contender", contenders, ids=lambda contender: contender.name)


class Race:
    """Enters one contender in a training work."""

    def __init__(
        self, benchmark: Any, contest: Contest, contender: Contender, folder: Path
    ) -> None:
        self._benchmark, self._contest, self._contender = benchmark, contest, contender
        self._folder = folder

    def run(
        self,
        name: str,
        device: str,
        model: Path,
        rows: list[workloads.Row],
        batch_size: int = BATCH_SIZE,
        targets: tuple[str, ...] = workloads.Q_AND_V,
        rank: int = workloads.RANK,
    ) -> None:
        """Without `targets`, the whole model is trained."""
        contender, folder = self._contender, self._folder / "adapter"
        adapter = targets and workloads.adapter(
            model, contender.adapter_format, folder, targets, rank
        )
        mlx.clear_cache()
        work = {"name": name, "task": contender.task, "device": device, "sort": contender.sort}
        work |= {"model": str(model), "adapter": str(adapter or ""), "mixed": contender.mixed}
        work |= {"precision": contender.precision, "compiled": contender.compiled}
        work |= {"checkpointed": contender.checkpointed, "fla": contender.fla}
        work |= {"copies": contender.copies}
        self._contest.enter(
            self._benchmark,
            contender.name,
            python(contender.worker),
            {**work, "rows": rows, "batch_size": batch_size, "lr": 1e-4},
            BFLOAT16_TOLERANCE if device == "gpu" else contender.tolerance,
            contender.rounds,
            {"PYMLXC_NUM_THREADS": str(contender.threads)} if contender.threads else None,
        )


@pytest.fixture
def race(benchmark: Any, contest: Contest, contender: Contender, tmp_path: Path) -> Race:
    return Race(benchmark, contest, contender, tmp_path)


# One step of mlx-lm takes over a minute on a Linux CPU.
@among(
    *(each._replace(rounds=9) for each in (WIDE, HAND_WRITTEN, PRODUCTS, TORCH)),
    MLX_LM._replace(rounds=1),
)
def bench_cpu_full_rows(race: Race) -> None:
    rows = workloads.random_rows([128] * BATCH_SIZE, [1] * BATCH_SIZE, 49152)
    race.run("CPU, SmolLM2-135M, 4 x 128", "cpu", workloads.smol(), rows)


@among(WIDE, FOUR_BIT, FLOAT32, TORCH, TORCH_SORTED)
def bench_cpu_chats(race: Race, contest: Contest, contender: Contender) -> None:
    copies = {FOUR_BIT: workloads.smol_4_bit, FLOAT32: workloads.smol_float32}
    model = copies[contender](contest.folder) if contender in copies else workloads.smol()
    race.run("CPU, SmolLM2-135M, WikiSQL chats", "cpu", model, workloads.wikisql_chats(16))


@among(
    OURS,
    TORCH._replace(name="PyTorch"),
    TORCH._replace(name="PyTorch, bfloat16 autocast", mixed=True, tolerance=BFLOAT16_TOLERANCE),
)
def bench_cpu_full_fine_tuning(race: Race, contender: Contender) -> None:
    if contender.mixed and fastest_precision() != "bfloat16":
        pytest.skip("this CPU has no bfloat16 products, and PyTorch would take minutes a step")
    rows = workloads.random_rows([128] * BATCH_SIZE, [1] * BATCH_SIZE, 49152)
    race.run("CPU, SmolLM2-135M, all weights, 4 x 128", "cpu", workloads.smol(), rows, targets=())


@needs_gpu
@among(OURS, MLX_LM, TORCH)
def bench_gpu_experts(race: Race, contest: Contest) -> None:
    rows = workloads.random_rows([1024] * 24, [1] * 24, workloads.SMALL_MIXTURE["vocab_size"])
    race.run("GPU, 8 of 32 experts, 4 x 1024", "gpu", workloads.small_mixture(contest.folder), rows)


@needs_gpu
@among(OURS, OURS_CHECKPOINTED, MLX_LM_UNCOMPILED, MLX_LM_CHECKPOINTED, TORCH, TORCH_FLA)
def bench_gpu_delta_rule(race: Race, contest: Contest, contender: Contender) -> None:
    # Without checkpoints, mlx-lm keeps several states of a megabyte for each token and layer.
    if contender == MLX_LM_UNCOMPILED and mlx.get_device_info().memory_size < 110e9:
        pytest.skip("mlx-lm needs a larger GPU")
    if contender.fla and not find_spec("fla"):
        pytest.skip("flash-linear-attention is not installed")
    steps = 10 if contender.worker == OURS.worker else 1  # A peer's step takes a second or more.
    rows = workloads.random_rows([2048] * steps, [1] * steps, workloads.QWEN3_5["vocab_size"])
    model = workloads.qwen3_5_shape(contest.folder)
    race.run("GPU, Qwen3.5-0.8B, 1 x 2048", "gpu", model, rows, 1, workloads.EVERY_PROJECTION)
