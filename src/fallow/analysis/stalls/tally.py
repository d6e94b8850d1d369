"""Counting where the threads were in each kind of moment of their GPUs."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fallow.analysis.stalls.idleness import Idleness, Moment
from fallow.analysis.stalls.program import Program, awaited, state_at, threads_of
from fallow.analysis.stalls.stacks import Site
from fallow.model.samples.records import Threads
from fallow.model.samples.threads import State, ThreadSample

_PASSIVE = State.WAITING, State.READING_PIPE


class Place(NamedTuple):
    """`role` is `main`, `thread`, `worker`, `loader` or `child`. `program` is a process's name, if it has no stack."""

    function: str | None
    file: str | None
    role: str
    program: str | None
    state: int


@dataclass
class Seen:
    """Sums over the samples in which the GPU waited for one place. Each counts by its weight, but in `samples`."""

    weight: float = 0
    samples: float = 0
    sites: Counter[Site] = field(default_factory=Counter)
    pids: set[tuple[int, int]] = field(default_factory=set)
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def mean(self, name: str) -> float:
        return self.sums[name] / self.weight

    def add(self, other: "Seen") -> None:
        self.weight += other.weight
        self.samples += other.samples
        self.sites += other.sites
        self.pids |= other.pids
        for name, value in other.sums.items():
            self.sums[name] += value


class Tally:
    """`weights` has all the samples of each kind of moment, and `present` those in which a place was on a stack."""

    def __init__(self) -> None:
        self.weights = defaultdict[int, float](float)
        self.present = defaultdict[tuple[int, Place], float](float)
        self.waited_for = defaultdict[tuple[int, Place], Seen](Seen)
        # Where the main thread was in the rest of the GPU's working time.
        self.at_work = defaultdict[Place, Seen](Seen)
        self._task = 0

    def count(self, program: Program, gpus: list[tuple[Idleness, set[int]]], clock_ns: int, most_ticks: int) -> None:
        """Adds one task. Each GPU comes with the processes that drive it."""
        self._task += 1
        stride = 1 + len(program.ticks) // most_ticks
        ticks = program.ticks[::stride]
        times_ms = np.array([(tick.time_ns + clock_ns) // 1_000_000 for tick in ticks], np.int64)
        drivers = {pid for _, pids in gpus for pid in pids}
        families = {pid: {pid, *program.descendants(pid, drivers)} for pid in drivers}
        moments = zip(*(idleness.at(times_ms).tolist() for idleness, _ in gpus), strict=True)
        for tick, of_gpus in zip(ticks, moments, strict=False):
            threads = threads_of(tick)
            for moment, (_, pids) in zip(of_gpus, gpus, strict=True):
                there = [thread for thread in threads if thread.tid in pids]
                for driver in there if moment != Moment.UNKNOWN else ():
                    weight = stride * tick.weight / len(there)
                    self._count(program, tick, threads, driver, families[driver.pid], moment, weight)

    def _count(
        self,
        program: Program,
        tick: Threads,
        threads: list[ThreadSample],
        driver: ThreadSample,
        family: Collection[int],
        moment: int,
        weight: float,
    ) -> None:
        helpers = [thread for thread in threads if thread.pid in family and thread is not driver]
        of_driver = program.sites.of(driver.stack)
        self.weights[moment] += weight
        active = [driver, *(helper for helper in helpers if helper.state not in _PASSIVE)]
        for place in {_place(program, t, state_at(t, program.sites.of(t.stack)), driver) for t in active}:
            self.present[moment, place] += weight
        wants_input = of_driver.in_loader or (of_driver.at_queue and driver.state in _PASSIVE)
        # While the GPU is partly at work, only a wait for input, storage or the GIL is surely no part of that work.
        lacks_gil = driver.state == State.WAITING and any(
            t.pid == driver.pid and t.stack and t.state == State.RUNNING for t in helpers
        )
        if moment == Moment.WORK and not (wants_input or lacks_gil or driver.state == State.STORAGE):
            seen = self.at_work[_place(program, driver, State.RUNNING, driver)]
            seen.add(Seen(weight, 1, Counter([of_driver]), {(self._task, driver.pid)}))
            return
        if moment == Moment.EDGE:
            return
        elapsed_us = max(1, tick.elapsed_us)
        cores = sum(thread.process_cpu_us for thread in threads if thread.pid == thread.tid) / elapsed_us
        running = sum(thread.state == State.RUNNING for thread in threads)
        blamed = awaited(driver, helpers, program.sites, elapsed_us)
        for thread, state in blamed:
            seen = self.waited_for[moment, _place(program, thread, state, driver)]
            seen.weight += (share := weight / len(blamed))
            seen.samples += 1 / len(blamed)
            seen.sites[site := _site(program, thread, driver)] += 1
            seen.pids.add((self._task, thread.pid))
            figures = {
                "cpus": tick.cpus,
                "cores": cores,
                "demand": max(running, cores),
                "at_once": len(blamed),
                "process_cores": thread.process_cpu_us / elapsed_us,
                "thread_cores": thread.cpu_us / elapsed_us,
                "queued": thread.queued_us / elapsed_us,
                "in_kernel": thread.kernel_us / elapsed_us,
                "read_mib_s": thread.read_kib / 1024 / (elapsed_us / 1e6),
                "written_mib_s": thread.written_kib / 1024 / (elapsed_us / 1e6),
                "wants_input": wants_input or lacks_gil,
                "starts_worker": site.starts_worker,
                "is_rank": program.members[driver.pid].is_rank,
            }
            for name, value in figures.items():
                seen.sums[name] += share * value


def _site(program: Program, thread: ThreadSample, driver: ThreadSample) -> Site:
    """Another program has no stack, so it is shown at the line that waits for it."""
    return program.sites.of(driver.stack if _role(program, thread, driver) == "child" else thread.stack)


def _role(program: Program, thread: ThreadSample, driver: ThreadSample) -> str:
    if thread.pid == driver.pid:
        return "main" if thread is driver else "thread"
    site, member = program.sites.of(thread.stack), program.members.get(thread.pid)
    is_alike = site.function or (member and member.name in (program.members[driver.pid].name, "pt_data_worker"))
    return "loader" if site.in_loader else "worker" if is_alike else "child"


def _place(program: Program, thread: ThreadSample, state: int, driver: ThreadSample) -> Place:
    site, role, member = _site(program, thread, driver), _role(program, thread, driver), program.members.get(thread.pid)
    name = member.name if member and (role == "child" or not site.function) else None
    return Place(site.function, site.file, role, name, state)
