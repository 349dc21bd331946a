"""The memory limit of this process."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

PROCESS_CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_memory_limit() -> int:
    """Return the lower of physical memory and any cgroup limit (containers, SLURM), in bytes."""
    limits = [psutil.virtual_memory().total]
    for file in _list_limit_files():
        with suppress(OSError, ValueError):  # Without a limit, it is absent or says "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _list_limit_files() -> list[Path]:
    """Return the limit files of this process's cgroup and its ancestors, for cgroups v1 and v2."""
    files = []
    lines = PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for directory in (group, *group.parents):
            if not controllers:
                files.append(CGROUP_ROOT / directory / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes")
    return files
