"""A replay in which GPUs are shared."""

import time
from collections.abc import Mapping
from dataclasses import astuple, replace

import numpy as np
import polars as pl

from fallow.model.samples.gpu_needs import ASKS_ONE_GPU
from fallow.replay.engine.slurm.inputs import Cause, Shares
from fallow.replay.result import Progress, Replay
from fallow.replay.scenario import Scenario
from fallow.replay.sharing.effects import effects_of
from fallow.replay.sharing.eligible import may_share
from fallow.replay.sharing.hardware import Divided, divide
from fallow.replay.sharing.plan import SharingPlan
from fallow.replay.slurm.model import Run, run_model, with_attempts
from fallow.replay.workload import NotReplayableError
from fallow.sharing.interference import Interference
from fallow.sharing.pairs import Method

c = pl.col


def replay_shared(scenario: Scenario, progress: Progress) -> Replay:
    """Replay with shared GPUs. A job whose shared attempt fails queues again, for a whole GPU.

    The result's jobs gain `slots` (0 for a whole GPU). Sharing jobs also get the results of the shared attempt: `gpu`,
    `tried_at_s`, `tried_s`, `done_s`, `gpu_s`, `outgrew`, `at_risk` and `is_rerun`. A rerun has no row of its own: it
    sets `start_s`, and adds its wait to `wait_s`.
    """
    plan, needs = scenario.sharing, scenario.workload.needs
    assert plan and needs
    table = needs.table(plan.light_pct, scenario.seed)
    began = time.perf_counter()
    jobs, divided = _declared(scenario, plan, table, needs.gpu_mib)
    tries = jobs.with_columns(
        shape=pl.when(c("slots") > 0).then(pl.Series(divided.shared_shape)).otherwise("shape"),
        run_s=pl.when("outgrew").then(c("run_s") // 2).otherwise("run_s"),
    )
    shares = _shares(jobs, plan, divided, scenario.interference)
    run = run_model(replace(scenario.with_jobs(tries), demands=divided.demands), progress, shares)
    jobs = _with_results(jobs, run)
    engine_s = time.perf_counter() - began
    effects = effects_of(jobs.filter(~c("preempted")), plan, int(divided.gpus.sum()), are_apart=divided.apart)
    return Replay(jobs, engine_s, (), effects, scenario.workload.preempted)


def _declared(scenario: Scenario, plan: SharingPlan, needs: pl.DataFrame, gpu_mib: int) -> tuple[pl.DataFrame, Divided]:
    """The jobs with their `slots`, and the divided cluster. A job that fits no shared node keeps a whole GPU."""
    sharers = needs.with_columns(slots=plan.slots(gpu_mib).cast(pl.Int32)).drop_nulls("slots")
    sharers = sharers.select("job", "slots", "need_busy", pace=plan.pace(), outgrew=plan.outgrows(c("slots"), gpu_mib))
    sharers = sharers.join(scenario.jobs.select("job", "entry_of"), on="job").drop("job")
    jobs = scenario.jobs.join(sharers, on="entry_of", how="left", maintain_order="left")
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
        whole_shape=pl.when(c("slots") > 0, c("outgrew") | (c("run_s") < c("limit_s"))).then("shape").otherwise(-1),
        whole_run="run_s",
        busy=c("need_busy").fill_null(0),
        pace=c("pace").fill_null(1),
        user=c("user").rank("dense").fill_null(0).cast(pl.Int32) if plan.method == "mps" else pl.lit(0, pl.Int32),
        fails=c("outgrew").cast(pl.UInt8),
    )
    return Shares(
        **{column.name: np.array(column.to_numpy()) for column in columns},
        gpus=divided.gpus.astype(np.int32),
        slots_per_gpu=plan.slots_per_gpu,
        terms=np.array([astuple(model) for model in models.get(plan.method, [isolated] * 2)], np.float64),
    )


def _with_results(jobs: pl.DataFrame, run: Run) -> pl.DataFrame:
    speeds, gpus = run.state.job_speeds, run.state.hardware.shared_gpus
    assert speeds and gpus
    fails = c("cause") == int(Cause.FAILED_SHARING)
    # A job's last row tells of its shared attempt: the one that failed, or else its own.
    failed = run.attempts.filter(fails).select("row", pl.exclude("row").name.prefix("failed_"))
    found = run.attempts.filter(~fails).join(failed, on="row", how="left", maintain_order="left")
    is_rerun = c("failed_entry").is_not_null() & (c("cause") == int(Cause.NONE))

    def tried(name: str) -> pl.Expr:
        return pl.when(is_rerun).then(f"failed_{name}").otherwise(name)

    entry = found.select(tried("entry")).to_series().to_numpy()
    found = found.select(
        *("row", "entry", "cause", "eligible_s", "start_s", "end_s"),
        is_rerun=is_rerun,
        slots=pl.when(c("cause") == int(Cause.NONE)).then(jobs["slots"].gather(entry)).otherwise(0),
        tried_at_s=tried("start_s"),
        tried_s=tried("end_s") - tried("start_s"),
        first_wait_s=(tried("start_s") - tried("eligible_s")) * is_rerun,
        gpu=np.asarray(gpus.gpu_of)[entry],
        done_s=np.asarray(speeds.done)[entry],
        gpu_s=np.asarray(speeds.gpu_s)[entry],
        at_risk=np.asarray(speeds.at_risk)[entry] > 0,
    )
    # A sharing job is never suspended. It takes longer because it is slowed.
    runs = with_attempts(jobs, found).with_columns(c("wait_s") + c("first_wait_s"), c("suspended") & (c("slots") == 0))
    return runs.drop("first_wait_s")
