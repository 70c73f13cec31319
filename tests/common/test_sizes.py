"""Sizes as people write them, and the limits that the system's files report."""

import resource

import pytest

from pymlxc.common import containers, host_memory
from pymlxc.common.sizes import SIZE, size_in_bytes, size_text


@pytest.fixture
def system_files(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(containers, "_ROOT", tmp_path)
    return write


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
def test_a_container_has_less_room_than_its_computer(system_files, monkeypatch, files, free):
    machine = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:   8000 kB\nSwapFree: 2 kB\n"}
    system_files(machine | files)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert host_memory.host_room() == (free, free + 2048)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1000, 1000))
    assert host_memory.host_room() == (1000, 1000)


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("", {}, 0),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 0),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "2000", "cpu/cpu.cfs_period_us": "1000"}, 2),
        ("3:cpuset:/", {"cpu/cpu.cfs_quota_us": "2000", "cpu/cpu.cfs_period_us": "1000"}, 0),
    ],
)
def test_a_container_may_have_the_time_of_only_some_cpus(system_files, groups, files, quota):
    system_files({f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()})
    system_files({"proc/self/cgroup": f"{groups}\n"})
    assert containers.cpu_quota() == quota
