"""/proc/PID/stat and other kernel files. The MPI keeper loads this module, so it imports only the standard library."""

import os
from typing import NamedTuple

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_MIB = os.sysconf("SC_PAGE_SIZE") / 2**20
_KERNEL_THREAD = 0x00200000


class Stat(NamedTuple):
    """`cpu_s` includes the children that the process has waited for."""

    pid: int
    name: str
    parent: int
    group: int
    session: int
    start_ns: int
    cpu_s: float
    memory_mib: float
    threads: int
    core: int
    is_thread: bool
    is_zombie: bool


def read_all(path: str) -> bytes:
    """A file's content, or nothing if it is gone or forbidden. Unlike `read_small`, it gets all of a long list."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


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


def read_total(path: str, *names: bytes) -> int | None:
    """The sum of the numbers that follow these names in a file such as /proc/meminfo. None if it has none of them."""
    words = (read_small(path) or b"").split()
    values = [int(words[words.index(name) + 1]) for name in names if name in words]
    return sum(values) if values else None


def read_queued_s(pid: int) -> float:
    """How long the process has waited for a core so far."""
    fields = (read_small(f"/proc/{pid}/schedstat") or b"").split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else 0


def read_stat(pid: int, root: str = "/proc", suspended_ns: int = 0) -> Stat | None:
    """`start_ns` counts from boot. Given how long the machine was suspended, it is on the monotonic clock."""
    head, closed, tail = (read_small(f"{root}/{pid}/stat") or b"").rpartition(b")")
    fields = tail.split(None, 37)
    if not closed or len(fields) < 37:
        return None
    return Stat(
        pid=pid,
        name=head.partition(b"(")[2].decode(errors="backslashreplace"),
        parent=int(fields[1]),
        group=int(fields[2]),
        session=int(fields[3]),
        start_ns=int(fields[19]) * 10**9 // _TICKS_A_SECOND - suspended_ns,
        cpu_s=sum(map(int, fields[11:15])) / _TICKS_A_SECOND,
        memory_mib=int(fields[21]) * _PAGE_MIB,
        threads=int(fields[17]),
        core=int(fields[36]),
        is_thread=bool(int(fields[6]) & _KERNEL_THREAD) or fields[35] == b"-1",
        # A process whose first thread has ended shows as a zombie too, but has more threads.
        is_zombie=fields[0] == b"Z" and int(fields[17]) <= 1,
    )
