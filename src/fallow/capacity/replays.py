"""The mean wait of each type's jobs on other hardware, under other loads."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

import numpy as np
import polars as pl

from fallow.model.progress import report_progress
from fallow.model.units import MINUTE
from fallow.recommend.evaluation.effort import LONG_LOG_JOBS
from fallow.recommend.evaluation.runner import most_threads
from fallow.recommend.evaluation.trials import Testbed
from fallow.replay.changes.base import Change
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.run import replay
from fallow.replay.scenario import Scenario
from fallow.replay.slurm.limits import site_limits
from fallow.replay.workload import NotReplayableError
from fallow.slurm.site import Site
from fallow.workers.pool import Check, WorkerPool

Relief = Literal["cpus", "memory", "limits", "downtime"]
# A log is one sample of the demand. The means of its stretches give an 80% range, by Student's t.
_STRETCHES, _T = 8, 1.41
_PLENTY = 100
# A scheduler looks at its queue about once a minute, so shorter waits need no other cause.
NO_QUEUE_S = 2 * MINUTE
c = pl.col


@dataclass(frozen=True)
class Setup:
    """Today's scenario under `load` times the demand, with `changes` made in order, and without some constraints."""

    load: float = 1
    changes: tuple[Change | ChangeSet, ...] = ()
    reliefs: tuple[Relief, ...] = ()


@dataclass(frozen=True)
class Wait:
    """A mean wait with its range. It `is_growing` if the queue was still getting longer when the log ended."""

    mean_s: float
    low_s: float
    high_s: float
    is_growing: bool = False

    def corrected(self, recorded_s: float, replayed_s: float) -> "Wait":
        """Allows for the error of today's replay. The range also covers the wait without that correction."""
        is_queue = min(recorded_s, replayed_s) >= NO_QUEUE_S
        scale, shift_s = (recorded_s / replayed_s, 0) if is_queue else (1, recorded_s - replayed_s)
        mean_s, low_s, high_s = (max(0, scale * own + shift_s) for own in (self.mean_s, self.low_s, self.high_s))
        return Wait(mean_s, min(low_s, self.low_s), max(high_s, self.high_s), self.is_growing)


@dataclass(frozen=True)
class Waits:
    """`by_pool` goes by the type that jobs ran on in the record. `unfit` counts the GPU jobs that could not run.

    The `moved_jobs` ran on another type, each for `added_run_s` longer on average.
    """

    by_pool: Mapping[str, Wait]
    all_jobs_s: float
    unfit: Mapping[str, int]
    moved_jobs: float = 0
    added_run_s: float = 0


@dataclass(frozen=True)
class _Sums:
    """One replay's. `stretches` has the `jobs` and the `wait_s` in all of each `gpu_pool` and `stretch`."""

    stretches: pl.DataFrame
    unfit: Mapping[str, int]
    moved_jobs: int = 0
    added_run_s: int = 0


class Replays:
    """Replays each setup once for each seed, on the whole log. Each type's waits are corrected to its `recorded_s`."""

    def __init__(self, today: Scenario, split: int, recorded_s: Mapping[str, float], pool: WorkerPool) -> None:
        self._recorded_s = recorded_s
        self.today, self.count = today, 0
        self._bed, self._pool, self._known = Testbed(today, split, {}), pool, dict[Setup, Waits]()
        # A long log has less noise, and each of its replays takes longer.
        self._seeds = 3 if today.jobs.height <= LONG_LOG_JOBS else 1

    def __getitem__(self, setup: Setup) -> Waits:
        self.run([Setup(), setup])
        waits, today = self._known[setup], self._known[Setup()].by_pool
        by_pool = {
            name: wait.corrected(self._recorded_s.get(name, today[name].mean_s), today[name].mean_s)
            for name, wait in waits.by_pool.items()
        }
        return replace(waits, by_pool=by_pool)

    def run(self, setups: Iterable[Setup]) -> None:
        fresh = [setup for setup in dict.fromkeys(setups) if setup not in self._known]
        if not fresh:
            return
        trials, found = [(setup, seed) for setup in fresh for seed in range(self._seeds)], {}
        for nth, sums in self._pool.map(_replayed, self._bed, trials, most_threads=most_threads(self.today)):
            found[trials[nth]], self.count = sums, self.count + 1
            report_progress(f"Trying other hardware: {self.count:,} replays")
        self._known |= {setup: _mean([found[setup, seed] for seed in range(self._seeds)]) for setup in fresh}


