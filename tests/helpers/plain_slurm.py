"""Slurm's controller as docs/slurm-model.md describes it, with no shortcut: each timer fires, each job is planned."""

from collections import Counter
from dataclasses import dataclass, field

from helpers.plain_planner import NEVER, Planner

MOST_PREEMPTIONS = 200


@dataclass
class Qos:
    """It `preempts` those QOS, and jobs of lower priority in those of `outranks`."""

    preempts: tuple = ()
    outranks: tuple = ()
    mode: str | None = None
    rank: int = 0
    exempt: int = 0
    grace: int = 0
    no_reserve: bool = False


@dataclass
class Era:
    """`caps` has, by user, what is limited and the most: GPUs at once, or GPU-seconds. `ageing` caps a user's jobs.

    `usage` is added to users' as the era begins. Jobs may not use the `removed` nodes.
    """

    time: int
    settings: object
    caps: dict = field(default_factory=dict)
    ageing: dict = field(default_factory=dict)
    shares: dict = field(default_factory=dict)
    usage: dict = field(default_factory=dict)
    removed: frozenset = frozenset()


@dataclass
class Site:
    """`down` has (node, from, until), and `windows` has (number, known, begin, end, nodes)."""

    sizes: list
    partitions: dict
    eras: list
    users: tuple = ()
    weights: list | None = None
    down: tuple = ()
    windows: tuple = ()
    throttles: tuple = ()
    qos: tuple = (Qos(),)


