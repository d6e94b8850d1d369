"""Where Slurm places a job, whom it preempts and what backfill books, as docs/slurm-model.md says, with no shortcut."""

from dataclasses import dataclass, field
from itertools import groupby

NEVER = float("inf")


@dataclass(eq=False)
class Job:
    """One entry of a job. `end` is the planned end, and `finish` the true one. `first` is the job's own entry."""

    arrival: int
    run: int
    limit: int
    width: int
    gpus: int
    cpus: int
    nodes: frozenset
    user: str = ""
    partition: str = ""
    tier: int = 1
    bonus: int = 0
    cancelled: float = NEVER
    start: int | None = None
    end: int | None = None
    seats: list = field(default_factory=list)
    priority: int = 0
    number: int = 0
    qos: int = 0
    reservation: int = 0
    array: int = -1
    after: tuple = ()
    requeues: bool = True
    first: "Job" = None
    finish: float = NEVER
    suspended_at: int | None = None
    doomed: bool = False
    killed: bool = False
    signalled: bool = False


class Planner:
    """One pass of a scheduler. `sizes` has each node's (GPUs, CPUs).

    `takes(job, other)` gives the mode in which one would preempt the other. `windows` are the known reservations, as
    (number, begin, end, nodes).
    """

    def __init__(self, now, sizes, running, settings, *, weights=None, windows=(), takes=lambda job, other: None):
        self.now, self.sizes, self.running, self.settings = now, sizes, running, settings
        self.weights, self.windows, self.takes = weights or [1] * len(sizes), windows, takes
        self.modern, self.window_end = settings.modern_backfill, self.floor(now + settings.bf_window_s)
        self.bookings = []

    def floor(self, moment):
        return moment - moment % self.settings.bf_resolution_s

    def free(self, node, moment, gone):
        """`gone` has the mode of each victim. A suspended one keeps its GPUs."""
        here = [job for job in self.running if node in job.seats and job.end > moment]
        gpus = sum(job.gpus for job in here if gone.get(job) in (None, "suspend"))
        return self.sizes[node][0] - gpus, self.sizes[node][1] - sum(job.cpus for job in here if job not in gone)

    def select(self, job, nodes, moment=-1, gone=None, busy_first=False):
        """Of the lightest nodes, the tightest run that is long enough, else the roomiest. The last is the best fit."""
        free = {node: self.free(node, moment, gone or {}) for node in sorted(nodes)}
        cpus = {
            node: room[1] - room[1] % job.cpus
            for node, room in free.items()
            if room[0] >= job.gpus and room[1] >= job.cpus
        }
        if len(cpus) < job.width:
            return None
        if busy_first:
            return sorted(cpus, key=lambda node: not any(node in other.seats for other in self.running))[: job.width]
        if self.settings.least_loaded:
            return sorted(cpus, key=lambda node: (self.weights[node], -cpus[node] / self.sizes[node][1]))[: job.width]
        grouped = groupby(enumerate(cpus), lambda pair: (pair[1] - pair[0], self.weights[pair[1]]))
        runs, chosen = [[node for _, node in run] for _, run in grouped], []
        while wanted := job.width - len(chosen):
            lightest = [run for run in runs if self.weights[run[0]] == min(self.weights[own[0]] for own in runs)]
            enough = [run for run in lightest if len(run) >= wanted]
            run = (min if enough else max)(enough or lightest, key=lambda run: sum(map(cpus.get, run)))
            runs.remove(run)
            chosen += [min(run, key=cpus.get)] if wanted == 1 else run[:wanted]
        return chosen

    def victims(self, job, nodes, order):
        """(victims, nodes for the job), or None. `order` has the running jobs as Slurm tries them."""
        order = [other for other in order if self.takes(job, other) and nodes & set(other.seats)]
        removed = seats = None
        for _ in range(self.settings.reorder_count + 2):
            if removed:
                *before, last = removed
                overlap = {
                    other: len(set(seats) & set(other.seats)) * (not self.settings.strict_order) for other in before
                }
                order = [last, *sorted(before, key=overlap.get, reverse=True), *order[len(removed) :]]
            for count in range(1, len(order) + 1):
                removed = order[:count]
                if seats := self.select(job, nodes, gone={other: self.takes(job, other) for other in removed}):
                    break
            if not seats:
                return None
        return [other for other in removed if set(seats) & set(other.seats)], seats

    def in_the_way(self, job, since):
        return [
            (end, nodes)
            for number, begin, end, nodes in self.windows
            if number != job.reservation and begin < since + job.limit and end > since and nodes & job.nodes
        ]

    def unreserved(self, job, nodes, since):
        return nodes.difference(*(reserved for _, reserved in self.in_the_way(job, since)))

    def booked(self, begin, end):
        """The nodes that are booked at some time from `begin` to `end`, both included."""
        return {node for since, until, nodes in self.bookings if since <= end and until > begin for node in nodes}

    def will_run(self, job, nodes, since, until):
        """Victims leave at once. Other running jobs leave in batches that double in length, until there is room."""
        past = since - 1 if self.modern and since > self.now else -1
        gone = {other: mode for other in self.running if (mode := self.takes(job, other))}
        if seats := self.select(job, nodes, past, gone):
            return self.now, seats
        left = sorted(
            (other for other in self.running if other.end > past), key=lambda other: (other.end, other.number)
        )
        base, batch = None, 30
        while left:
            last = None
            while left and (not self.modern or left[0].end <= until):
                other = left.pop(0)
                if nodes & set(other.seats) and gone.get(other) in (None, "suspend"):
                    last, base = other, base or other.end // 30 * 30 + 30
                    if left and left[0].end > base + batch:
                        break
            if last is None:
                break
            if seats := self.select(job, nodes, last.end, gone, self.settings.bf_busy_nodes):
                return max(last.end, self.now + 1), seats
            batch += self.settings.bf_window_linear_s or batch
            while left and left[0].end > base + batch:
                batch += self.settings.bf_window_linear_s or batch
        return None, None

    def next_try(self, job, since, end):
        """When a node of the job's next comes free, if that is no further than the second change past `end`."""
        edges = sorted({edge for booking in self.bookings for edge in booking[:2] if since < edge < self.window_end})
        edges = [edge for edge in edges if self.booked(edge - 1, edge - 1) != self.booked(edge, edge)]
        beyond = [edge for edge in edges if edge > end]
        for edge in edges:
            if edge not in beyond[2:] and job.nodes & self.booked(edge - 1, edge - 1) - self.booked(edge, edge):
                return edge
        return beyond[2] if self.modern and beyond[2:] else NEVER

    def book(self, job, nodes):
        """Book the job a slot. Returns (start, nodes), or (None, None)."""
        since, resolution = self.now, self.settings.bf_resolution_s
        while since < self.window_end:
            ends = [self.floor(end + resolution - 1) for end, _ in self.in_the_way(job, since) if end < self.window_end]
            until = min([self.next_try(job, since, since + job.limit), *ends])
            open_nodes = self.unreserved(job, nodes, since) - self.booked(since, since + job.limit)
            start, seats = self.will_run(job, open_nodes, since, until)
            if not seats or (start := max(start, since)) > until:
                since = until
                continue
            if start >= self.window_end:
                break
            begin = self.floor(start)
            end = max(self.floor(start + job.limit + (resolution - 1) * self.modern), begin + resolution)
            if not set(seats) & self.booked(begin, end - 1):
                self.bookings.append((begin, end, seats))
                return start, seats
            since = start if start > since else until
        return None, None
