"""What the nodes say of a job's GPUs now. The store's samples end minutes ago."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

from fallow.analysis.samples.matching import same_node, same_user
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.samples.devices import HOLE_S
from fallow.model.samples.node_state import PUBLISH_EVERY_S, GpuHolder, GpuState, NodeState
from fallow.notify.idleness import Spell
from fallow.slurm.hostlist import hosts_if_valid
from fallow.store.states import read_state

FRESH_S = 60
# This much of FRESH_S is reserved for scancel to reach the controller.
_SCANCEL_S = 10
# How far a node's clock may be ahead of this machine's.
_AHEAD_S = 5
RENEWAL_S, POLL_S = 2.5 * PUBLISH_EVERY_S, 0.5


class NotConfirmedIdle(Exception):
    """Why a job cannot be said to be idle now."""


class _NotRenewed(NotConfirmedIdle):
    """The node's state is too old, but its next one may confirm that the job is idle."""


@dataclass(frozen=True)
class _Sighting:
    """A node's state, with times on the local monotonic clock. `written_after` is when the one before was last seen."""

    state: NodeState
    first_seen: float
    last_seen: float
    written_after: float | None


class NodeStates:
    """Reads nodes' states. One is fresh only if its own times say so, and it was seen to replace another.

    Times alone could deceive: the last state of a dead node whose clock was ahead looks fresh for a while.
    """

    def __init__(self, stores: Sequence[Path], clock: Callable[[], datetime]) -> None:
        self._stores, self._clock = stores, clock
        self._sightings: dict[str, _Sighting] = {}

    def not_working(self, spells: Iterable[Spell], on_notice: Callable[[Notice], None]) -> Iterator[Spell]:
        """Yields the spells whose jobs no node has seen working since. A warning needs no confirmation by a node."""
        for spell in spells:
            gpus = (gpu for node, state in self._look(spell.gpus) for gpu in _gpus_of(spell, node, state))
            if any(_has_worked(gpu, spell) for gpu in gpus):
                on_notice(Notice("note", "No warning, because it has worked again.", source=f"job {spell.run.job_id}"))
            else:
                yield spell

    def await_idle(self, spell: Spell, later: Iterable[Spell]) -> None:
        """Retries `confirm_idle` until the nodes' next states come, and watches `later` jobs' nodes meanwhile."""
        deadline = time.monotonic() + RENEWAL_S
        while True:
            try:
                self.confirm_idle(spell)
                return
            except _NotRenewed:
                if time.monotonic() > deadline:
                    raise
                self._look({node for other in later for node in other.gpus})
                time.sleep(POLL_S)

    def confirm_idle(self, spell: Spell) -> float:
        """Raises unless the spell goes on, on every GPU. Returns for how many seconds the readings stay fresh."""
        nodes = spell.gpus
        if not (hosts := hosts_if_valid(spell.job["node_list"] or "")):
            raise NotConfirmedIdle("Slurm does not say which nodes it has")
        if unseen := [host for host in hosts if not any(same_node(node, host) for node in nodes)]:
            raise NotConfirmedIdle(f"the store has no samples of it from {unseen[0]}")
        sightings = {node: self._sight(node) for node in sorted(nodes)}
        now, now_s = self._clock(), time.monotonic()
        oldest = {node: _oldest_idle_reading(spell, node, seen.state, now) for node, seen in sightings.items()}
        ages = [(now - reading).total_seconds() for reading in oldest.values()]
        for node, seen in sightings.items():
            unseen_s = FRESH_S if seen.written_after is None else now_s - seen.written_after
            ages.append(unseen_s + (seen.state.time - oldest[node]).total_seconds())
            if ages[-1] >= FRESH_S - _SCANCEL_S:
                kind = _NotRenewed if now_s - seen.first_seen < RENEWAL_S else NotConfirmedIdle
                raise kind(f"{node} has stopped renewing its state")
        return FRESH_S - max(ages)

    def _look(self, nodes: Iterable[str]) -> list[tuple[str, NodeState]]:
        """The current state of each of the nodes whose state can be read."""
        states = []
        for node in nodes:
            with suppress(NotConfirmedIdle):
                states.append((node, self._sight(node).state))
        return states

    def _sight(self, node: str) -> _Sighting:
        # Taken before the read, which can be slow.
        now_s = time.monotonic()
        try:
            states = [state for store in self._stores if (state := read_state(store, node))]
        except InputError as error:
            raise NotConfirmedIdle(str(error).rstrip(".")) from error
        if not states:
            raise NotConfirmedIdle(
                f"no monitor publishes the state of {node}, and stored or imported samples alone are too old"
            )
        state, last = max(states, key=lambda state: state.time), self._sightings.get(node)
        if last and last.state == state:
            self._sightings[node] = replace(last, last_seen=now_s)
        else:
            written_after = last.last_seen if last and last.state.time < state.time else None
            self._sightings[node] = _Sighting(state, now_s, now_s, written_after)
        return self._sightings[node]


def _oldest_idle_reading(spell: Spell, node: str, state: NodeState, now: datetime) -> datetime:
    """The oldest last reading of the job's GPUs on a node. Raises NotConfirmedIdle unless all continue the spell."""
    if (ahead_s := (state.time - now).total_seconds()) > _AHEAD_S:
        raise NotConfirmedIdle(f"the clock of {node} is {ahead_s:.0f} s ahead of this machine's")
    gpus, stored, readings = list(_gpus_of(spell, node, state)), spell.gpus[node], []
    if lost := stored - {gpu.uuid for gpu in gpus}:
        raise NotConfirmedIdle(f"the monitor of {node} does not see {min(lost)}")
    for gpu in gpus:
        name = f"GPU {gpu.uuid if gpu.index is None else gpu.index} of {node}"
        if _has_worked(gpu, spell):
            raise NotConfirmedIdle(f"{name} has worked again")
        if gpu.last_reading is None or gpu.idle_since is None or gpu.last_reading > state.time:
            raise NotConfirmedIdle(f"{name} has no reading")
        if (age_s := (now - gpu.last_reading).total_seconds()) >= FRESH_S - _SCANCEL_S:
            raise NotConfirmedIdle(f"the last reading of {name} is {age_s:.0f} s old, by that node's clock")
        if gpu.uuid not in stored or not any(_is_job(h, spell) and h.since <= spell.until for h in gpu.holders):
            raise NotConfirmedIdle(f"{name} has changed hands since the store's last sample")
        if gpu.idle_since > spell.until:
            raise NotConfirmedIdle(
                f"{name} went unmeasured after the store's last sample, as when its monitor restarts"
            )
        readings.append(gpu.last_reading)
    return min(readings)


def _gpus_of(spell: Spell, node: str, state: NodeState) -> Iterator[GpuState]:
    """The node's GPUs that the job holds, according to either the store or the node."""
    stored = spell.gpus[node]
    return (gpu for gpu in state.gpus if gpu.uuid in stored or any(_is_job(holder, spell) for holder in gpu.holders))


def _has_worked(gpu: GpuState, spell: Spell) -> bool:
    """Whether the GPU worked after the spell began. Work can seem to fall inside it if a clock was set back."""
    began = min(spell.since + timedelta(seconds=HOLE_S), spell.until)
    return gpu.last_active is not None and gpu.last_active > began


def _is_job(holder: GpuHolder, spell: Spell) -> bool:
    own_id = holder.job_id_raw or holder.job_id
    has_id = own_id is not None and own_id in (spell.job["job_id_raw"], spell.job["job_id"])
    return has_id and same_user(holder.user, spell.job["user"]) is not False
