"""How many cores and open files this process may use."""

import contextlib
import math
import os
import sys
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """A container sees all of its host's cores, and may have a quota of far fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas()])


def _quotas() -> list[int]:
    """Of this process's control group and of those above it, in both versions of Linux's files."""
    lines = OWN_CGROUP.read_text().splitlines() if OWN_CGROUP.exists() else []
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines if line.startswith("0::")]
    sources = [[CGROUPS / folder / "cpu.max"] for group in groups for folder in (group, *group.parents)]
    quotas = []
    for files in (*sources, [CGROUPS / "cpu/cpu.cfs_quota_us", CGROUPS / "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            quota, period = (int(word) for file in files for word in file.read_text().split())
            quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def allow_open_files(wanted: int) -> int:
    """Raises this process's limit as far as it may go towards `wanted`, and returns how many of them it has."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    possible = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < possible:
        resource.setrlimit(resource.RLIMIT_NOFILE, (possible, hard))
    return possible
