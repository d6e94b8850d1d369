"""Running the Slurm model."""

import time
from dataclasses import replace

import numpy as np
import polars as pl

from fallow.replay.demands import Demands, layout_of
from fallow.replay.engine.common.layout import Int64s
from fallow.replay.engine.slurm.caps import Caps
from fallow.replay.engine.slurm.controller import Controller
from fallow.replay.engine.slurm.inputs import Downtime, Jobs, Shares
from fallow.replay.engine.slurm.nodes import Nodes
from fallow.replay.engine.slurm.pools import Pools
from fallow.replay.engine.slurm.priorities import Priorities
from fallow.replay.engine.slurm.shared_gpus import SharedGpus
from fallow.replay.engine.slurm.state import ControllerState
from fallow.replay.result import Progress, Replay
from fallow.replay.scenario import Scenario
from fallow.replay.slurm.limits import as_counters, user_caps
from fallow.replay.slurm.priority import PARTITION, QOS, fixed_priority, looked_up
from fallow.replay.workload import NEVER

_STEPS = 8192
# Above every partition's tier, so that jobs which were running when the period opened are placed first.
_RESUMING_TIER = 2**16


def replay_slurm(scenario: Scenario, progress: Progress) -> Replay:
    began = time.perf_counter()
    start = np.asarray(run_model(scenario, progress).start)
    engine_s = time.perf_counter() - began
    jobs = scenario.jobs.with_columns(start_s=start + scenario.jobs["enters_s"][0]).filter(pl.col("job").is_not_null())
    return Replay(jobs.with_columns(wait_s=pl.col("start_s") - pl.col("arrival_s")), engine_s)


def run_model(scenario: Scenario, progress: Progress, shares: Shares | None = None) -> ControllerState:
    controller = build_controller(scenario, shares)
    while controller.advance(_STEPS):
        progress(controller.arrived / scenario.jobs.height)
    if left := np.asarray(controller.state.waiting_in).sum():
        raise AssertionError(f"the model left {left} jobs waiting")
    return controller.state


def build_controller(scenario: Scenario, shares: Shares | None = None) -> Controller:
    settings = scenario.scheduling
    demands, shape = _with_short_pool(scenario)
    layout = layout_of(demands.capacity, demands.demand, demands.width, demands.group, demands.allowed)
    jobs = _jobs(scenario, shape, demands.partition[shape])
    factors = {name: qos.usage_factor for name, qos in scenario.site.qos.items()}
    billing = scenario.jobs.select(pl.col("billing") * looked_up(QOS, factors, 1)).to_series().to_numpy()
    tree = replace(scenario.tree, leaf=scenario.jobs["leaf"].to_numpy(), billing=billing)
    caps = [scenario.caps]
    caps += [user_caps(scenario.jobs, scenario.user_caps)] if scenario.user_caps else []
    caps += [user_caps(scenario.jobs, scenario.user_cap)] if scenario.user_cap else []
    members = np.ascontiguousarray(demands.members, np.uint8)
    modern = scenario.site.has_modern_backfill
    gpus = SharedGpus(shares) if shares else None
    hardware = (
        Pools(jobs, layout, settings, gpus)
        if scenario.pooled
        else Nodes(jobs, layout, settings, members, demands.cpu_resource, modern, gpus)
    )
    counters = as_counters(scenario.jobs, pl.concat(caps))
    state = ControllerState(jobs, hardware, Priorities(jobs, tree, settings), Caps(counters), shares)
    return Controller(state, jobs, _downtime(scenario), settings)


def _jobs(scenario: Scenario, shape: Int64s, partition: Int64s) -> Jobs:
    settings, origin = scenario.scheduling, scenario.jobs["enters_s"][0]
    tiers = {name: found.tier for name, found in scenario.site.partitions.items()}
    accrued = pl.col("submit_s" if "ACCRUE_ALWAYS" in settings.priority_flags else "arrival_s")
    priority = fixed_priority(scenario) - scenario.submit.nice()
    if not (settings.has_weights or scenario.submit.head_start):
        # Order of submission, which is not that of arrival where jobs wait for others.
        priority = pl.len() + 1.0 - pl.col("submit_s").rank("ordinal")
    columns = scenario.jobs.select(
        arrival=pl.when(pl.col("enters_s") < NEVER).then(pl.col("enters_s") - origin).otherwise(NEVER),
        accrued=accrued - origin,
        cancelled=(pl.col("cancelled_s").clip(lower_bound=pl.col("enters_s")) - origin).fill_null(NEVER),
        run="run_s",
        limit=pl.col("limit_s").clip(lower_bound=1),
        user=pl.col("user").rank("dense").fill_null(0).cast(pl.Int32)
        if settings.bf_max_job_user
        else pl.lit(0, pl.Int32),
        tier=pl.when("resumes").then(_RESUMING_TIER).otherwise(looked_up(PARTITION, tiers, 1)).cast(pl.Int32),
        fixed_priority=priority,
    )
    arrays = {column.name: column.to_numpy() for column in columns}
    return Jobs(**arrays, shape=shape.astype(np.int32), partition=partition.astype(np.int32))


def _with_short_pool(scenario: Scenario) -> tuple[Demands, Int64s]:
    """Long one-node jobs get a copy of their shape that may not use the pool's nodes."""
    rule, demands, shape = scenario.submit, scenario.demands, scenario.jobs["shape"].to_numpy()
    if not rule.short_nodes:
        return demands, shape
    outside = ~np.isin([node.name for node in scenario.cluster.nodes], rule.short_nodes)
    long = scenario.jobs.select(rule.avoids_short_nodes() & ~pl.col("resumes")).to_series().to_numpy()
    doubled = replace(
        demands,
        demand=np.tile(demands.demand, (2, 1)),
        width=np.tile(demands.width, 2),
        partition=np.tile(demands.partition, 2),
        group=np.append(demands.group, demands.group + len(demands.allowed)),
        allowed=np.vstack([demands.allowed, demands.allowed & outside]),
    )
    return doubled, shape + len(demands.width) * (long & (demands.width[shape] == 1))


def _downtime(scenario: Scenario) -> Downtime:
    changes = pl.concat(
        scenario.outages.select("node", pl.col("amount") * sign, time=pl.col(edge) - scenario.jobs["enters_s"][0])
        for edge, sign in (("start", 1), ("end", -1))
    ).sort("time")
    time, node, amount = (changes[name].to_numpy() for name in ("time", "node", "amount"))
    return Downtime(time.clip(min=0), node.astype(np.int32), amount)
