"""Sizes as people write them, and the memory that the system's files report."""

import resource

import pytest

from pymlxc.common import host_memory
from pymlxc.common.sizes import SIZE, size_in_bytes, size_text


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *(("12GB", 12 * 10**9), ("12GiB", 12 * 2**30), ("800MB", 8 * 10**8), (" 1.5 gb ", 15e8)),
        *(("512Mi", 2**29), ("2G", 2e9), ("8e9", 8e9), (4096, 4096), (2e9, 2e9), ("0", 0)),
    ],
)
def test_sizes_are_read(text, size):
    SIZE.check("memory_limit", text)
    assert size_in_bytes(text) == size
    assert size_in_bytes(size_text(size)) == pytest.approx(size, rel=0.005)


@pytest.mark.parametrize(
    "text",
    ["", "GB", "12", 12, "-1GB", "1,5GB", "12XB", "50%", "nan", float("inf"), "9e99TB", True],
)
def test_bad_sizes_are_refused(text):
    with pytest.raises((ValueError, TypeError), match="memory_limit must be a size such as 12GB"):
        SIZE.check("memory_limit", text)


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8000 * 1024),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "max\n"}, 8000 * 1024),
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/memory.max": "9000\n",
                "sys/fs/cgroup/a/memory.current": "5000\n",
                "sys/fs/cgroup/a/memory.stat": "anon 4400\nactive_file 200\ninactive_file 300\n"
                "slab_reclaimable 70\nslab_unreclaimable 30\n",
            },
            4570,
        ),
        (
            {"proc/spl/kstat/zfs/arcstats": "c_min    4    100\nsize    4    900\nl2_size  4  7\n"},
            8000 * 1024 + 800,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "7000\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
            },
            6050,
        ),
    ],
)
def test_a_container_has_less_room_than_its_computer(tmp_path, monkeypatch, files, free):
    machine = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:   8000 kB\nSwapFree: 2 kB\n"}
    for name, text in (machine | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert host_memory.host_room() == (free, free + 2048)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1000, 1000))
    assert host_memory.host_room() == (1000, 1000)
