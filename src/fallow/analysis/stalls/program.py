"""One task's processes and threads, and whom its GPU waits for at one moment."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fallow.analysis.stalls.stacks import Site, Sites
from fallow.model.samples.records import Frame, Member, Threads
from fallow.model.samples.threads import PACKED, State, ThreadSample

# A launcher, such as a shell or torchrun, waits in one place for at least this share of the run.
_UNMOVED = 0.97
_LOOKS = 300


@dataclass
class Program:
    members: dict[int, Member] = field(default_factory=dict)
    frames: dict[int, Frame] = field(default_factory=dict)
    ticks: list[Threads] = field(default_factory=list)

    @staticmethod
    def of(records: Iterable[Member | Frame | Threads]) -> "Program":
        program = Program()
        for record in records:
            match record:
                case Member():
                    program.members[record.pid] = record
                case Frame():
                    program.frames[record.number] = record
                case Threads():
                    program.ticks.append(record)
        return program

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.frames)

    def descendants(self, pid: int, without: Collection[int]) -> set[int]:
        """Those in `without` are left out, with theirs."""
        found, parents = set[int](), [pid]
        for parent in parents:
            children = self._children[parent] - found - {pid, *without}
            found |= children
            parents += children
        return found

    def likely_drivers(self) -> set[int]:
        """For GPUs whose processes are not known, as in a container: the topmost processes that are no launchers."""
        seen = defaultdict[int, Counter[tuple[int, int]]](Counter)
        for tick in self.ticks[:: 1 + len(self.ticks) // _LOOKS]:
            for thread in threads_of(tick):
                seen[thread.pid][thread.state, thread.stack] += thread.pid == thread.tid
        found, candidates = (
            set[int](),
            [pid for pid, member in self.members.items() if member.parent not in self.members],
        )
        for pid in candidates:
            (state, _), count = next(iter(seen[pid].most_common(1)), ((State.WAITING, 0), 0))
            if state == State.RUNNING or count < _UNMOVED * seen[pid].total():
                found.add(pid)
            else:
                candidates += self._children[pid]
        return found

    @cached_property
    def _children(self) -> defaultdict[int, set[int]]:
        children = defaultdict[int, set[int]](set)
        for member in self.members.values():
            children[member.parent].add(member.pid)
        return children


def threads_of(tick: Threads) -> list[ThreadSample]:
    return list(map(ThreadSample._make, PACKED.iter_unpack(tick.samples)))


def state_at(thread: ThreadSample, site: Site) -> int:
    """The kernel cannot tell a socket from a pipe in `poll`, or a wait for other ranks from one for a lock."""
    if site.communicates and thread.state != State.STORAGE:
        return State.NETWORK
    if thread.state == State.READING_PIPE:
        return State.WAITING
    return State.STORAGE if site.saves and thread.state == State.RUNNING else thread.state


def awaited(
    driver: ThreadSample, helpers: Sequence[ThreadSample], sites: Sites, elapsed_us: int
) -> list[tuple[ThreadSample, int]]:
    """The threads that an idle GPU waits for, with their states. `driver` is the first of the process that uses it."""
    if (state := state_at(driver, sites.of(driver.stack))) != State.WAITING:
        return [(driver, state)]
    states = [(helper, state_at(helper, sites.of(helper.stack))) for helper in helpers]
    # Only its own threads can fill a thread's queue, unless they pass on a loader's batches.
    own = [pair for pair in states if pair[0].pid == driver.pid and pair[1] != State.WAITING]
    if own and (site := sites.of(driver.stack)).at_thread_queue and not site.in_loader:
        states = own
    if active := [pair for pair in states if pair[0].state in (State.RUNNING, State.STORAGE)]:
        return active
    # Threads that run no Python are not sampled one by one.
    unseen_us = driver.process_cpu_us - sum(thread.cpu_us for thread in (driver, *helpers) if thread.pid == driver.pid)
    held = [pair for pair in states if pair[1] != State.WAITING]
    # Many a background thread sleeps all the time, so other processes come first.
    if workers := [pair for pair in held if pair[0].pid == pair[0].tid]:
        return workers
    if 2 * unseen_us >= elapsed_us:
        return [(driver, State.RUNNING)]
    # None of the command's processes is at work, so what comes through a pipe comes from another program.
    readers = (t for t in (driver, *helpers) if t.state == State.READING_PIPE and t.pid == t.tid)
    if piped := [
        (t, int(State.NETWORK)) for t in readers if t is driver or (t.stack and not sites.of(t.stack).at_queue)
    ]:
        return piped
    return (held if sites.of(driver.stack).at_queue else []) or [(driver, State.WAITING)]
