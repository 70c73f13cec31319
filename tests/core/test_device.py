"""Devices, streams and memory counters."""

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core import distributed


def test_the_device_is_restored_after_an_exception():
    before = mx.default_device()
    with pytest.raises(KeyError), mx.using_device("cpu"):
        assert mx.default_stream() == mx.default_cpu_stream()
        raise KeyError
    assert mx.default_device() is before is (mx.DEVICE_GPU if mx.gpu_available() else mx.DEVICE_CPU)


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match='"cpu" or "gpu"'):
        mx.set_default_device("tpu")
    if not mx.gpu_available():
        assert not mx.metal_available()
        with pytest.raises(ValueError, match="no GPU"):
            mx.default_gpu_stream()


def test_descriptions():
    mx.init()
    assert mx.available()
    assert mx.provider_info()["mlx"] == mx.version()
    assert mx.provider_info()["device_name"] == mx.get_device_info().name != ""


def test_counters_follow_an_array():
    mx.runtime_gc()
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    array = mx.from_numpy(np.ones(2**22, np.uint8))
    assert mx.get_peak_memory() >= mx.get_active_memory() >= before + 2**22
    mx.free(array)
    mx.clear_cache()
    assert (mx.get_active_memory(), mx.get_cache_memory()) == (before, 0)


def test_limits_return_the_previous_one():
    previous = mx.set_memory_limit(2**33)
    assert mx.set_memory_limit(previous) == 2**33
    for set_limit in (mx.set_memory_limit, mx.set_cache_limit, mx.set_wired_limit):
        with pytest.raises(ValueError, match="number of bytes"):
            set_limit(-1)


def test_joining_a_launch_that_is_not_there_raises():
    with pytest.raises(RuntimeError, match="ring"):
        distributed.init(True, "ring")
    with pytest.raises(ValueError, match="back end"):
        distributed.init(True, "%n")
