"""Running the Slurm model."""

import time
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fallow.replay.engine.slurm import attempts
from fallow.replay.engine.slurm.caps import Caps
from fallow.replay.engine.slurm.controller import Controller
from fallow.replay.engine.slurm.hardware import Hardware
from fallow.replay.engine.slurm.inputs import Cause, Jobs, Shares
from fallow.replay.engine.slurm.nodes import Nodes
from fallow.replay.engine.slurm.pending import Pending
from fallow.replay.engine.slurm.pools import Pools
from fallow.replay.engine.slurm.preemption import Preemption
from fallow.replay.engine.slurm.priorities import Priorities
from fallow.replay.engine.slurm.shared_gpus import SharedGpus
from fallow.replay.engine.slurm.state import ControllerState
from fallow.replay.result import Progress, Replay
from fallow.replay.scenario import Scenario
from fallow.replay.slurm import arrays
from fallow.replay.slurm.limits import as_counters, user_caps

c = pl.col
_STEPS = 8192


@dataclass(frozen=True)
class Run:
    """`attempts` has a row for each, by job and then in order: the job's own `row` of the scenario, the `entry` that
    ran, `eligible_s`, `start_s`, `end_s`, and the `cause` of an early end.
    """

    attempts: pl.DataFrame
    state: ControllerState


def replay_slurm(scenario: Scenario, progress: Progress) -> Replay:
    began = time.perf_counter()
    run = run_model(scenario, progress)
    engine_s = time.perf_counter() - began
    return Replay(with_attempts(scenario.jobs, run.attempts), engine_s, preempted=scenario.workload.preempted)


def with_attempts(jobs: pl.DataFrame, found: pl.DataFrame) -> pl.DataFrame:
    """The table of a `Replay`: a row for each attempt of the jobs that ran in the record."""
    found = found.filter(jobs["job"].is_not_null().gather(found["row"]))
    is_each_once = found.height == jobs["job"].count()
    runs = (jobs.filter(c("job").is_not_null()) if is_each_once else jobs[found["row"]]).with_columns(
        found.drop("row", "entry", "cause"),
        preempted=found["cause"] == int(Cause.PREEMPTED),
        is_repeat=(found["row"] == found["row"].shift()).fill_null(False),
    )
    if "is_new_entry" in jobs.columns:
        runs = runs.with_columns(jobs["is_new_entry"].gather(found["entry"]))
    return runs.with_columns(
        wait_s=c("start_s") - c("eligible_s"),
        work_s="run_s",
        is_first=c("is_first") & ~c("is_repeat"),
        suspended=~c("preempted") & (c("end_s") - c("start_s") > c("run_s")),
        run_s=pl.when("preempted").then(c("end_s") - c("start_s")).otherwise("run_s"),
        recorded_wait_s=pl.when(~c("is_repeat")).then("recorded_wait_s"),
        # The record lacks the last wait of a job that it left waiting, so such a wait does not count here either.
        counted=c("counted") & ~(c("is_repeat") & (c("start_s") > c("seen_until_s"))).fill_null(False),
    )


def run_model(scenario: Scenario, progress: Progress, shares: Shares | None = None) -> Run:
    """With `shares`, its `whole_shape` is one of the scenario's demands."""
    controller, jobs = build_controller(scenario, shares)
    while controller.advance(_STEPS):
        progress(controller.arrived / scenario.jobs.height)
    state = controller.state
    if state.pending.count:
        raise AssertionError(f"the model left {state.pending.count} jobs waiting")
    entry = np.flatnonzero(np.asarray(state.start) >= 0)
    times = {"eligible": jobs.eligible[jobs.first[entry]], "start": np.asarray(state.start)[entry]}
    found = pl.DataFrame({"entry": entry, **times, "end": np.asarray(state.end)[entry], "cause": np.zeros_like(entry)})
    if len(cut := state.attempts.table()):
        found = pl.concat([pl.DataFrame(cut, list(attempts.COLUMNS), orient="row"), found])
    found = found.select(
        "entry",
        "cause",
        (c("eligible", "start", "end") + scenario.origin_s).name.suffix("_s"),
        row=jobs.first[found["entry"].to_numpy()],
    )
    return Run(found.sort("row", maintain_order=True) if len(cut) else found, state)


def build_controller(scenario: Scenario, shares: Shares | None = None) -> tuple[Controller, Jobs]:
    shape = scenario.jobs["shape"].to_numpy()
    variants = arrays.variants_of(scenario, np.array([shape, shares.whole_shape.clip(0)] if shares else [shape]))
    if shares:
        shares = replace(shares, whole_shape=np.where(shares.whole_shape < 0, -1, variants.number[1]).astype(np.int32))
    jobs, layout, shapes = (
        arrays.jobs_of(scenario, variants.number[0], variants),
        variants.layout(scenario),
        variants.shapes(),
    )
    limits, ran = scenario.limits, scenario.jobs["cancelled_s"].is_null()
    limits = limits.plus(user_caps(scenario.jobs, scenario.user_caps)) if scenario.user_caps else limits
    limits = limits.plus(user_caps(scenario.jobs, scenario.user_cap)) if scenario.user_cap else limits
    counters, most, spent = as_counters(limits, scenario.jobs["kind"], ran)
    accrual, most_accruing, _ = as_counters(
        scenario.accrual, scenario.jobs["owner_kind"], pl.repeat(False, len(ran), eager=True)
    )
    eras = arrays.eras_of(scenario, variants, most, most_accruing, spent)
    priorities = Priorities(jobs, arrays.tree_of(scenario), eras, bool(counters.measure.any()))
    gpus = SharedGpus(shares) if shares else None
    hardware: Hardware
    if scenario.pooled:
        hardware = Pools(jobs, layout, shapes, gpus)
    else:
        preemption, lent = Preemption(jobs, layout, shapes, priorities.queue), np.array(scenario.demands.lent, np.uint8)
        hardware = Nodes(
            jobs, layout, shapes, arrays.windows_of(scenario), preemption, scenario.demands.cpu_resource, lent, gpus
        )
    pending = Pending(jobs, arrays.links_of(scenario), priorities, accrual)
    state = ControllerState(jobs, hardware, pending, Caps(counters, jobs.limit), shares)
    return Controller(state, jobs, arrays.downtime_of(scenario), eras), jobs
