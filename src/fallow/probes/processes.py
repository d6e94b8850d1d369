"""The host's processes, from /proc.

psutil knows no cgroups, and its start times move when the clock is stepped, so these few files are read directly.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fallow.probes.proc_stat import Stat, read_small, read_stat, read_total

# The inode of the machine's own namespace of process ids.
_HOST_PIDS = 0xEFFFFFFC


def in_container() -> bool:
    """Whether process ids here differ from the host's, which are those that the driver gives."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino != _HOST_PIDS
    except OSError:
        return False


def is_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def signal_all(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


class Proc:
    def __init__(self, root: Path = Path("/proc")) -> None:
        self._root = str(root)
        self._suspended_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns()

    def pids(self) -> set[int]:
        return {int(name) for name in os.listdir(self._root) if name.isdecimal()}  # noqa: PTH208

    def last_pid(self) -> int | None:
        """The process id that the kernel gave out last, if it tells."""
        found = (read_small(f"{self._root}/sys/kernel/ns_last_pid") or b"").strip()
        return int(found) if found.isdigit() else None

    def stat(self, pid: int) -> Stat | None:
        return read_stat(pid, self._root, self._suspended_ns)

    def own_share_mib(self, pid: int) -> float | None:
        """The process's memory, with each page divided among all that have it. Another user's needs privilege."""
        kib = read_total(f"{self._root}/{pid}/smaps_rollup", b"Pss:")
        return None if kib is None else kib / 1024

    def uid(self, pid: int) -> int | None:
        """The process's real uid, which running a set-user-id program does not change."""
        fields = (read_small(f"{self._root}/{pid}/status") or b"").partition(b"\nUid:")[2].split(None, 1)
        return int(fields[0]) if fields else None

    def title(self, pid: int) -> str:
        return text((read_small(f"{self._root}/{pid}/cmdline") or b"").partition(b"\0")[0])

    def cgroups(self, pid: int) -> str:
        return text(read_small(f"{self._root}/{pid}/cgroup") or b"")

    def environment(self, pid: int) -> dict[bytes, bytes] | None:
        """The environment that the process started with, or None. Reading another user's needs privilege."""
        content = read_small(f"{self._root}/{pid}/environ")
        if content is None:
            return None
        entries = (item.partition(b"=") for item in content.split(b"\0"))
        return {name: value for name, equals, value in entries if equals}

    def marked(self, variable: bytes, is_ours: Callable[[bytes], bool]) -> set[int]:
        """This user's processes whose starting value of `variable` satisfies `is_ours`."""
        own = (pid for pid in self.pids() if self.uid(pid) == os.getuid())
        return {pid for pid in own if is_ours((self.environment(pid) or {}).get(variable, b""))}
