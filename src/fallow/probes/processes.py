"""The host's processes, from /proc.

psutil knows no cgroups, and its start times move when the clock is stepped, so these few files are read directly.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fallow.model.devices import MIB
from fallow.model.records import NS

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_MIB = os.sysconf("SC_PAGE_SIZE") / MIB
# The inode of the machine's own namespace of process ids.
_HOST_PIDS = 0xEFFFFFFC
_KERNEL_THREAD = 0x00200000


class Stat(NamedTuple):
    """`start_ns` is on the monotonic clock. `cpu_s` includes the children that the process has waited for."""

    name: str
    parent: int
    start_ns: int
    cpu_s: float
    memory_mib: float
    is_thread: bool
    is_zombie: bool


def read_small(path: str) -> bytes | None:
    """A kernel file's content, or None if it is gone or forbidden. Buffered files cost much more."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        content = chunk = os.read(descriptor, 4096)
        while len(chunk) >= 4096:
            content += (chunk := os.read(descriptor, 65536))
        return content
    except OSError:
        return None
    finally:
        os.close(descriptor)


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
        """The id that the kernel gave out last, if it tells."""
        found = (read_small(f"{self._root}/sys/kernel/ns_last_pid") or b"").strip()
        return int(found) if found.isdigit() else None

    def stat(self, pid: int) -> Stat | None:
        head, closed, tail = (read_small(f"{self._root}/{pid}/stat") or b"").rpartition(b")")
        fields = tail.split(None, 36)
        if not closed or len(fields) < 36:
            return None
        return Stat(
            name=text(head.partition(b"(")[2]),
            parent=int(fields[1]),
            start_ns=int(fields[19]) * NS // _TICKS_A_SECOND - self._suspended_ns,
            cpu_s=sum(map(int, fields[11:15])) / _TICKS_A_SECOND,
            memory_mib=int(fields[21]) * _PAGE_MIB,
            is_thread=bool(int(fields[6]) & _KERNEL_THREAD) or fields[35] == b"-1",
            # A process whose first thread has ended shows as a zombie too, but has more threads.
            is_zombie=fields[0] == b"Z" and int(fields[17]) <= 1,
        )

    def uid(self, pid: int) -> int | None:
        """The real one, which running a set-user-id program does not change."""
        fields = (read_small(f"{self._root}/{pid}/status") or b"").partition(b"\nUid:")[2].split(None, 1)
        return int(fields[0]) if fields else None

    def title(self, pid: int) -> str:
        return text((read_small(f"{self._root}/{pid}/cmdline") or b"").partition(b"\0")[0])

    def cgroups(self, pid: int) -> str:
        return text(read_small(f"{self._root}/{pid}/cgroup") or b"")

    def environment(self, pid: int) -> dict[bytes, bytes] | None:
        """As the process was started. Another user's needs privilege."""
        content = read_small(f"{self._root}/{pid}/environ")
        if content is None:
            return None
        return {
            name: value for item in content.split(b"\0") for name, equals, value in [item.partition(b"=")] if equals
        }

    def marked(self, variable: bytes, is_ours: Callable[[bytes], bool]) -> set[int]:
        """This user's processes that were started with such a value of the variable."""
        own = (pid for pid in self.pids() if self.uid(pid) == os.getuid())
        return {pid for pid in own if is_ours((self.environment(pid) or {}).get(variable, b""))}
