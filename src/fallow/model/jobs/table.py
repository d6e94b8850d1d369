"""The job table: one row for each run of a job. docs/formats.md describes the columns."""

from typing import TypeVar

import polars as pl

from fallow.model.cluster import MIG_SLICES, OF_FOUR_SLICES
from fallow.model.options import Filter
from fallow.model.units import DAY

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)
TIME = pl.Datetime("ms", "UTC")
# What a job's steps show of its memory, nodes and tasks.
STEP_USE = {
    "step_memory_mib": pl.Float64(),
    "node_memory_bound_mib": pl.Int64(),
    "largest_task_pct": pl.Float64(),
    "step_nodes": pl.Int64(),
    "step_tasks": pl.Int64(),
    "broken_steps": pl.Int64(),
}
# Columns of measured use. The first six come from Jobstats' summaries, and the others from Slurm's own counters.
ACCOUNTED_USE = {
    "gpu_busy_pct": pl.Float64(),
    "measured_gpus": pl.Int64(),
    "unused_gpus": pl.Int64(),
    "gpu_memory_peak_mib": pl.Int64(),
    "gpu_memory_total_mib": pl.Int64(),
    "host_memory_peak_mib": pl.Int64(),
    "gpu_busy_peak_pct": pl.Float64(),
    "gpu_memory_sum_mib": pl.Int64(),
    **STEP_USE,
}
# What the job asked of the scheduler. All but the first come from SubmitLine.
SUBMISSION = {
    "constraints": pl.String(),
    "requested_partitions": pl.String(),
    "array_throttle": pl.Int64(),
    "dependency": pl.String(),
    "requeues": pl.Boolean(),
}
SCHEMA = pl.Schema(
    {
        "job_id": pl.String(),
        "user": pl.String(),
        "account": pl.String(),
        "partition": pl.String(),
        "name": pl.String(),
        "state": pl.String(),
        "submit": TIME,
        "eligible": TIME,
        "start": TIME,
        "end": TIME,
        "run_s": pl.Int64(),
        "time_limit_s": pl.Int64(),
        "nodes": pl.Int64(),
        "cpus": pl.Int64(),
        "gpus": pl.Int64(),
        "mem_mib": pl.Int64(),
        "gpu_type": pl.String(),
        "required_gpu_type": pl.String(),
        "mig_slices": pl.Int64(),
        "shards": pl.Int64(),
        "whole_nodes": pl.Boolean(),
        "node_list": pl.String(),
        "suspended_s": pl.Int64(),
        "cpu_time_s": pl.Int64(),
        "exit_code": pl.String(),
        "qos": pl.String(),
        "priority": pl.Int64(),
        "reservation": pl.String(),
        "pending_tasks": pl.Int64(),
        "alloc_tres": pl.String(),
        "req_tres": pl.String(),
        "cluster": pl.String(),
        "job_id_raw": pl.String(),
        "sibling": pl.Int64(),
        **ACCOUNTED_USE,
        **SUBMISSION,
    }
)
# `seen` is when a collection last found that the outage had not ended.
OUTAGE_SCHEMA = pl.Schema(
    {"node": pl.String(), "start": TIME, "end": TIME, "state": pl.String(), "cluster": pl.String(), "seen": TIME}
)
LIVE_STATES = ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING")

# A job's wait starts when it becomes eligible, or at submission if the log does not say when that was.
ARRIVAL = pl.max_horizontal("eligible", "submit").dt.epoch("s")
SUBMITTED = pl.coalesce("submit", "eligible").dt.epoch("s")
WAIT = (pl.col("start").dt.epoch("s") - ARRIVAL).clip(lower_bound=0)
RAN = pl.col("run_s").is_not_null()
# Where the log has no start times, a job is taken to have started as it arrived.
BEGAN = pl.when(RAN).then(pl.coalesce(pl.col("start").dt.epoch("s"), ARRIVAL))
STOPPED = BEGAN + pl.col("run_s")
UNFINISHED = pl.col("end").is_null() & pl.col("state").is_in(LIVE_STATES).fill_null(
    pl.col("start").is_not_null() | ~RAN
)
SUSPENDED = (pl.col("suspended_s") > 0) | (pl.col("sibling").is_null() & (pl.col("end").dt.epoch("s") - STOPPED > 60))
SUSPENDED = SUSPENDED.fill_null(False)
# Slurm's database can miss a job's end, and then reports it as running for ever.
RUNAWAY = (UNFINISHED & (pl.col("run_s") > pl.col("time_limit_s") + DAY)).fill_null(False)
# The scheduler or a fault ended the run, not the job itself.
INTERRUPTED = pl.col("state").is_in(("PREEMPTED", "REQUEUED", "RESIZING", "NODE_FAIL", "BOOT_FAIL")).fill_null(False)
PREEMPTED = (pl.col("state") == "PREEMPTED").fill_null(False)
# The jobs among some runs. It needs the column of `with_reruns`.
JOB_COUNT = (~pl.col("is_rerun")).sum().alias("jobs")
_PROFILES = pl.when(pl.col("mig_slices") > 0).then(pl.coalesce("gpu_type", "required_gpu_type"))
_SHARE = pl.element().str.extract(MIG_SLICES).cast(pl.Float64) / (7 - 3 * pl.element().str.contains(OF_FOUR_SLICES))
# A job's MIG slices as GPUs. Slices of several profiles count at their mean, and those of an unknown one as the least.
MIG_GPUS = pl.col("mig_slices") * _PROFILES.str.split(",").list.eval(_SHARE).list.mean().clip(0, 1).fill_null(1 / 7)
CLUSTER = pl.col("cluster").str.to_lowercase()
RECORDED_BILLING = pl.col("alloc_tres").str.extract(r"(?:^|,)billing=(\d+)").cast(pl.Float64)
_FIRST = pl.col("node_list").str.extract_groups(r"^([^\[,]*)(?:\[([0-9]+)[^\]]*\]([^\[,]*))?").struct
FIRST_HOST = pl.concat_str(_FIRST[0], _FIRST[1], _FIRST[2], ignore_nulls=True)


