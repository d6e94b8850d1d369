"""The ways to meet a target: which type is bought for whose jobs, and what else is changed."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fallow.capacity.gpu_types import GpuType, slowdown
from fallow.capacity.options import CapacityOptions
from fallow.capacity.replays import Setup
from fallow.capacity.result import Move
from fallow.recommend.plan import Step
from fallow.replay.changes.add_gpus import AddGpus, MoreGpus
from fallow.replay.changes.base import Change
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.move_jobs import MoveJobs
from fallow.replay.changes.new_type import AddNewType
from fallow.replay.changes.retire_types import RetireTypes
from fallow.replay.scenario import Scenario

# A job fits a GPU if its peak leaves a tenth of the memory free.
_ROOM = 0.9
ASSUMED_USERS_PCT, _MEASURED_PCT = 50, 50
_EMPTIER_PCT = 20


@dataclass(frozen=True)
class Strategy:
    """For the jobs that ran on each type, `buys` names the type to add. `steps` and `moves` cost nothing.

    Each type `takes_jobs_of` the other types whose jobs may run on it today.
    """

    types: Mapping[str, GpuType]
    options: CapacityOptions
    takes_jobs_of: Mapping[str, Sequence[str]]
    buys: Mapping[str, str]
    steps: tuple[Step, ...] = ()
    moves: tuple[Move, ...] = ()

    @property
    def bought(self) -> list[GpuType]:
        return [self.types[name] for name in dict.fromkeys(self.buys.values())]

    def successor(self, name: str) -> str | None:
        """The type that takes a retired type's jobs."""
        return self.buys[name] if self.types[name].successor is not None else None

    def slowdown(self, source: str, target: str) -> float | None:
        return slowdown(self.types[source], self.types[target], self.types, self.options)

    def setup(self, nodes: Mapping[str, int], load: float) -> Setup:
        return Setup(load, tuple(self._changes(nodes)))

    def _changes(self, nodes: Mapping[str, int]) -> Iterator[Change | ChangeSet]:
        added = [(kind, count) for kind in self.bought if (count := nodes.get(kind.name))]
        for new, count in added:
            if new.like is not None:
                yield AddNewType(new.name, new.like, count, new.node_gpus)
                if self.successor(new.like) != new.name:
                    yield self._onto_new(new)
        if more := tuple(MoreGpus(kind.name, count * kind.node_gpus) for kind, count in added if kind.gpus):
            yield AddGpus(more)
        if retired := {name: self.types[own] for name in self.buys if (own := self.successor(name)) is not None}:
            for name, successor in retired.items():
                if successor.gpus or nodes.get(successor.name):
                    factor, most_mib = self.slowdown(name, successor.name), _most_mib(self.types[name], successor)
                    assert factor
                    yield MoveJobs(name, successor.name, factor, most_mib, for_good=True)
            yield RetireTypes(tuple(retired))
        if self.steps:
            yield ChangeSet(*(part for step in self.steps for part in step.change.parts))
        yield from map(self._onto_idle, self.moves)

    def _onto_new(self, new: GpuType) -> MoveJobs:
        assert new.like is not None and new.speedup
        is_smaller = (new.memory_mib or float("inf")) < (self.types[new.like].memory_mib or 0)
        return MoveJobs(new.like, new.name, 1 / new.speedup, _most_mib(self.types[new.like], new), not is_smaller)

    def _onto_idle(self, move: Move) -> MoveJobs:
        most_mib = _most_mib(self.types[move.source], self.types[move.target])
        users_pct = ASSUMED_USERS_PCT if move.fit == "assumed" else 100
        return MoveJobs(move.source, move.target, move.slowdown, most_mib, move.fit != "measured", users_pct)


def purchase_strategies(types: Mapping[str, GpuType], options: CapacityOptions, today: Scenario) -> Iterator[Strategy]:
    """More of each type for its own jobs; then each new type instead; then one type for all who can use it."""
    own = {name: kind.successor if kind.successor is not None else name for name, kind in types.items() if kind.gpus}
    takes = {name: _takes_jobs_of(today, name) for name in own}
    found = [own, *(own | {new.like: new.name} for new in types.values() if new.like is not None)]
    found += [
        own | dict.fromkeys(others, name)
        for name in own
        if own[name] == name and (others := [other for other in takes[name] if own.get(other) == other])
    ]
    for nth, buys in enumerate(found):
        if buys not in found[:nth]:
            yield Strategy(types, options, takes, buys)


def _takes_jobs_of(today: Scenario, gpu_type: str) -> list[str]:
    """The other types most of whose jobs could have run on this one as they were."""
    if today.pooled:
        return []
    demands, having = today.demands, [gpu_type in node.gres for node in today.hardware.nodes]
    may_run = np.asarray(demands.allowed[:, having].any(axis=1))[demands.group[today.jobs["shape"].to_numpy()]]
    jobs = today.jobs.select("entry_of", "gpu_pool").with_columns(may_run=may_run).drop_nulls("gpu_pool")
    shares = jobs.group_by("entry_of", "gpu_pool").max().drop("entry_of").group_by("gpu_pool").mean()
    return sorted(name for name, share in shares.rows() if name != gpu_type and share > 0.5)


def emptier_types(strategy: Strategy, name: str, among: Collection[str]) -> list[GpuType]:
    """The types that stay, are much emptier than this one, and do not take its jobs yet."""
    staying = {own: use for own in among if (use := strategy.types[own].use) and strategy.successor(own) is None}
    most_pct = staying[name].duty_pct - _EMPTIER_PCT if name in staying else -1
    return [
        strategy.types[other]
        for other, use in staying.items()
        if other and use.duty_pct <= most_pct and name not in strategy.takes_jobs_of[other]
    ]


def move_of(strategy: Strategy, name: str, targets: Sequence[GpuType]) -> Move | None:
    """A move to the target that has room for most of the type's work, among those whose speed is known."""
    source = strategy.types[name]
    rooms = [
        ((100 - target.use.duty_pct) * target.gpus / factor, factor, target)
        for target in targets
        if target.use and (factor := strategy.slowdown(name, target.name))
    ]
    if not rooms:
        return None
    _, factor, target = max(rooms, key=lambda room: room[0])
    if target.memory_mib and source.memory_mib and target.memory_mib >= source.memory_mib:
        return Move(name, target.name, factor, "all", target.memory_mib)
    is_measured = target.memory_mib and source.measured_pct >= _MEASURED_PCT
    return Move(name, target.name, factor, "measured" if is_measured else "assumed", target.memory_mib)


def free_strategies(chosen: Strategy, steps: tuple[Step, ...], moves: tuple[Move, ...]) -> Iterator[Strategy]:
    """The chosen purchase after the plan's steps, after the moves, and after both."""
    if steps:
        yield replace(chosen, steps=steps)
    if moves:
        yield replace(chosen, moves=moves)
    if steps and moves:
        yield replace(chosen, steps=steps, moves=moves)


def _most_mib(source: GpuType, target: GpuType) -> float | None:
    """The highest peak with which a job may move. Any job fits a GPU that is as large as its own."""
    if not target.memory_mib or target.memory_mib >= (source.memory_mib or float("inf")):
        return None
    return _ROOM * target.memory_mib
