"""How much more memory this process's job may take. Standard library only, for the keeper."""

import os
from collections.abc import Iterator

from fallow.probes.proc_stat import read_all, read_total

# By cgroup version: the limit, and the entry of memory.stat for what cannot be dropped.
_LIMITS = {"memory.max": b"anon", "memory.limit_in_bytes": b"total_rss"}


class Memory:
    def __init__(self, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> None:
        self._meminfo = f"{proc}/meminfo"
        self._limited = [
            (int(limit), f"{folder}/memory.stat", entry)
            for folder in _ancestors(read_all(f"{proc}/self/cgroup"), cgroups)
            for name, entry in _LIMITS.items()
            if (limit := read_all(f"{folder}/{name}").strip()).isdigit() and int(limit) < 2**60
        ]

    def free_mib(self) -> float:
        """The least that the node or any control group above this process has left."""
        left = [limit - (read_total(stat, entry) or 0) for limit, stat, entry in self._limited]
        available_kib = read_total(self._meminfo, b"MemAvailable:") or 0
        return max(0, min([1024 * available_kib, *left])) / 2**20


def _ancestors(listing: bytes, root: str) -> Iterator[str]:
    for line in os.fsdecode(listing).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            parts = path.strip("/").split("/")
            yield from ("/".join([root, controllers, *parts[:depth]]) for depth in range(len(parts) + 1))
