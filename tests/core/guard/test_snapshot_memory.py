"""How the free memory is read from the kernel's files, on each kind of host."""

import math

import pytest

from clipcore._guard import _snapshot_memory

GROUPS = "sys/fs/cgroup"
JOB = f"{GROUPS}/slurm/job_7"
HOSTS = {
    "no limit": ({"proc/self/cgroup": "0::/\n", f"{GROUPS}/memory.max": "max\n"}, 1024_000),
    "a container whose pinned memory counts as shared": (
        {
            "proc/self/cgroup": "0::/\n",
            f"{GROUPS}/memory.max": "10000\n",
            f"{GROUPS}/memory.current": "9000\n",
            f"{GROUPS}/memory.stat": "anon 1000\nshmem 7700\ninactive_file 200\nactive_file 100\n",
        },
        1300,
    ),
    "a Slurm job, whose limit is on an ancestor": (
        {
            "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
            f"{JOB}/step_0/memory.max": "max\n",
            f"{JOB}/step_0/memory.current": "10\n",
            f"{JOB}/memory.max": "5000\n",
            f"{JOB}/memory.current": "3000\n",
        },
        2000,
    ),
    "version 1, with only the container's own group mounted": (
        {
            "proc/self/cgroup": "7:cpu:/other\n6:blkio,memory:/docker/abc\n",
            f"{GROUPS}/memory/memory.limit_in_bytes": "8000\n",
            f"{GROUPS}/memory/memory.usage_in_bytes": "5000\n",
            f"{GROUPS}/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
        },
        3500,
    ),
    "gVisor, which has no statistics": (
        {
            "proc/self/cgroup": "6:memory:/\n",
            f"{GROUPS}/memory/memory.limit_in_bytes": f"{2**63 - 1}\n",
            f"{GROUPS}/memory/memory.usage_in_bytes": "5000\n",
        },
        1024_000,
    ),
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_tightest_memory_limit_counts(host, monkeypatch, tmp_path):
    files, expected = HOSTS[host]
    for name, text in {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:  1000 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(_snapshot_memory, "_ROOT", tmp_path)
    assert _snapshot_memory.free_memory() == expected


def test_a_host_without_the_kernels_files_has_no_known_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(_snapshot_memory, "_ROOT", tmp_path)
    assert _snapshot_memory.free_memory() == math.inf
