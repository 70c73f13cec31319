"""Forked workers, in a process that has MLX's threads and the tokenizer's."""

import os
import signal
import subprocess
import sys

import pytest

from pymlxc.train.data import workers

pytestmark = pytest.mark.skipif(workers._worker_count() < 2, reason="nothing is forked here")

INTERRUPTED = """
import multiprocessing, os, signal, tokenizers
from pymlxc import core as mx
from pymlxc.train.data.workers import ordered_map

backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
work = lambda count: len(backend.encode_batch_fast(["a"] * count))
signal.signal(signal.SIGINT, signal.default_int_handler)
os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGINT))  # as it starts
mx.eval(mx.matmul(mx.ones([64, 64]), mx.ones([64, 64])))
assert list(ordered_map(work, range(60))) == list(range(60))
try:
    for count in ordered_map(work, range(10**6)):
        if count == 60:
            os.killpg(0, signal.SIGINT)
except KeyboardInterrupt:
    print("stopped", multiprocessing.active_children())
"""


def test_forks_are_quiet_and_ctrl_c_leaves_none_behind():
    env = {key: value for key, value in os.environ.items() if key != "TOKENIZERS_PARALLELISM"}
    command = [sys.executable, "-W", "error::DeprecationWarning", "-c", INTERRUPTED]
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, start_new_session=True, timeout=300
    )
    assert (done.stdout, done.stderr) == ("stopped []\n", "")


def test_a_worker_that_is_killed_gives_a_clear_error():
    parent = os.getpid()

    def work(number):
        if number == 30 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ChildProcessError, match="killed, perhaps for lack of memory"):
        list(workers.ordered_map(work, range(100)))
