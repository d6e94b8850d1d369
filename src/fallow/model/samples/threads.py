"""What `watch` samples of a command's threads."""

import struct
from enum import IntEnum
from typing import Literal, NamedTuple

# Why a process has no stacks.
NoStacks = Literal["not_python", "not_allowed", "unknown_python"]


class State(IntEnum):
    """What a thread is doing. The numbers are stored."""

    # On a core, or waiting for one.
    RUNNING = 0
    STORAGE = 1
    NETWORK = 2
    SLEEPING = 3
    # For a lock, a child or a device: for something else to act.
    WAITING = 4
    READING_PIPE = 5


class ThreadSample(NamedTuple):
    """One thread at one moment. The amounts are those since the sample before.

    `stack` is the number of its innermost frame, or 0. `kernel_us` is part of `cpu_us`, and `process_cpu_us` is
    of all the process's threads. `read_kib` came from storage, and not from the page cache.
    """

    pid: int
    tid: int
    state: int
    stack: int
    cpu_us: int
    queued_us: int
    kernel_us: int
    read_kib: int
    written_kib: int
    process_cpu_us: int


PACKED = struct.Struct("<10i")
