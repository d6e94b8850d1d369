"""Slurm's loops as docs/slurm-model.md describes them, with no shortcut: each timer fires, each job is planned."""

from dataclasses import dataclass, field
from itertools import groupby

NEVER = float("inf")


@dataclass(eq=False)
class Job:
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


class ReservationPlanner:
    """One cycle of backfill. `sizes` has each node's (GPUs, CPUs), and a running job's `end` is the planned one."""

    def __init__(self, now, sizes, running, settings, modern):
        self.now, self.sizes, self.running, self.settings, self.modern = now, sizes, running, settings, modern
        self.window_end = self.floor(now + settings.bf_window_s)
        self.bookings = []

    def floor(self, moment):
        return moment - moment % self.settings.bf_resolution_s

    def free(self, node, moment):
        here = [job for job in self.running if node in job.seats and job.end > moment]
        return self.sizes[node][0] - sum(job.gpus for job in here), self.sizes[node][1] - sum(job.cpus for job in here)

    def select(self, job, nodes, moment, busy_first=False):
        """The tightest run of neighbours that is long enough, else the roomiest. The last node is the best fit."""
        free = {node: self.free(node, moment) for node in sorted(nodes)}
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
            return sorted(cpus, key=lambda node: -cpus[node] / self.sizes[node][1])[: job.width]
        runs = [[node for _, node in run] for _, run in groupby(enumerate(cpus), lambda pair: pair[1] - pair[0])]
        chosen = []
        while wanted := job.width - len(chosen):
            enough = [run for run in runs if len(run) >= wanted]
            run = (min if enough else max)(enough or runs, key=lambda run: sum(map(cpus.get, run)))
            runs.remove(run)
            chosen += [min(run, key=cpus.get)] if wanted == 1 else run[:wanted]
        return chosen

    def booked(self, begin, end):
        """The nodes that are booked at some time from `begin` to `end`, both included."""
        return {node for since, until, nodes in self.bookings if since <= end and until > begin for node in nodes}

    def will_run(self, job, nodes, since, until):
        """Running jobs leave in batches that double in length, until there is room."""
        gone = since - 1 if self.modern and since > self.now else -1
        if seats := self.select(job, nodes, gone):
            return self.now, seats
        left = sorted(
            (other for other in self.running if other.end > gone), key=lambda other: (other.end, other.number)
        )
        base, batch = None, 30
        while left:
            last = None
            while left and (not self.modern or left[0].end <= until):
                other = left.pop(0)
                if nodes & set(other.seats):
                    last, base = other, base or other.end // 30 * 30 + 30
                    if left and left[0].end > base + batch:
                        break
            if last is None:
                break
            if seats := self.select(job, nodes, last.end, self.settings.bf_busy_nodes):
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

    def place(self, job, length, reserve):
        """(start, nodes), or (None, None). A start after now is booked."""
        since = self.now
        while since < self.window_end:
            until = self.next_try(job, since, since + length)
            start, seats = self.will_run(job, job.nodes - self.booked(since, since + length), since, until)
            if seats and max(start, since) == self.now:
                return self.now, seats
            if not reserve:
                break
            if not seats:
                since = until
                continue
            start = max(start, since)
            begin = self.floor(start)
            end = self.floor(start + length + (self.settings.bf_resolution_s - 1) * self.modern)
            end = max(end, begin + self.settings.bf_resolution_s)
            if start > until:
                since = until
            elif start >= self.window_end:
                break
            elif set(seats) & self.booked(begin, end - 1):
                since = start
            else:
                self.bookings.append((begin, end, seats))
                return start, seats
        return None, None


class Controller:
    """`down` has (node, from, until), and `caps` the most GPUs that each of some users may hold."""

    def __init__(self, jobs, sizes, settings, *, modern, down=(), caps=None):
        self.jobs, self.sizes, self.settings, self.modern = jobs, sizes, settings, modern
        self.down, self.caps = down, caps or {}
        self.queue, self.running, self.now = [], [], 0
        for number, job in enumerate(jobs):
            job.number = number

    def starts(self):
        while self.running or self.queue or self.now <= self.jobs[-1].arrival:
            self.step()
            self.now += 1
        return [job.start for job in self.jobs]

    def step(self):
        now, settings = self.now, self.settings
        arrived = [job for job in self.jobs if job.arrival == now]
        for job in (self.queue if now % settings.calc_period_s == 0 else []) + arrived:
            age = settings.weight_age * min(now - job.arrival, settings.max_age_s) / settings.max_age_s
            job.priority = max(1, int(job.bonus + age))
        self.queue = sorted(self.queue + arrived, key=lambda job: (-job.tier, -job.priority, job.number))
        ended = [job for job in self.running if job.start + job.run == now]
        cancelled = [job for job in self.queue if job.cancelled == now]
        self.running = [job for job in self.running if job not in ended]
        self.queue = [job for job in self.queue if job not in cancelled]
        if arrived or ended or cancelled or any(now in outage[1:] for outage in self.down):
            self.main(settings.default_queue_depth + 1)
        if now % settings.sched_interval_s == 0:
            self.main(len(self.queue))
        if now % settings.bf_interval_s == 0 and settings.backfill:
            self.backfill()

    def usable(self, job):
        return job.nodes - {node for node, since, until in self.down if since <= self.now < until}

    def capped(self, job):
        held = sum(other.gpus * other.width for other in self.running if other.user == job.user)
        return job.user in self.caps and held > 0 and held + job.gpus * job.width > self.caps[job.user]

    def may_reserve(self, job):
        return self.now - job.arrival >= self.settings.bf_min_age_reserve_s

    def launch(self, job, seats):
        job.start, job.seats = self.now, seats
        job.end = self.now + job.limit
        self.queue.remove(job)
        self.running.append(job)

    def main(self, depth):
        planner = ReservationPlanner(self.now, self.sizes, self.running, self.settings, self.modern)
        closed = set()
        for job in self.queue[:depth]:
            if self.capped(job):
                continue
            if seats := planner.select(job, self.usable(job) - closed, -1):
                self.launch(job, seats)
            elif self.may_reserve(job):
                closed |= job.nodes

    def backfill(self):
        settings = self.settings
        planner = ReservationPlanner(self.now, self.sizes, self.running, settings, self.modern)
        tested, reserved = [], []
        for job in list(self.queue):
            if len(tested) == settings.bf_max_job_test:
                break
            if self.capped(job) or tested.count(job.user) >= (settings.bf_max_job_user or NEVER):
                continue
            tested.append(job.user)
            reserve = self.may_reserve(job) and reserved.count(job.partition) < (
                settings.bf_job_part_count_reserve or NEVER
            )
            nodes, job.nodes = job.nodes, self.usable(job)
            start, seats = planner.place(job, job.limit, reserve)
            job.nodes = nodes
            if start == self.now:
                self.launch(job, seats)
            elif seats:
                reserved.append(job.partition)
