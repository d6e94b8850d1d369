"""Running the engine on a problem."""

import time
from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.progress import report_progress
from fallow.model.waits import WaitStats, wait_stats
from fallow.replay.engine.conservative import Conservative
from fallow.replay.engine.loop import Engine
from fallow.replay.engine.machine import Layout, Pool
from fallow.replay.engine.nodes import Nodes
from fallow.replay.engine.state import State
from fallow.replay.engine.workload import Int64s, Workload
from fallow.replay.policies import BACKFILLS, DEFAULT_DEPTH, ESTIMATES, ORDERS, PLACEMENTS, POOL, Policy
from fallow.replay.problem import Island, Problem

# Passes between two looks at the clock, which is also when Ctrl-C takes effect.
_STEPS = 4096
TOO_LONG = "the replay runs for over 1,000 years. Check the log's run times and their unit."


@dataclass(frozen=True)
class Replay:
    """`jobs` is the problem's table with the replayed `start_s` and `wait_s`.

    `engine_s` covers building the engine's state and running it, but not reading the log or preparing the problem.
    """

    jobs: pl.DataFrame
    engine_s: float
    notices: tuple[Notice, ...]

    def stats(self) -> WaitStats:
        return wait_stats(self.jobs.select("wait_s", "run_s", "user", "counted").filter("counted"))


def replay(problem: Problem, policy: Policy) -> Replay:
    start = np.empty(problem.jobs.height, np.int64)
    engine_s = 0.0
    done = 0
    limited = False
    task = f"Replaying {policy.name}"
    for island in problem.islands:
        began = time.perf_counter()
        engine = build_engine(island, policy, pooled=problem.pooled)
        try:
            while engine.advance(_STEPS):
                report_progress(task, (done + engine.finished) / len(start))
        except OverflowError as error:
            raise InputError(TOO_LONG) from error
        engine_s += time.perf_counter() - began
        if engine.finished != len(island.rows):
            raise AssertionError(f"the engine left {len(island.rows) - engine.finished} jobs waiting")
        done += engine.finished
        start[island.rows] = np.asarray(engine.state.start) + island.origin_s
        limited |= isinstance(engine.backfill, Conservative) and engine.backfill.reached_depth
    depth = policy.backfill_depth or DEFAULT_DEPTH
    text = f"At times more than {depth:,} jobs waited. Conservative backfill planned only for that many."
    jobs = problem.jobs.with_columns(start_s=pl.Series(start)).with_columns(
        wait_s=pl.col("start_s") - pl.col("arrival_s")
    )
    return Replay(jobs, engine_s, (Notice("note", text),) if limited else ())


def replay_pool(arrival_s: Int64s, size: Int64s, run_s: Int64s, capacity: int) -> Int64s:
    """When each job starts under EASY on one pool, if it asks for twice its run time. They are in order of arrival."""
    if not len(size):
        return arrival_s
    sizes, shape = np.unique(size, return_inverse=True)
    ones, size = np.ones(len(sizes), np.int32), np.ascontiguousarray(size)
    layout = Layout(
        capacity=np.array([[capacity]]),
        demand=sizes[:, None],
        width=ones,
        group=ones - 1,
        allowed=np.ones((1, 1), np.uint8),
    )
    jobs = Workload(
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
    jobs = island.workload
    machine = (Pool if pooled else Nodes)(jobs, island.layout, PLACEMENTS[policy.placement or POOL]())
    state = State(jobs, machine)
    backfill = BACKFILLS[policy.backfill](state, policy)
    return Engine(state, ORDERS[policy.order](jobs, policy), ESTIMATES[policy.estimate](jobs), backfill)