class Controller:
    """`waiting` has the eligible jobs as they came, and `runs` has (entry, eligible, start, end, preempted)."""

    def __init__(self, entries, site):
        self.entries, self.site, self.now = entries, site, 0
        self.waiting, self.running, self.runs, self.ended, self.ageing = [], [], [], set(), set()
        self.returning, self.opened, self.may_kill_at, self.kills = {}, {}, {}, Counter()
        self.usage, self.billed, self.spent, self.settled_at = Counter(), Counter(), Counter(), 0
        for number, entry in enumerate(entries):
            entry.number, entry.first, entry.submit = number, entry.first or entry, entry.arrival
        self.unreleased = [entry for entry in entries if entry.first is entry]

    def all_runs(self):
        while self.running or self.waiting or self.unreleased or self.returning:
            self.step()
            self.now += 1
        return sorted(self.runs)

    def step(self):
        now = self.now
        for era in self.site.eras:
            if era.time == now:
                self.era, self.settings = era, era.settings
                self.usage.update(era.usage)
                self.spent.update(era.usage)
                self.rank()
                self.let_age()
        if now % self.settings.calc_period_s == 0:
            self.settle()
        if self.apply_events():
            self.main(self.settings.default_queue_depth + 1)
        if now % self.settings.sched_interval_s == 0:
            self.main(NEVER)
        if now % self.settings.bf_interval_s == 0 and self.settings.backfill:
            self.backfill()
        for job in self.running:
            self.billed[job.user] += job.gpus * job.width * (job.suspended_at is None)

    def apply_events(self):
        changed = any(self.now in outage[1:] for outage in self.site.down)
        for job in sorted([*self.running, *self.returning], key=lambda job: job.number):
            if job in self.running and job.finish == self.now and job.suspended_at is None:
                changed = True
                self.finish(job)
            elif self.returning.get(job) == self.now:
                changed = True
                del self.returning[job]
                self.release(job)
        changed |= any(job.arrival == self.now for job in self.entries)
        self.release_ready(self.now)
        for job in [
            job for job in self.entries if job.cancelled == self.now and job in (*self.waiting, *self.unreleased)
        ]:
            changed = True
            self.unreleased.remove(job) if job in self.unreleased else self.leave(job)
            self.ended.add(job)
            self.release_ready(self.now)
        return changed

    def release_ready(self, arrived_by):
        for job in [job for job in self.unreleased if job.arrival <= arrived_by and self.ended.issuperset(job.after)]:
            self.unreleased.remove(job)
            self.release(job)

    def release(self, job):
        job.eligible, job.accrued = self.now, NEVER
        self.waiting.append(job)
        self.let_age()

    def leave(self, job):
        self.waiting.remove(job)
        self.ageing.discard(job)
        self.let_age()

    def let_age(self):
        for job in self.waiting:
            own = sum(other.user == job.user for other in self.ageing)
            if job not in self.ageing and own < self.era.ageing.get(job.user, NEVER):
                self.ageing.add(job)
                job.accrued = self.now

    def settle(self):
        decay = 0.5 ** (self.settings.calc_period_s / self.settings.half_life_s) if self.settings.half_life_s else 1
        for job in self.running:
            self.spent[job.user] += job.gpus * job.width * (self.now - max(job.start, self.settled_at))
        for user in self.site.users if self.now else ():
            self.usage[user] = (self.usage[user] + self.billed.pop(user, 0)) * decay
            self.spent[user] *= decay
        self.settled_at = self.now
        self.rank()

    def rank(self):
        level = {
            user: self.era.shares.get(user, 1) / self.usage[user] if self.usage[user] else NEVER
            for user in self.site.users
        }
        self.fair_share = {
            user: sum(other <= own for other in level.values()) / len(level) for user, own in level.items()
        }

    def startable(self, job):
        """How many tasks of the job's array could start."""
        if job.array < 0:
            return 1
        running = sum(other.array == job.array for other in self.running)
        return min(
            sum(other.array == job.array for other in self.waiting), (self.site.throttles[job.array] or NEVER) - running
        )

    def queue(self):
        """The entries in order of priority. Each one that starts changes those that follow."""
        last = ()
        while True:
            heads = {job.array if job.array >= 0 else job: job for job in reversed(self.waiting)}.values()
            jobs = {job for job in heads if self.startable(job)}
            keys = {self.key(entry): entry for entry in self.entries if entry.first in jobs}
            if not (later := [key for key in keys if key > last]):
                return
            last = min(later)
            entry = keys[last]
            entry.first.eligible = max(entry.first.eligible, self.opened.get(entry.array, 0))
            yield entry

    def key(self, entry):
        settings = self.settings
        age = min(max(0, self.settled_at - entry.first.accrued), settings.max_age_s)
        points = entry.bonus + settings.weight_age * age / settings.max_age_s
        entry.priority = max(1, int(points + settings.weight_fair_share * self.fair_share.get(entry.user, 0)))
        return -entry.tier, -entry.priority, entry.first.submit, entry.number

    def takes(self, job, other):
        own, its = self.site.qos[job.qos], self.site.qos[other.qos]
        may = other.qos in own.preempts or (other.qos in own.outranks and job.priority > other.priority)
        is_exposed = self.now >= other.start + its.exempt and other.priority <= self.settings.min_exempt_priority
        # Two jobs can take each other's place for ever. One that is already being killed stays a victim.
        is_exposed &= other.doomed or self.kills[other] < MOST_PREEMPTIONS
        return its.mode if may and is_exposed else None

    def planner(self):
        windows = [(number, *rest) for number, known, *rest in self.site.windows if known <= self.now]
        more = {"weights": self.site.weights, "windows": windows, "takes": self.takes}
        return Planner(self.now, self.site.sizes, self.running, self.settings, **more)

    def up(self, nodes):
        return nodes - self.era.removed - {node for node, since, until in self.site.down if since <= self.now < until}

    def exceeds(self, job):
        limited, most = self.era.caps.get(job.user, ("at_once", NEVER))
        own = [other for other in self.running if other.user == job.user]
        left = [(other, other.start + other.limit - max(other.start, self.settled_at)) for other in own]
        committed = sum(other.gpus * other.width * seconds for other, seconds in (*left, (job, job.limit)))
        return {
            "at_once": sum(other.gpus * other.width for other in (*own, job)) > most,
            "run_time": committed > most,
            "budget": self.spent[job.user] >= most,
            "safe_budget": self.spent[job.user] + committed > most,
        }[limited]

    def capped(self, job):
        """A job is let through if waiting cannot help."""
        limited, most = self.era.caps.get(job.user, ("at_once", NEVER))
        decays = "budget" in limited and self.settings.half_life_s
        fits_some_day = decays and job.gpus * job.width * job.limit * (limited == "safe_budget") < most
        return self.exceeds(job) and (fits_some_day or any(other.user == job.user for other in self.running))

    def may_reserve(self, job):
        return self.now - job.first.eligible >= self.settings.bf_min_age_reserve_s

    def try_to_start(self, job, planner, nodes):
        """Start the job on some of the nodes, or preempt for it. True if it started."""
        if not (seats := planner.select(job, nodes)):
            by_rank = {other: (self.site.qos[other.qos].rank, other.width) for other in self.running}
            youngest = self.settings.youngest_first
            order = sorted(self.running, key=lambda other: (-other.start if youngest else by_rank[other], other.number))
            victims, seats = planner.victims(job, nodes, order) or ((), None)
            if killed := [other for other in victims if self.takes(job, other) != "suspend"]:
                self.kill(job, killed)
            if killed or not seats:
                return False
            for other in victims:
                other.suspended_at = self.now if other.suspended_at is None else other.suspended_at
        if "budget" in self.era.caps.get(job.user, " ")[0] and self.exceeds(job):
            self.spent[job.user] = 0
        job.start, job.seats, job.end, job.finish = self.now, seats, self.now + job.limit, self.now + job.run
        self.running.append(job)
        self.leave(job.first)
        return True

    def kill(self, job, victims):
        if self.now < self.may_kill_at.get(job.first, 0):
            return
        self.may_kill_at[job.first] = self.now + self.settings.preempt_pause_s
        for other in victims:
            if not other.doomed:
                self.kills[other] += 1
                end = self.now + max(1, self.site.qos[other.qos].grace)
                other.first.signalled |= self.site.qos[other.qos].grace > 0
                other.killed = end <= other.finish
                other.doomed, other.end, other.finish = True, min(other.end, end), min(other.finish, end)

    def finish(self, entry):
        job = entry.first
        preempted = entry.killed or (job.signalled and self.settings.ends_in_grace_count)
        job.signalled &= entry.killed and self.settings.signal_outlasts_run
        if job.array >= 0 and sum(other.array == job.array for other in self.running) == self.site.throttles[job.array]:
            self.opened[job.array] = self.now
        self.running.remove(entry)
        self.runs.append((entry.number, job.eligible, entry.start, self.now, preempted))
        self.spent[entry.user] += entry.gpus * entry.width * (self.now - max(entry.start, self.settled_at))
        suspended = [other for other in self.running if other.suspended_at is not None]
        for other in sorted(suspended, key=lambda other: (other.suspended_at, other.number)):
            active = [own for own in self.running if own.suspended_at is None or own is other]
            if all(
                sum(own.cpus for own in active if node in own.seats) <= self.site.sizes[node][1] for node in other.seats
            ):
                paused, other.suspended_at = self.now - other.suspended_at, None
                other.end, other.finish = other.end + paused, other.finish + paused
        if preempted and entry.requeues and self.site.qos[entry.qos].mode == "requeue":
            job.submit, self.returning[job] = self.now, self.now + self.settings.requeue_delay_s + 1
        else:
            self.ended.add(job)
            self.release_ready(self.now - 1)
        entry.doomed = entry.killed = False

    def main(self, depth):
        planner, closed, failed = self.planner(), set(), set()
        for nth, job in enumerate(self.queue()):
            if nth == depth:
                break
            queue = job.reservation or job.partition
            if queue in failed or self.capped(job):
                continue
            nodes = planner.unreserved(job, self.up(job.nodes), self.now) - closed
            if self.try_to_start(job, planner, nodes) or not self.may_reserve(job):
                continue
            members = self.site.partitions.get(queue, frozenset()) - self.era.removed
            if len(nodes) >= job.width or len(self.up(members) - closed) < job.width:
                failed.add(queue)
                closed |= members

    def backfill(self):
        settings, planner, tested, reserved = self.settings, self.planner(), [], []

        def has_tests(job):
            return len(tested) < settings.bf_max_job_test and tested.count(job.user) < (
                settings.bf_max_job_user or NEVER
            )

        for job in self.queue():
            if self.capped(job) or not has_tests(job):
                continue
            tested.append(job.user)
            no_reserve, queue = self.site.qos[job.qos].no_reserve, job.reservation or job.partition
            booked = planner.booked(self.now, self.now + (60 if no_reserve else job.limit))
            nodes = planner.unreserved(job, self.up(job.nodes), self.now) - booked
            if self.try_to_start(job, planner, nodes) or no_reserve or not self.may_reserve(job):
                continue
            for task in range(min(self.startable(job), settings.bf_max_job_array_resv)):
                if task and not has_tests(job):
                    break
                tested += [job.user] * (task > 0)
                if reserved.count(queue) >= (settings.bf_job_part_count_reserve or NEVER):
                    break
                if not planner.book(job, self.up(job.nodes))[1]:
                    break
                reserved.append(queue)