def _replayed(bed: Testbed, trial: tuple[Setup, int], check: Check) -> _Sums:
    setup, seed = trial
    scenario = replace(_on_gpu_nodes(bed.today).loaded(setup.load) if setup.load != 1 else bed.today, seed=seed)
    for change in setup.changes:
        scenario = change.apply(scenario, bed.earlier) if scenario.jobs.height else scenario
    gone = bed.today.jobs.drop_nulls(["job", "gpu_pool"]).join(scenario.jobs, on="job", how="anti")
    unfit = dict(gone.group_by("gpu_pool").len().rows())
    try:
        runs = replay(_relieved(scenario, setup.reliefs), lambda _: check()).jobs.filter("counted")
    except NotReplayableError:
        return _Sums(pl.DataFrame(schema={"gpu_pool": pl.String, "stretch": int, "jobs": int, "wait_s": int}), unfit)
    # A job that is split has one wait, the sum of its pieces'.
    is_piece = (c("job") != c("part_of")) & ~c("is_repeat") if "part_of" in runs.columns else c("job").is_null()
    stretch = (c("arrival_s").rank("ordinal").cast(pl.Int64) - 1) * _STRETCHES // pl.len()
    stretches = runs.group_by("gpu_pool", stretch=stretch.over("gpu_pool")).agg(
        pl.sum("wait_s"), jobs=(~is_piece).sum()
    )
    if "is_new_entry" not in runs.columns:
        return _Sums(stretches, unfit)
    moved = runs.filter("is_new_entry", ~c("preempted"))
    return _Sums(stretches, unfit, moved.height, moved.select((c("end_s") - c("start_s") - c("run_s")).sum()).item())


def _on_gpu_nodes(today: Scenario) -> Scenario:
    """Drops the jobs that never share a node with GPU jobs. Under growth they would only slow the replay."""
    islands = today.jobs.filter(c("gpus") > 0)["island"].unique()
    stays = c("island").is_in(islands.implode()).any().over("entry_of")
    return today.with_jobs(today.jobs.filter(stays))


def _relieved(scenario: Scenario, reliefs: tuple[Relief, ...]) -> Scenario:
    if "limits" in reliefs:
        jobs, limits, accrual = site_limits(scenario.jobs, [Site()], scenario.usage)
        scenario = replace(scenario.with_jobs(jobs), limits=limits, accrual=accrual, user_caps={}, user_cap=None)
    if "downtime" in reliefs:
        scenario = replace(scenario, outages=scenario.outages.clear(), reservations=())
    cpus, mib = (_PLENTY if name in reliefs else 1 for name in ("cpus", "memory"))
    if cpus == mib == 1:
        return scenario
    nodes = tuple(
        replace(node, cpus=node.cpus and node.cpus * cpus, mem_mib=node.mem_mib and node.mem_mib * mib)
        if node.gres
        else node
        for node in scenario.cluster.nodes
    )
    return scenario.on(replace(scenario.cluster, nodes=nodes))


def _mean(replays: list[_Sums]) -> Waits:
    rows = pl.concat(
        [own.stretches.with_columns(seed=seed) for seed, own in enumerate(replays)], how="diagonal_relaxed"
    )
    mean = c("wait_s").sum() / c("jobs").sum().clip(1)
    by_pool = {}
    for (name,), own in rows.drop_nulls("gpu_pool").group_by("gpu_pool"):
        seeds, stretches = (own.group_by(key).agg(mean).sort(key)["wait_s"].to_numpy() for key in ("seed", "stretch"))
        mean_s = own.select(mean).item()
        error = (
            float(np.std(stretches, ddof=1)) / math.sqrt(len(stretches)) / mean_s
            if mean_s and stretches[1:].size
            else 0
        )
        low_s, high_s = mean_s * math.exp(-_T * error), mean_s * math.exp(_T * error)
        is_growing = stretches.argmax() >= _STRETCHES - 2 and stretches[-1] > 1.5 * mean_s
        by_pool[name] = Wait(mean_s, float(min(low_s, *seeds)), float(max(high_s, *seeds)), bool(is_growing))
    moved = fmean(own.moved_jobs for own in replays)
    added_s = fmean(own.added_run_s for own in replays) / moved if moved else 0
    return Waits(by_pool, rows.select(mean).item(), replays[0].unfit, moved, added_s)
