"""Which command starts next, and on which GPU."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal

from fallow.formats.commands import Command
from fallow.pack.expected_use import Experience, Kind
from fallow.pack.gpu_use import FULL, Gpu
from fallow.pack.host import Host
from fallow.pack.tenants import HEAVY, MEMORY_MARGIN, CommandNeeds, Tenant

Limit = Literal["learning", "gpu_time", "gpu_memory", "cpus", "host_memory", "max_per_gpu", "alone"]
# A GPU's load plus half of a new command's share must fit under this. It is over 1 because some commands are always
# starting or ending, and nothing joins a GPU that is measured to be full.
_MOST_LOAD = 1.1
# The limit while over half of a GPU is only expected load: on a full GPU, that load could not be measured.
_MOST_UNPROVEN_LOAD = 0.9
_KINDS_IN_SIGHT = 50


class SweepScheduler:
    """Commands start in the file's order, but one that fits passes those that do not. An empty GPU takes any.

    A GPU that is taken by other work is left alone while there is another.
    """

    def __init__(
        self,
        gpus: Sequence[Gpu],
        commands: Iterable[Command],
        host: Host,
        most_per_gpu: int,
        claim: Callable[[Command], bool] = lambda _: True,
    ) -> None:
        """A command for which `claim` is false is dropped, because another worker has it."""
        self.gpus, self._host, self._most_per_gpu, self._claim = gpus, host, most_per_gpu, claim
        self.held_back_s = defaultdict[Limit, float](float)
        self._experience = Experience()
        self._kinds: dict[Kind | None, deque[Command]] = {}
        self._limits: list[Limit] = []
        self._planned = self._most_room_mib = 0.0
        self._sort(commands)

    @property
    def has_waiting(self) -> bool:
        return bool(self._kinds)

    def put_back(self, command: Command, *, alone: bool) -> None:
        kind = None if alone else self._experience.kind_of(command)
        self._kinds = {kind: self._kinds.pop(kind, deque()), **self._kinds}
        self._kinds[kind].appendleft(command)

    def learn(self, tenant: Tenant) -> None:
        if self._experience.learn(tenant):
            waiting = [command for kind in list(self._kinds) if kind for command in self._kinds.pop(kind)]
            self._sort(sorted(waiting, key=lambda command: command.line))

    def place(self, now: float) -> Iterator[tuple[Tenant, Gpu]]:
        """Yield each command that can start now, with the GPU that it has just joined."""
        for limit in self._limits:
            self.held_back_s[limit] += now - self._planned
        self._limits, self._planned = [], now
        for gpu in self.gpus:
            for tenant in gpu.tenants:
                self.learn(tenant)
        answering = [gpu for gpu in self.gpus if gpu.answers(now)]
        open_gpus = [gpu for gpu in answering if not gpu.is_taken] or answering
        self._most_room_mib = max((gpu.total_mib - gpu.others.memory_mib for gpu in open_gpus), default=0)
        while open_gpus and self._kinds:
            gpu = min(open_gpus, key=lambda gpu: (bool(gpu.tenants), gpu.load, -gpu.free_mib))
            found = _closed(gpu, self._most_per_gpu) or self._next_for(gpu, now)
            if not isinstance(found, Tenant):
                self._limits.append(found)
                open_gpus.remove(gpu)
            elif self._claim(found.command):
                gpu.join(found)
                yield found, gpu

    def _sort(self, commands: Iterable[Command]) -> None:
        for command in commands:
            self._kinds.setdefault(self._experience.kind_of(command), deque()).append(command)

    def _next_for(self, gpu: Gpu, now: float) -> Tenant | Limit:
        limits: list[Limit] = []
        for kind, waiting in sorted(islice(self._kinds.items(), _KINDS_IN_SIGHT), key=lambda item: item[1][0].line):
            needs, is_trusted = self._experience.expect(waiting[0])
            if limit := self._limit(gpu, needs, alone=kind is None):
                limits.append(limit)
                continue
            command = waiting.popleft()
            if not waiting:
                del self._kinds[kind]
            return Tenant(command, needs, now, is_trusted and not gpu.was_left_full, stays_alone=kind is None)
        return limits[0]

    def _limit(self, gpu: Gpu, needs: CommandNeeds, *, alone: bool) -> Limit | None:
        if not gpu.tenants:
            # Where GPUs differ, a command that would not fit this one waits for a larger.
            return "gpu_memory" if gpu.free_mib < needs.memory_mib <= self._most_room_mib else None
        running = [tenant for each in self.gpus for tenant in each.tenants]
        host_mib = sum(max(tenant.host_peak_mib, tenant.expected.host_mib) for tenant in running) + needs.host_mib
        unproven = sum(tenant.busy for tenant in gpu.tenants if not tenant.is_known)
        most_load = _MOST_UNPROVEN_LOAD if unproven > 0.5 else _MOST_LOAD
        limits: dict[Limit, bool] = {
            "alone": alone,
            "gpu_time": needs.busy > HEAVY or gpu.load + needs.busy / 2 > most_load,
            "gpu_memory": MEMORY_MARGIN * needs.memory_mib > gpu.free_mib,
            "cpus": sum(tenant.needs.cores for tenant in running) + needs.cores / 2 > self._host.cores - 0.1,
            "host_memory": MEMORY_MARGIN * host_mib > self._host.memory_mib,
        }
        return next((limit for limit, applies in limits.items() if applies), None)


def _closed(gpu: Gpu, most: int) -> Limit | None:
    """Why no command at all may join the GPU, or None."""
    if not gpu.tenants:
        return None
    limits: dict[Limit, bool] = {
        "alone": gpu.takes_one or any(tenant.stays_alone for tenant in gpu.tenants),
        "max_per_gpu": len(gpu.tenants) >= most,
        "gpu_time": gpu.recent_busy >= FULL or any(tenant.busy > HEAVY for tenant in gpu.tenants),
        "learning": not all(tenant.is_trusted or tenant.shares for tenant in gpu.tenants),
    }
    return next((limit for limit, applies in limits.items() if applies), None)