def shaped(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """`frame` with exactly the schema's columns and types. Missing columns are null, and integers cast to times."""
    present = frame.schema
    return frame.with_columns(
        (pl.col(name) if name in present else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in schema.items()
        if present.get(name) != dtype
    ).select(schema.names())


def conform(frame: pl.DataFrame) -> pl.DataFrame:
    return shaped(frame, SCHEMA)


def with_derived(jobs: Frame) -> Frame:
    """The table as users see it, with the columns that follow from the stored ones."""
    cpu_s = pl.col("run_s") * pl.col("cpus")
    return jobs.with_columns(
        wait_s=WAIT,
        limit_used_pct=(100 * pl.col("run_s") / pl.col("time_limit_s")).round(1),
        cpu_efficiency_pct=pl.when(cpu_s > 0).then(100 * pl.col("cpu_time_s") / cpu_s).round(2),
        memory_efficiency_pct=pl.when(pl.col("mem_mib") > 0)
        .then(100 * pl.col("step_memory_mib") / pl.col("mem_mib"))
        .round(2),
    )


def has(jobs: pl.DataFrame, column: str) -> bool:
    return jobs[column].null_count() < jobs.height


def is_dated(jobs: pl.DataFrame) -> bool:
    return has(jobs, "submit") or has(jobs, "start")


def all_take_whole_nodes(jobs: pl.DataFrame) -> bool:
    return jobs["whole_nodes"].fill_null(False).all()


def in_period(where: Filter) -> pl.Expr:
    """True for jobs that waited or ran in the filter's period."""
    kept = pl.repeat(True, pl.len())
    if where.since:
        since = where.since.timestamp()
        kept &= UNFINISHED | (pl.coalesce(pl.col("end").dt.epoch("s"), STOPPED, ARRIVAL) >= since)
    if where.until:
        kept &= pl.coalesce("submit", "start", "end") < where.until
    return kept.fill_null(False)


def arrived_in(where: Filter) -> pl.Expr:
    """True for jobs whose waits count in the filter's period."""
    arrived = pl.lit(True)
    if where.since:
        arrived &= pl.coalesce(ARRIVAL, BEGAN) >= where.since.timestamp()
    if where.until:
        arrived &= pl.coalesce(ARRIVAL, BEGAN) < where.until.timestamp()
    return arrived.fill_null(True)


def owned_by(where: Filter) -> pl.Expr:
    """True for jobs of the filter's users, accounts, partitions and QOS."""
    kept = pl.repeat(True, pl.len())
    for column, wanted in (("user", where.users), ("account", where.accounts)):
        if wanted:
            kept &= pl.col(column).is_in(wanted)
    if where.qos:
        kept &= pl.col("qos").str.to_lowercase().is_in([name.lower() for name in where.qos])
    if where.partitions:
        # A waiting job may name several partitions.
        kept &= pl.col("partition").str.split(",").list.eval(pl.element().is_in(where.partitions)).list.any()
    return kept.fill_null(False)


def by_submission(jobs: pl.DataFrame) -> pl.DataFrame:
    return jobs[submission_order(jobs)]


def submission_order(jobs: pl.DataFrame, first: pl.Expr | None = None) -> pl.Series:
    """Row indexes sorted by `first`, then submit time, then numeric job id, whatever order the log had."""
    number = pl.coalesce("job_id_raw", "job_id").cast(pl.Int64, strict=False)
    keys = [pl.col("submit"), number, pl.col("job_id"), pl.col("start"), pl.col("end"), pl.col("sibling")]
    order = pl.arg_sort_by(keys if first is None else [first, *keys], nulls_last=True, maintain_order=True)
    return jobs.select(order).to_series()
