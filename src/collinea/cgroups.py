"""Memory limits of Linux control groups, which containers and batch schedulers set and psutil does not report."""

import math
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_POINT = Path("/sys/fs/cgroup")


class _MemoryController(NamedTuple):
    name: str
    """Its name in `MEMBERSHIP_FILE`, and its directory under `MOUNT_POINT`. It is empty in cgroup v2."""
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]
    """The entries of memory.stat that count towards the usage, but that the kernel reclaims on demand."""


_CONTROLLERS = (
    _MemoryController("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    _MemoryController(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
)


def read_available_memory() -> float:
    """Return the bytes that this process can allocate before a cgroup limit is reached, or infinity if none is set."""
    try:
        memberships = [line.split(":", 2) for line in MEMBERSHIP_FILE.read_text(errors="surrogateescape").splitlines()]
    except OSError:
        return math.inf
    # The limits of ancestors apply too. In a container, the mount point itself may be the process's cgroup.
    available_bytes = [
        _read_headroom(MOUNT_POINT / controller.name / cgroup.relative_to("/"), controller)
        for _, controller_names, path in memberships
        for controller in _CONTROLLERS
        if controller.name in controller_names.split(",")
        for cgroup in (PurePosixPath(path), *PurePosixPath(path).parents)
    ]
    return min(available_bytes, default=math.inf)


def _read_headroom(directory: Path, controller: _MemoryController) -> float:
    """Return one cgroup's limit minus its unreclaimable usage, in bytes."""
    try:
        limit = int((directory / controller.limit_file).read_text())
    except OSError, ValueError:  # the cgroup is not mounted, or its limit is "max"
        return math.inf
    usage = 0
    with suppress(OSError):  # sandboxes such as gVisor provide only some of these files
        usage = int((directory / controller.usage_file).read_text())
        statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        usage -= sum(int(statistics.get(key, 0)) for key in controller.page_cache_keys)
    return limit - usage
