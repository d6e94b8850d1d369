"""What running processes cost."""

import re
import time
from pathlib import Path


def cpu_s(pid):
    """The process's CPU clock, which includes its threads that have ended."""
    return time.clock_gettime((~pid << 3) | 2)


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def children_of(pid):
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            stats[int(path.parent.name)] = path.read_bytes()
        except OSError:
            continue
    return [child for child, stat in stats.items() if int(stat.rpartition(b")")[2].split()[1]) == pid]
