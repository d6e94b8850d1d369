"""A replay in which GPUs are shared."""

import time
from collections.abc import Mapping
from dataclasses import astuple, replace

import numpy as np
import polars as pl

from fallow.model.samples.gpu_needs import ASKS_ONE_GPU
from fallow.replay.engine.slurm.inputs import Shares
from fallow.replay.engine.slurm.state import ControllerState
from fallow.replay.result import Progress, Replay
from fallow.replay.scenario import Scenario
from fallow.replay.sharing.effects import effects_of
from fallow.replay.sharing.eligible import may_share
from fallow.replay.sharing.hardware import Divided, divide
from fallow.replay.sharing.plan import SharingPlan
from fallow.replay.slurm.model import run_model
from fallow.replay.workload import NEVER, NotReplayableError
from fallow.sharing.interference import Interference
from fallow.sharing.pairs import Method

c = pl.col


def replay_shared(scenario: Scenario, progress: Progress) -> Replay:
    """Replay with shared GPUs. Each sharing job has a twin that asks for a whole GPU, and arrives only if it fails.

    The result's jobs gain `slots` (0 for a whole GPU) and `end_s`. Sharing jobs also get the results of the shared try:
    `gpu`, `tried_at_s`, `tried_s`, `done_s`, `gpu_s`, `outgrew`, `at_risk` and `is_rerun`. A rerun sets `start_s`,
    and adds its own wait to `wait_s`.
    """
    plan, needs = scenario.sharing, scenario.workload.needs
    assert plan and needs
    table = needs.table(plan.light_pct, scenario.seed)
    began = time.perf_counter()
    jobs, divided = _declared(scenario, plan, table, needs.gpu_mib)
    has_twin = (c("slots") > 0) & (c("outgrew") | (c("run_s") < c("limit_s")))
    twins = jobs.filter(has_twin).with_columns(
        slots=pl.lit(0, pl.Int32), enters_s=NEVER, outgrew=False, rerun=pl.lit(-1, pl.Int32)
    )
    jobs = jobs.with_columns(rerun=pl.when(has_twin).then(has_twin.cum_sum() + pl.len() - 1).cast(pl.Int32))
    tries = jobs.with_columns(
        c("rerun").fill_null(-1),
        shape=pl.when(c("slots") > 0).then(pl.Series(divided.shared_shape)).otherwise("shape"),
        run_s=pl.when("outgrew").then(c("run_s") // 2).otherwise("run_s"),
    )
    both = pl.concat([tries, twins], how="vertical_relaxed", rechunk=True)
    shares = _shares(both, plan, divided, scenario.interference)
    state = run_model(replace(scenario.with_jobs(both), demands=divided.demands), progress, shares)
    jobs = _with_results(jobs, state, scenario.jobs["enters_s"][0])
    engine_s = time.perf_counter() - began
    return Replay(jobs, engine_s, (), effects_of(jobs, plan, int(divided.gpus.sum()), are_apart=divided.apart))


def _declared(scenario: Scenario, plan: SharingPlan, needs: pl.DataFrame, gpu_mib: int) -> tuple[pl.DataFrame, Divided]:
    """The jobs with their `slots`, and the divided cluster. A job that fits no shared node keeps a whole GPU."""
    sharers = needs.with_columns(slots=plan.slots(gpu_mib).cast(pl.Int32)).drop_nulls("slots")
    sharers = sharers.select("job", "slots", "need_busy", pace=plan.pace(), outgrew=plan.outgrows(c("slots"), gpu_mib))
    jobs = scenario.jobs.join(sharers, on="job", how="left", maintain_order="left")
    slots = jobs.select(
        c("slots").fill_null(0) * (ASKS_ONE_GPU & ~c("resumes") & may_share(scenario, plan))
    ).to_series()
    divided = divide(scenario, plan, slots.to_numpy().astype(np.int64), scenario.submit.short_nodes)
    if not divided.gpus.any():
        raise NotReplayableError("no GPU of this cluster can be shared in that way")
    if replace(divided.demands, shape_of_job=jobs["shape"].to_numpy()).too_large().any():
        raise NotReplayableError("with those GPUs set apart, some jobs would no longer fit")
    slots = slots * pl.Series(~divided.demands.too_large())
    return jobs.with_columns(slots=slots, outgrew=c("outgrew").fill_null(False) & (slots > 0)), divided


def _shares(jobs: pl.DataFrame, plan: SharingPlan, divided: Divided, site: Mapping[Method, Interference]) -> Shares:
    """The engine's arrays for sharing. An MPS server serves one user, so different users' jobs are time-sliced."""
    isolated = Interference(0, 0, np.inf)
    models = {"shards": [site["time-slicing"]] * 2, "mps": [site["time-slicing"], site["mps"]]}
    columns = jobs.select(
        "slots",
        "rerun",
        busy=c("need_busy").fill_null(0),
        pace=c("pace").fill_null(1),
        user=c("user").rank("dense").fill_null(0).cast(pl.Int32) if plan.method == "mps" else pl.lit(0, pl.Int32),
        fails=c("outgrew").cast(pl.UInt8),
    )
    return Shares(
        **{column.name: column.to_numpy() for column in columns},
        gpus=divided.gpus.astype(np.int32),
        slots_per_gpu=plan.slots_per_gpu,
        terms=np.array([astuple(model) for model in models.get(plan.method, [isolated] * 2)], np.float64),
    )


def _with_results(jobs: pl.DataFrame, state: ControllerState, origin: int) -> pl.DataFrame:
    assert state.job_speeds and state.hardware.shared_gpus
    start, end = (pl.Series(np.asarray(times)) for times in (state.start, state.end))
    twin, count = jobs["rerun"], jobs.height
    is_rerun = (start.gather(twin) >= 0).fill_null(False)
    jobs = jobs.with_columns(
        is_rerun=is_rerun,
        start_s=start.gather(twin).zip_with(is_rerun, start[:count]) + origin,
        end_s=end.gather(twin).zip_with(is_rerun, end[:count]) + origin,
        tried_at_s=start[:count] + origin,
        tried_s=(end - start)[:count],
        gpu=np.asarray(state.hardware.shared_gpus.gpu_of)[:count],
        done_s=np.asarray(state.job_speeds.done)[:count],
        gpu_s=np.asarray(state.job_speeds.gpu_s)[:count],
        at_risk=np.asarray(state.job_speeds.at_risk)[:count] > 0,
    )
    return jobs.filter(c("job").is_not_null()).with_columns(
        wait_s=c("start_s") - c("arrival_s") - c("tried_s") * c("is_rerun")
    )
