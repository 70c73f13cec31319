import json
import signal

import numpy as np
import pytest

from pymlxc.train.loop.folder import list_checkpoints
from support.runs import finish, make_trainer, ring, start, weights

pytestmark = pytest.mark.cpu_only

# Seven rows in threes: the ranks get unequal shares, and rank 1 none of each epoch's last batch.
RUN = {"batch_size": 3, "max_steps": 6, "learning_rate": 1e-3, "max_grad_norm": 1.0}


def two_ranks(model, folder, rank_1=None, **settings):
    """Each rank has a folder of its own, as on two machines."""
    processes = []
    for rank, environment in enumerate(ring(folder)):
        own = RUN | settings | (rank_1 if rank == 1 and rank_1 else {})
        out = folder / f"rank-{rank}"
        processes.append(start(model, environment=environment, checkpoint_dir=out, **own))
    outputs = finish(*processes)
    return [process.returncode for process in processes], outputs


def test_two_ranks_equal_one_process_across_a_signal_and_a_resume(model, tmp_path):
    codes, _ = two_ranks(model, tmp_path, rank_1={"signal_at": (2, "SIGTERM")})
    assert codes == [0, -signal.SIGTERM]
    assert list_checkpoints(tmp_path / "rank-0") == [tmp_path / "rank-0" / "step-000002"]

    codes, outputs = two_ranks(model, tmp_path, resume=True)
    assert codes == [0, 0], outputs
    first, second = (json.loads(stdout)["weights"] for stdout, _ in outputs)
    assert first == second
    np.testing.assert_allclose(first, weights(make_trainer(model, **RUN).run()), atol=1e-5, rtol=0)
    assert (tmp_path / "rank-0" / "adapter.safetensors").exists()
    assert not (tmp_path / "rank-1").exists()


def test_a_dead_rank_ends_the_run_with_an_error(model, tmp_path):
    settings = {"checkpoint_every": 2, "distributed_timeout": 5}
    codes, outputs = two_ranks(model, tmp_path, rank_1={"signal_at": (4, "SIGKILL")}, **settings)
    assert codes == [1, -signal.SIGKILL]
    assert "the other ranks" in outputs[0][1]
    assert make_trainer(model, resume_path=tmp_path / "rank-0", **RUN).step == 2


def test_the_watchdog_ends_a_rank_whose_peer_never_comes(model, tmp_path):
    process = start(model, environment=ring(tmp_path)[0], distributed_timeout=0.2)
    ((_, stderr),) = finish(process)
    assert process.returncode == 1
    assert "no answer from the other ranks within 0.2 s" in stderr


def test_a_launch_of_one_process_trains_alone(model, tmp_path, monkeypatch):
    (tmp_path / "hosts.json").write_text("\n")
    monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts.json"))
    monkeypatch.setenv("MLX_RANK", "0")
    assert make_trainer(model, max_steps=1).run().report.samples == 2


def test_ranks_with_different_settings_refuse_to_train(model, tmp_path):
    codes, outputs = two_ranks(model, tmp_path, rank_1={"seed": 3})
    assert codes == [1, 1]
    assert "different data or settings" in outputs[0][1]
    assert "seed was 0 and is now 3" in outputs[1][1]
