"""Every policy on nodes, in plain Python that recomputes everything at each event and shares no engine code."""

from dataclasses import dataclass, field

OVERRUN_MINUTES = (1, 5, 15, 30, 60, 120, 300, 600, 1200, 3000, 6000)


@dataclass(eq=False)
class Job:
    arrival: int
    run: int
    limit: int
    user: int
    demand: list
    width: int
    allowed: list
    estimate: int = 0
    first_estimate: int = 0
    overruns: int = 0
    start: int | None = None
    slot: int | None = None
    nodes: list = field(default_factory=list)

    @property
    def share(self):
        return [-(-total // self.width) for total in self.demand]

    def held(self, node):
        """The exact part of the totals that lies on one of its nodes."""
        return [total // self.width + (self.nodes.index(node) < total % self.width) for total in self.demand]


class Scheduler:
    def __init__(self, capacity, backfill, estimate, placement):
        self.capacity, self.backfill, self.estimator, self.placement = capacity, backfill, estimate, placement
        self.running, self.queue, self.history, self.now = [], [], {}, 0

    def replay(self, jobs):
        coming = list(jobs)
        while coming or self.running or self.queue:
            slots = [job.slot for job in self.queue if job.slot is not None]
            self.now = min([job.arrival for job in coming[:1]] + [job.start + job.run for job in self.running] + slots)
            ended = [job for job in jobs if job in self.running and job.start + job.run == self.now]
            for job in ended:
                self.running.remove(job)
                self.history.setdefault(job.user, []).append(job.run)
            for job in self.running:
                while job.start + job.estimate <= self.now:
                    job.estimate = min(job.limit, job.first_estimate + 60 * OVERRUN_MINUTES[job.overruns])
                    job.overruns += 1
            while coming and coming[0].arrival == self.now:
                self.admit(coming.pop(0))
            self.conservative(ended) if self.backfill == "conservative" else self.easy()
        return [job.start for job in jobs]

    def admit(self, job):
        recent = self.history.get(job.user, [])[-2:]
        predicted = sum(recent) // 2 if len(recent) == 2 else job.limit
        estimate = {"limit": job.limit, "exact": job.run, "last-two": predicted}[self.estimator]
        job.estimate = job.first_estimate = min(job.limit, max(1, estimate))
        self.queue.append(job)

    def launch(self, job, nodes):
        job.start, job.nodes = self.now, nodes
        self.queue.remove(job)
        self.running.append(job)

    def score(self, left):
        return {"first-fit": 0, "best-fit": left, "spread": -left}[self.placement]

    def room(self, jobs):
        room = [list(amounts) for amounts in self.capacity]
        for job in jobs:
            for node in job.nodes:
                room[node] = [free - held for free, held in zip(room[node], job.held(node), strict=True)]
        return room

    def hosts(self, job, room):
        nodes = [n for n in job.allowed if all(free >= need for free, need in zip(room[n], job.share, strict=True))]
        return sorted(nodes, key=lambda node: (self.score(room[node][0]), node))

    def easy(self):
        while self.queue and len(nodes := self.hosts(self.queue[0], self.room(self.running))) >= self.queue[0].width:
            self.launch(self.queue[0], nodes[: self.queue[0].width])
        if not self.queue or self.backfill == "none":
            return
        head = self.queue[0]

        def room_at(moment):
            return self.room(job for job in self.running if job.start + job.estimate > moment)

        ends = sorted(job.start + job.estimate for job in self.running)
        shadow = next(end for end in ends if len(self.hosts(head, room_at(end))) >= head.width)
        for job in sorted(self.queue[1:], key=lambda job: job.estimate * (self.backfill == "shortest-first")):
            nodes = self.hosts(job, self.room(self.running))
            if len(nodes) >= job.width and self.now + job.estimate > shadow:
                then = room_at(shadow)
                less = [[free - need for free, need in zip(amounts, job.share, strict=True)] for amounts in then]
                spoiled = set(self.hosts(head, then)) - set(self.hosts(head, less))
                nodes = sorted(nodes, key=spoiled.__contains__)
                if len(set(self.hosts(head, then)) - spoiled.intersection(nodes[: job.width])) < head.width:
                    continue
            if len(nodes) >= job.width:
                self.launch(job, nodes[: job.width])

    def conservative(self, ended):
        for job in self.queue:
            if job.slot is None or ended:
                slot, nodes = self.earliest(job)
                if job.slot is None or slot < job.slot:
                    job.slot, job.nodes = slot, nodes
        for job in [job for job in self.queue if job.slot == self.now]:
            self.launch(job, job.nodes)

    def earliest(self, job):
        booked = [other for other in self.running + self.queue if other is not job and other.slot is not None]
        moments = sorted({self.now, *(t for b in booked for t in (b.slot, b.slot + b.estimate) if t > self.now)})
        rooms = {moment: [list(amounts) for amounts in self.capacity] for moment in moments}
        for moment, room in rooms.items():
            for other in booked:
                for node in other.nodes if other.slot <= moment < other.slot + other.estimate else ():
                    room[node] = [free - need for free, need in zip(room[node], other.share, strict=True)]
        for start in moments:
            during = [
                set(self.hosts(job, rooms[moment])) for moment in moments if start <= moment < start + job.estimate
            ]
            nodes = [node for node in self.hosts(job, rooms[start]) if all(node in hosts for hosts in during)]
            if len(nodes) >= job.width:
                return start, nodes[: job.width]
        raise AssertionError("the job never fits")
