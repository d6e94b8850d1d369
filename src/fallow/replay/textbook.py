"""Running the engine of the textbook policies."""

import time
from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.model.notices import Notice
from fallow.replay.demands import island_numbers, layout_of
from fallow.replay.engine.common.layout import Int64s, Layout
from fallow.replay.engine.textbook.conservative import Conservative
from fallow.replay.engine.textbook.jobs import JobArrays
from fallow.replay.engine.textbook.loop import Engine
from fallow.replay.engine.textbook.machine import PoolMachine
from fallow.replay.engine.textbook.nodes import NodeMachine
from fallow.replay.engine.textbook.state import EngineState
from fallow.replay.policies import BACKFILLS, DEFAULT_DEPTH, ESTIMATES, ORDERS, PLACEMENTS, POOL, Policy
from fallow.replay.result import Progress, Replay
from fallow.replay.scenario import Scenario

# Scheduling passes between progress reports. Ctrl-C takes effect only then.
_STEPS = 4096


@dataclass(frozen=True)
class Island:
    """Nodes that are scheduled together. Job n of `jobs` is the scenario's row `rows[n]`, timed from `origin_s`."""

    rows: Int64s
    nodes: Int64s
    origin_s: int
    jobs: JobArrays
    layout: Layout


def textbook_jobs(jobs: pl.DataFrame) -> pl.DataFrame:
    """A textbook policy replays only the jobs that ran, each from its arrival, on a cluster that starts empty."""
    ran = jobs.drop_nulls("job")
    ran = ran if ran["job"].is_sorted() else ran.sort("job")
    return ran.with_columns(enters_s="arrival_s", counted="chosen")


def replay_textbook(scenario: Scenario, progress: Progress) -> Replay:
    policy, start = scenario.policy, np.empty(scenario.jobs.height, np.int64)
    engine_s, done, limited = 0.0, 0, False
    for island in islands_of(scenario):
        began = time.perf_counter()
        engine = build_engine(island, policy, pooled=scenario.pooled)
        while engine.advance(_STEPS):
            progress((done + engine.finished) / len(start))
        engine_s += time.perf_counter() - began
        if engine.finished != len(island.rows):
            raise AssertionError(f"the engine left {len(island.rows) - engine.finished} jobs waiting")
        done += engine.finished
        start[island.rows] = np.asarray(engine.state.start) + island.origin_s
        limited |= isinstance(engine.backfill, Conservative) and engine.backfill.reached_depth
    depth = policy.backfill_depth or DEFAULT_DEPTH
    text = f"At times more than {depth:,} jobs waited. Conservative backfill planned only for that many."
    never = dict.fromkeys(("preempted", "suspended", "is_repeat"), False)
    once: dict[str, str | bool] = {"eligible_s": "arrival_s", "work_s": "run_s", **never}
    jobs = scenario.jobs.with_columns(start_s=pl.Series(start), **once).with_columns(
        wait_s=pl.col("start_s") - pl.col("arrival_s")
    )
    return Replay(jobs, engine_s, (Notice("note", text),) if limited else ())


def replay_pool(arrival_s: Int64s, size: Int64s, run_s: Int64s, capacity: int) -> Int64s:
    """Start times under EASY on one pool, for jobs in order of arrival that each ask for twice their run time."""
    if not len(size):
        return arrival_s
    sizes, shape = np.unique(size, return_inverse=True)
    ones, size = np.ones(len(sizes), np.int64), np.ascontiguousarray(size)
    layout = layout_of(np.array([[capacity]]), sizes[:, None], ones, ones - 1, np.ones((1, 1), bool))
    jobs = JobArrays(
        arrival=arrival_s - arrival_s[0],
        run=np.ascontiguousarray(run_s),
        limit=2 * run_s + 1,
        size=size,
        shape=shape.astype(np.int32),
        user=np.zeros(len(size), np.int32),
        weight=size / capacity,
    )
    engine = build_engine(Island(np.arange(len(size)), np.arange(1), 0, jobs, layout), Policy(), pooled=True)
    while engine.advance(_STEPS):
        pass
    return np.asarray(engine.state.start) + int(arrival_s[0])


def build_engine(island: Island, policy: Policy, *, pooled: bool) -> Engine:
    jobs = island.jobs
    machine = (PoolMachine if pooled else NodeMachine)(jobs, island.layout, PLACEMENTS[policy.placement or POOL]())
    state = EngineState(jobs, machine)
    backfill = BACKFILLS[policy.backfill](state, policy)
    return Engine(state, ORDERS[policy.order](jobs, policy), ESTIMATES[policy.estimate](jobs), backfill)


def islands_of(scenario: Scenario) -> tuple[Island, ...]:
    jobs, demands = scenario.jobs, scenario.demands
    arrival, run, limit = (jobs[name].to_numpy() for name in ("arrival_s", "run_s", "limit_s"))
    user = (jobs["user"].rank("dense").cast(pl.Int32) - 1).fill_null(-1).to_numpy()
    shape = jobs["shape"].to_numpy()
    # Only partitions of jobs that ran form islands: a job that never ran may name several, and would join them.
    island_of_node = island_numbers(demands.members[np.unique(demands.partition[shape])])
    island_of_job = demands.island_of(shape, island_of_node)
    islands = []
    for island in np.unique(island_of_job):
        rows = np.flatnonzero(island_of_job == island)
        nodes = np.flatnonzero(island_of_node == island)
        shapes, local_shape = np.unique(shape[rows], return_inverse=True)
        # The first resource that these jobs use is the one by which the engine prunes its searches.
        used = np.flatnonzero(demands.demand[shapes].any(axis=0))
        capacity, demand = demands.capacity[np.ix_(nodes, used)], demands.demand[np.ix_(shapes, used)]
        layout = layout_of(capacity, demand, demands.width[shapes], demands.group[shapes], demands.allowed[:, nodes])
        arrays = JobArrays(
            arrival=arrival[rows] - arrival[rows[0]],
            run=run[rows],
            limit=limit[rows],
            size=demand[local_shape, 0],
            shape=local_shape.astype(np.int32),
            user=user[rows],
            weight=(demand / capacity.sum(axis=0)).max(axis=1)[local_shape],
        )
        islands.append(Island(rows, nodes, int(arrival[rows[0]]), arrays, layout))
    return tuple(islands)
