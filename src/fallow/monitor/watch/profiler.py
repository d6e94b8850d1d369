"""Sampling the command's threads about ten times a second, on the clock of the GPUs' samples."""

import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from fallow.model.samples.records import Frame, Member, Record, Threads
from fallow.model.samples.threads import PACKED, ThreadSample
from fallow.monitor.attribution.processes import Process
from fallow.monitor.watch.family import Family
from fallow.monitor.watch.traced import Opener, Traced
from fallow.probes.python import interpreter

_TICK_S, _WRITE_EVERY_S = 0.1, 1
# Samples get rarer past this share of a core, this long a run, or this many threads. So cost and size stay small.
_MOST_OF_A_CORE, _WHOLE_S, _WHOLE_THREADS = 0.01, 900, 40
# After a pause of over this many ticks, the counters are also read a tick before the sample, to fit its moment.
_MOST_TICKS_COUNTED = 4
_SMOOTHING = 0.05
_MOST_FRAMES, _MOST_PROCESSES = 50_000, 400
_RANK_VARIABLES = {b"OMPI_COMM_WORLD_RANK", b"PMI_RANK", b"PMIX_RANK"}


class Profiler:
    """Without an `opener`, no stacks are read. `most_cpus` is what Slurm gave, for a job that is not bound to them."""

    def __init__(
        self, family: Family, opener: Opener | None, most_cpus: int | None, write: Callable[[Sequence[Record]], bool]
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
        began, written, cost_s = time.monotonic(), 0.0, 0.0
        while True:
            crowding = max(1, cost_s / _MOST_OF_A_CORE / _TICK_S, self._threads / _WHOLE_THREADS)
            ticks = crowding * max(1, (time.monotonic() - began) / _WHOLE_S)
            # The pause varies, so that the samples cannot keep step with the program.
            if self._stopping.wait(_TICK_S * ticks * random.uniform(0.5, 1.5)):
                break
            now, before_s = time.monotonic(), time.thread_time()
            self._list()
            if ticks > _MOST_TICKS_COUNTED:
                self._sample()
                self._stopping.wait(_TICK_S)
            before_ns, packed = self._sampled_ns, b"".join([PACKED.pack(*sample) for sample in self._sample()])
            elapsed_us = (self._sampled_ns - before_ns) // 1000
            self._records.append(
                Threads(self._sampled_ns, elapsed_us, self._cpus, packed, ticks + (ticks > _MOST_TICKS_COUNTED))
            )
            if now >= written + _WRITE_EVERY_S:
                written = now
                self._flush()
            cost_s += _SMOOTHING * (time.thread_time() - before_s - cost_s)
        self._flush()
        for _, traced in self._traced.values():
            traced.close()

    def stop(self) -> None:
        self._stopping.set()

    def _flush(self) -> None:
        # Frames and members are told only once, so they wait for the next try.
        self._records = [] if self._write(self._records) else [r for r in self._records if not isinstance(r, Threads)]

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
