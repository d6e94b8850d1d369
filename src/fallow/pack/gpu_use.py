"""Learning what each command takes of a GPU, from figures that the driver gives only for the whole GPU."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from fallow.model.samples.devices import Device
from fallow.pack.tenants import HEAVY, Tenant, Use
from fallow.sharing.interference import Interference

FULL = 0.95
_IDLE = 0.01
_STALE_S, _MEMORY_LINGERS_S = 2, 0.3
# The driver refreshes busy time only this often.
_SHORTEST_S = 0.2
_SMALLEST_CONTEXT_MIB = 200


@dataclass(frozen=True)
class Reading:
    """One reading of a GPU: the mean share of busy time (None on a MIG slice), and the most memory in use."""

    busy: float | None
    memory_mib: float


@dataclass(frozen=True)
class _Look:
    """One past reading. `cpu_s` has an entry for each command that was working then."""

    end: float
    length_s: float
    busy: float
    memory_mib: float
    cpu_s: Mapping[Tenant, float]


class Gpu:
    """One GPU and the commands on it. A command is measured over `settle_s` in which its memory did not grow.

    `others` is other people's use. If it `was_left_full`, heavy commands may have passed for light ones.
    """

    def __init__(self, device: Device, others: Reading, settle_s: float, model: Interference, now: float) -> None:
        self.device, self.others, self.memory_mib = device, others, others.memory_mib
        self.total_mib = device.memory_total_mib or 0
        self.tenants: list[Tenant] = []
        self.takes_one = others.busy is None
        self.was_left_full = self.was_used = False
        self._settle_s, self._model = settle_s, model
        self._looks: deque[_Look] = deque()
        self._looked = self._measured = self._left = now
        self._lists_ours = False

    @property
    def recent_busy(self) -> float:
        since = self._looked - self._settle_s / 2
        return _mean([look for look in self._looks if look.end > since], lambda look: look.busy)

    @property
    def recent_memory_mib(self) -> float:
        return max((look.memory_mib for look in self._looks), default=self.memory_mib)

    @property
    def load(self) -> float:
        return (self.others.busy or 0) + sum(tenant.busy for tenant in self.tenants)

    @property
    def free_mib(self) -> float:
        """The memory left beyond what the GPU's commands hold, and may yet take."""
        promised = sum(max(0.0, tenant.claimed_mib - tenant.memory_mib) for tenant in self.tenants)
        return self.total_mib - (self.memory_mib if self.tenants else self.others.memory_mib) - promised

    @property
    def is_taken(self) -> bool:
        """Whether other people's work occupies the GPU."""
        return not self.tenants and ((self.others.busy or 0) > HEAVY or self.others.memory_mib > self.total_mib / 2)

    def answers(self, now: float) -> bool:
        return now - self._looked < _STALE_S

    def join(self, tenant: Tenant) -> None:
        self.tenants.append(tenant)
        self.was_left_full, self.was_used = False, True
        for each in self.tenants:
            each.most_neighbours = max(each.most_neighbours, len(self.tenants) - 1)

    def leave(self, tenant: Tenant, now: float, *, succeeded: bool) -> None:
        """Remove a command. One that succeeded too quickly to be measured gets the figures of its whole run."""
        self.tenants.remove(tenant)
        self.was_left_full, self._left = not self.tenants and self.recent_busy >= FULL, now
        if succeeded and not tenant.shares:
            if not tenant.is_trusted:
                tenant.shares.append(min(1.0, tenant.busy_s / max(_SHORTEST_S, now - (tenant.arrived or now))))
                tenant.cores, tenant.lag_s = tenant.cpu_s / max(_SHORTEST_S, now - tenant.started), 0
            tenant.is_known |= not tenant.most_neighbours or self.recent_busy < FULL
        if not tenant.most_neighbours:
            tenant.work_s = now - tenant.started
        elif not tenant.is_proven:
            tenant.work_s = tenant.work_if_heavy_s

    def observe(self, now: float, reading: Reading, uses: Mapping[Tenant, Use]) -> None:
        length_s = min(max(now - self._looked, 1e-6), _STALE_S)
        if not self.answers(now):
            self._looks.clear()
            self._measured = now
        self._looked, self.memory_mib = now, reading.memory_mib
        self._note_memory(now, uses)
        working = {tenant: uses[tenant].cpu_s for tenant in self.tenants if tenant.works_at(now)}
        self._looks.append(_Look(now, length_s, reading.busy or 0, reading.memory_mib, working))
        while self._looks[0].end <= now - self._settle_s:
            self._looks.popleft()
        self._note_others(now, reading)
        self._count_work(now, length_s, uses)
        steady = [t for t in working if t.works_at(now - self._settle_s) and t.grew <= now - self._settle_s]
        newcomer = next((tenant for tenant in self.tenants if not (tenant.is_trusted or tenant.shares)), None)
        if reading.busy is None:
            return
        for tenant in steady if self.recent_busy < FULL else ():
            tenant.is_known |= tenant.is_trusted
        if newcomer in steady:
            self._measure_newcomer(newcomer, now)
        elif steady and not newcomer and now - self._measured >= self._settle_s:
            self._measure(steady, now)

    def _note_others(self, now: float, reading: Reading) -> None:
        """Update other people's use. While our commands run, only a fall in it can be seen."""
        if not self.tenants and now - self._left > self._settle_s / 2 + _MEMORY_LINGERS_S:
            self.others = Reading(None if reading.busy is None else self.recent_busy, reading.memory_mib)
        else:
            busy = self.others.busy and min(self.others.busy, self.recent_busy)
            self.others = Reading(busy, min(self.others.memory_mib, reading.memory_mib))

    def _note_memory(self, now: float, uses: Mapping[Tenant, Use]) -> None:
        for tenant in self.tenants:
            use = uses[tenant]
            tenant.host_peak_mib = max(tenant.host_peak_mib, use.host_mib)
            self._lists_ours |= use.memory_mib is not None
            if use.memory_mib is not None:
                tenant.hold(use.memory_mib, now)
            elif self._lists_ours:
                tenant.memory_mib = 0
        # A reading may still have the memory of a command that has just left.
        if not self._lists_ours and now - self._left > _MEMORY_LINGERS_S:
            self._divide_memory(now)

    def _divide_memory(self, now: float) -> None:
        """Divide memory among commands where the driver's process ids mean nothing, as in a container. Each gets what
        it is thought to need, the oldest first, and the rest goes to those that have not been measured.
        """
        left, parts = self.memory_mib - self.others.memory_mib, {}
        for tenant in self.tenants:
            needed_mib = tenant.peak_mib if tenant.shares else tenant.expected.memory_mib * tenant.is_trusted
            parts[tenant] = min(left, needed_mib)
            left -= parts[tenant]
        new = [tenant for tenant in self.tenants if not tenant.shares] or self.tenants
        for tenant, part in parts.items():
            if (held := part + (tenant in new) * left / len(new)) >= _SMALLEST_CONTEXT_MIB:
                tenant.hold(held, now)

    def _count_work(self, now: float, length_s: float, uses: Mapping[Tenant, Use]) -> None:
        """Add up each command's work. The model needs solo busy times, which exceed those measured beside others."""
        is_full, busy = self.recent_busy >= FULL, max(0.0, self._looks[-1].busy - (self.others.busy or 0))
        slowed = self._speeds({tenant: tenant.busy for tenant in self.tenants if tenant.works_at(now)})
        alone = {t: min(1.0, t.busy / speed) if t.shares else t.busy for t, speed in slowed.items()}
        if_light = self._speeds(alone)
        if_heavy = self._speeds({tenant: 1 if is_full and not tenant.is_proven else alone[tenant] for tenant in alone})
        for tenant in self.tenants:
            lived_s, use = min(length_s, now - tenant.started), uses[tenant]
            queued_s = use.queued_s * (len(self.tenants) > 1)
            tenant.work_s += max(0.0, lived_s * if_light.get(tenant, 1) - queued_s)
            tenant.work_if_heavy_s += max(0.0, lived_s * if_heavy.get(tenant, 1) - queued_s)
            tenant.busy_s += lived_s * busy / len(self.tenants)
            tenant.cpu_s += use.cpu_s
            tenant.room_s += lived_s * (tenant in alone and not is_full)
            tenant.full_s += lived_s * (tenant in alone and is_full)

    def _speeds(self, busy: Mapping[Tenant, float]) -> dict[Tenant, float]:
        return dict(zip(busy, self._model.speeds(list(busy.values())), strict=True))

    def _measure_newcomer(self, newcomer: Tenant, now: float) -> None:
        """Credit a new command with the busy time that the others do not explain, once it has loaded its data."""
        assert newcomer.arrived is not None
        looks, lag_s = list(self._looks), max(0.0, now - self._settle_s - newcomer.arrived)
        halves = looks[: max(1, len(looks) // 2)], looks[len(looks) // 2 :]
        early, late = (self._own_busy(half) - _explained(half, newcomer) for half in halves)
        is_full = self.recent_busy >= FULL
        if min(early, late) >= _IDLE or is_full or lag_s >= newcomer.expected.lag_s + self._settle_s:
            newcomer.lag_s = lag_s
            self._record(newcomer, max(0.0, late, (early + late) / 2), is_full=is_full)
            self._measured = now

    def _measure(self, steady: list[Tenant], now: float) -> None:
        """Scale the commands' shares to the GPU's busy time. A full GPU is blamed on those not known to be light."""
        self._measured, is_full = now, _mean(self._looks, lambda look: look.busy) >= FULL
        own, explained = self._own_busy(self._looks), _explained(self._looks)
        if is_full and (doubted := [tenant for tenant in steady if not tenant.is_known]):
            shares = {tenant: tenant.busy + max(0.0, own - explained) / len(doubted) for tenant in doubted}
        elif explained < _IDLE:
            shares = dict.fromkeys(steady, own / len(steady))
        else:
            shares = {tenant: tenant.busy * max(own / explained, is_full) for tenant in steady}
        for tenant, share in shares.items():
            self._record(tenant, min(1.0, share), is_full=is_full)

    def _record(self, tenant: Tenant, share: float, *, is_full: bool) -> None:
        tenant.shares.append(share)
        tenant.cores = _mean(self._looks, lambda look: look.cpu_s.get(tenant, 0) / look.length_s)
        tenant.is_known |= not is_full or all(len(look.cpu_s) == 1 for look in self._looks)

    def _own_busy(self, looks: Sequence[_Look]) -> float:
        return max(0.0, _mean(looks, lambda look: look.busy) - (self.others.busy or 0))


def _explained(looks: Sequence[_Look], without: Tenant | None = None) -> float:
    return _mean(looks, lambda look: sum(tenant.busy for tenant in look.cpu_s if tenant is not without))


def _mean(looks: Sequence[_Look], figure: Callable[[_Look], float]) -> float:
    return fmean(map(figure, looks), [look.length_s for look in looks]) if looks else 0
