"""The ways to meet a target: which type is bought for whose jobs, and what else is changed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fallow.capacity.gpu_types import GpuType, slowdown
from fallow.capacity.options import CapacityOptions
from fallow.capacity.replays import Setup
from fallow.capacity.result import Move
from fallow.recommend.plan import Step
from fallow.replay.changes.add_gpus import AddGpus, MoreGpus
from fallow.replay.changes.base import Change
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.move_jobs import AddNewType, MoveJobs, RetireTypes
from fallow.replay.scenario import Scenario

# A job fits a GPU if its peak leaves a tenth of the memory free.
_ROOM = 0.9
ASSUMED_SLOWDOWN, ASSUMED_USERS_PCT, _MEASURED_PCT = 2, 50, 50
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

    def heir(self, name: str) -> str | None:
        """The type that takes a retired type's jobs."""
        return self.buys[name] if self.types[name].successor is not None else None

    def setup(self, nodes: Mapping[str, int], load: float) -> Setup:
        changes = list[Change | ChangeSet]()
        for new in self.bought:
            if new.like is not None and nodes.get(new.name):
                changes.append(AddNewType(new.name, new.like, nodes[new.name], new.node_gpus))
                changes += [self._onto_new(new)] * (self.heir(new.like) != new.name)
        more = [
            MoreGpus(own.name, count * own.node_gpus)
            for own in self.bought
            if own.gpus and (count := nodes.get(own.name))
        ]
        changes += [AddGpus(tuple(more))] * bool(more)
        if retired := [self.types[name] for name in self.buys if self.heir(name) is not None]:
            changes += [
                self._onto_heir(old)
                for old in retired
                if (heir := self.types[self.buys[old.name]]).gpus or nodes.get(heir.name)
            ]
            changes.append(RetireTypes(tuple(old.name for old in retired)))
        changes += [ChangeSet(*(part for step in self.steps for part in step.change.parts))] * bool(self.steps)
        return Setup(load, (*changes, *map(self._onto_idle, self.moves)))

    def _onto_new(self, new: GpuType) -> MoveJobs:
        assert new.like is not None and new.speedup
        is_smaller = (new.memory_mib or float("inf")) < (self.types[new.like].memory_mib or 0)
        return MoveJobs(new.like, new.name, 1 / new.speedup, _most_mib(self.types[new.like], new), not is_smaller)

    def _onto_heir(self, old: GpuType) -> MoveJobs:
        heir = self.types[self.buys[old.name]]
        factor = 1 / heir.speedup if heir.speedup and heir.like == old.name else slowdown(old, heir, self.options) or 1
        return MoveJobs(old.name, heir.name, factor, _most_mib(old, heir), for_good=True)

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


def moves_to_idle_types(strategy: Strategy, crowded: Sequence[str]) -> Iterator[Move]:
    """For each crowded type, a move to the type with the most free GPUs, if that is much emptier."""
    staying = {name: own.use for name, own in strategy.types.items() if own.use and own.successor is None}
    for name in (name for name in crowded if name in staying):
        emptier = [
            use
            for other, use in staying.items()
            if other
            and use.duty_pct <= staying[name].duty_pct - _EMPTIER_PCT
            and name not in strategy.takes_jobs_of[other]
        ]
        if emptier:
            roomiest = max(emptier, key=lambda use: (100 - use.duty_pct) * use.capacity)
            source, target = strategy.types[name], strategy.types[roomiest.name]
            fit: Literal["all", "measured", "assumed"] = "assumed"
            if target.memory_mib and source.memory_mib and target.memory_mib >= source.memory_mib:
                fit = "all"
            elif target.memory_mib and source.measured_pct >= _MEASURED_PCT:
                fit = "measured"
            factor = slowdown(source, target, strategy.options) or ASSUMED_SLOWDOWN
            yield Move(name, target.name, factor, fit, target.memory_mib)


def free_strategies(chosen: Strategy, steps: Sequence[Step], moves: Sequence[Move]) -> list[Strategy]:
    """The chosen purchase after the plan's steps, after the moves, and after both."""
    parts = [(tuple(steps), ()), ((), tuple(moves)), *[(tuple(steps), tuple(moves))] * bool(steps and moves)]
    return [
        replace(chosen, steps=own_steps, moves=own_moves) for own_steps, own_moves in parts if own_steps or own_moves
    ]


def _most_mib(source: GpuType, target: GpuType) -> float | None:
    """The highest peak with which a job may move. Any job fits a GPU that is as large as its own."""
    if not target.memory_mib or target.memory_mib >= (source.memory_mib or float("inf")):
        return None
    return _ROOM * target.memory_mib
