"""The job count under a container's limits, read from files laid out as the kernel does."""

from types import SimpleNamespace

import pytest

from buildkit.base.events import Events
from buildkit.project import jobs

GB = 10**9
V2 = {
    "proc/self/cgroup": "0::/pod/job",
    "sys/fs/cgroup/pod/memory.max": 8 * GB,
    "sys/fs/cgroup/pod/memory.current": 3 * GB,
    "sys/fs/cgroup/pod/memory.stat": f"inactive_file {GB}",
    "sys/fs/cgroup/pod/job/memory.max": "max",
    "sys/fs/cgroup/pod/job/cpu.max": "100000 100000",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GB,
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GB}",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 50000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [V1, V2])
def test_cgroup_limits_win_over_the_hosts_figures(tmp_path, files):
    for name, text in (files | {"proc/meminfo": "MemAvailable: 500000000 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert jobs.capacity(tmp_path) == (1, 6 * GB)


@pytest.mark.parametrize(
    ("given", "env", "peak", "expected", "labels"),
    [
        (None, {}, 0, 4, ["jobs"]),
        (None, {}, GB, 10, ["jobs"]),
        (None, {"MAX_JOBS": "3"}, GB, 3, []),
        (None, {}, 20 * GB, 1, ["jobs"]),
        (16, {}, 0, 16, ["warning"]),
    ],
)
def test_memory_caps_the_jobs(given, env, peak, expected, labels):
    project, events = SimpleNamespace(config=SimpleNamespace(jobs=given), build_env=env), Events()
    assert jobs.choose(project, jobs.Capacity(64, 12 * GB), peak, events) == expected
    assert [event.label for event in events.history] == labels
