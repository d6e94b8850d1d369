"""What one thread is doing, from /proc. None of this needs the right to trace it."""

import os
import re
import time
from functools import cache

from fallow.model.samples.threads import State
from fallow.probes.proc_stat import read_all, read_small

# By the kernel function in which a thread waits. NFS, Lustre, GPFS, BeeGFS and FUSE can wait in state S as well as D.
_WAITS = (
    (State.READING_PIPE, re.compile(rb"pipe_(read|wait)|wait_for_partner")),
    (State.WAITING, re.compile(rb"futex|pipe|unix_|^do_wait|kernel_clone|vfork|^(_?nv|os_|uvm|amdgpu|kfd|dma_fence)")),
    (State.SLEEPING, re.compile(rb"nanosleep")),
    (State.NETWORK, re.compile(rb"^(sk_|tcp_|wait_woken|ib_)")),
    (
        State.STORAGE,
        re.compile(
            rb"folio_wait|on_page|lock_page|io_schedule|dirty_pages|io_?getevents|read_events|request_wait_answer|fuse"
            rb"|nfs|rpc_|ptlrpc|^(cl|osc|ldlm|obd|ll)_|^cxi|mmfs|fhgfs|beegfs|ceph"
        ),
    ),
)
_TICK_US = 1_000_000 // os.sysconf("SC_CLK_TCK")
_LOCKS = re.compile(rb"rwsem|mutex")


def process_cpu_ns(pid: int) -> int:
    """The CPU time of all of a process's threads, in one system call. Raises OSError once the process has gone."""
    # This is how clock_getcpuclockid numbers a process's clock.
    return time.clock_gettime_ns(~pid << 3 | 2)


def thread_ids(pid: int) -> list[int]:
    return [int(name) for name in os.listdir(f"/proc/{pid}/task")]  # noqa: PTH208


def own_id(pid: int, tid: int) -> int:
    """The id by which a thread knows itself, which differs in a container."""
    ids = read_all(f"/proc/{pid}/task/{tid}/status").partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return int(ids[-1]) if ids else tid


class Thread:
    def __init__(self, pid: int, tid: int) -> None:
        self._folder = f"/proc/{pid}/task/{tid}/"
        self._kernel_us = 0

    def times_ns(self) -> tuple[int, int] | None:
        """How long it has run, and has waited for a core. None if the kernel does not count that."""
        fields = (read_small(self._folder + "schedstat") or b"").split()
        return (int(fields[0]), int(fields[1])) if fields and fields[2] != b"0" else None

    def transfers(self) -> tuple[int, int, int]:
        """Its kernel time in µs as of the last `state`, and the KiB that it has read from storage and written."""
        words = (read_small(self._folder + "io") or b"").split()
        counts = dict(zip(words[::2], words[1::2], strict=False))
        return self._kernel_us, int(counts.get(b"read_bytes:", 0)) >> 10, int(counts.get(b"write_bytes:", 0)) >> 10

    def state(self, *, sleeps_in_select: bool) -> State | None:
        """None if it has ended. Python before 3.11 `sleeps_in_select`."""
        fields = (read_small(self._folder + "stat") or b"").rpartition(b") ")[2].split(None, 13)
        if not fields or (letter := fields[0]) in (b"Z", b"X"):
            return None
        self._kernel_us = int(fields[12]) * _TICK_US
        if letter == b"R":
            return State.RUNNING
        channel = read_small(self._folder + "wchan") or b""
        # A prompt waits in the same kernel function as a socket. The call's first argument is the descriptor.
        if channel == b"wait_woken" and (read_small(self._folder + "syscall") or b"").split()[1:2] == [b"0x0"]:
            return State.WAITING
        return State.SLEEPING if sleeps_in_select and channel.startswith(b"do_select") else state_of(letter, channel)


@cache
def state_of(letter: bytes, wait_channel: bytes) -> State:
    """The state of a thread that is not running, from its letter in `ps` and the kernel function that it waits in."""
    for state, pattern in _WAITS:
        if pattern.search(wait_channel):
            return state
    return State.STORAGE if letter == b"D" and not _LOCKS.search(wait_channel) else State.WAITING
