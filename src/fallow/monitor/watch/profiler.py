"""Sampling the command's threads about ten times a second, on the clock of the GPUs' samples."""

import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from fallow.model.samples.records import NS, Frame, Member, Record, Threads
from fallow.model.samples.threads import PACKED, ThreadSample
from fallow.monitor.attribution.processes import Process
from fallow.monitor.watch.family import Family
from fallow.monitor.watch.traced import Opener, Traced
from fallow.probes.python import interpreter

# The pause varies, so that the samples cannot keep step with the program.
_PAUSE_S = 0.05, 0.15
_TICKS_A_BURST, _TICKS_A_LISTING = 20, 3
# Past this long a run, or this many threads, only a share of the bursts is sampled. So the size stays small.
_WHOLE_S, _WHOLE_THREADS = 900, 40
_MOST_FRAMES, _MOST_PROCESSES = 50_000, 400
_RANK_VARIABLES = {b"OMPI_COMM_WORLD_RANK", b"PMI_RANK", b"PMIX_RANK"}


class Profiler:
    """Without an `opener`, no stacks are read. `most_cpus` is what Slurm gave, for a job that is not bound to them."""

    def __init__(
        self, family: Family, opener: Opener | None, most_cpus: int | None, write: Callable[[Sequence[Record]], None]
    ) -> None:
        self._family, self._opener, self._most_cpus, self._write = family, opener, most_cpus, write
        self._stopping = threading.Event()
        self._traced: dict[int, tuple[Process, Traced]] = {}
        self._described: dict[int, Member] = {}
        self._numbers: dict[tuple[int, interpreter.Frame], int] = {}
        self._records: list[Record] = []
        self._cpus = self._threads = 0
        self._sampled_ns = time.monotonic_ns()

    def run(self) -> None:
        began_ns, passed = self._sampled_ns, 0
        while not self._stopping.is_set():
            age_s = (time.monotonic_ns() - began_ns) / NS
            share = min(1, _WHOLE_S / max(1, age_s)) * min(1, _WHOLE_THREADS / max(1, self._threads))
            if random.random() < share:
                self._burst(1 / share, is_after_pause=passed > 0)
                passed = 0
            else:
                passed += 1
                self._stopping.wait(_TICKS_A_BURST * sum(_PAUSE_S) / 2)
        for _, traced in self._traced.values():
            traced.close()

    def stop(self) -> None:
        self._stopping.set()

    def _burst(self, weight: float, *, is_after_pause: bool) -> None:
        if is_after_pause:
            # Only sets the counters from which the first sample's amounts count.
            self._sample()
        for tick in range(_TICKS_A_BURST):
            if self._stopping.wait(random.uniform(*_PAUSE_S)):
                break
            if not tick % _TICKS_A_LISTING:
                self._list()
            if not tick:
                self._count_cpus()
            before_ns, samples = self._sampled_ns, self._sample()
            packed = b"".join([PACKED.pack(*sample) for sample in samples])
            self._records.append(
                Threads(self._sampled_ns, (self._sampled_ns - before_ns) // 1000, self._cpus, packed, weight)
            )
        self._write(self._records)
        self._records = []

    def _sample(self) -> list[ThreadSample]:
        self._sampled_ns = time.monotonic_ns()
        samples = [sample for _, traced in self._traced.values() for sample in traced.samples()]
        self._threads = len(samples)
        for pid, (process, traced) in self._traced.items():
            known = self._described.get(pid)
            if not known or (known.name, known.no_stacks) != (process.stat.name, traced.no_stacks):
                is_rank = not _RANK_VARIABLES.isdisjoint(self._family.proc.environment(pid) or ())
                self._described[pid] = Member(pid, process.stat.parent, process.stat.name, traced.no_stacks, is_rank)
                self._records.append(self._described[pid])
        return samples

    def _list(self) -> None:
        members = self._family.members()
        for pid in [pid for pid, (process, _) in self._traced.items() if members.get(pid) is not process]:
            self._traced.pop(pid)[1].close()
            self._described.pop(pid, None)
        for pid, process in members.items():
            if pid not in self._traced and len(self._traced) < _MOST_PROCESSES:
                self._traced[pid] = process, Traced(pid, self._opener, self._number)

    def _count_cpus(self) -> None:
        allowed: set[int] = set()
        for pid in self._traced:
            with suppress(OSError):
                allowed |= os.sched_getaffinity(pid)
        self._cpus = min(len(allowed), self._most_cpus or len(allowed))

    def _number(self, stack: list[interpreter.Frame]) -> int:
        """Frames form a tree, so a stack is known by the number of its innermost."""
        number = 0
        for frame in reversed(stack):
            if not (inner := self._numbers.get((number, frame))):
                if len(self._numbers) >= _MOST_FRAMES:
                    break
                inner = self._numbers[number, frame] = len(self._numbers) + 1
                self._records.append(Frame(inner, number, *frame))
            number = inner
        return number
