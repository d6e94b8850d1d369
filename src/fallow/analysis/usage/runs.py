"""What each run held, wasted and was billed in a span of time."""

from collections.abc import Iterable

import polars as pl

from fallow.analysis.cluster.hours_by_owner import LOST, outcome
from fallow.analysis.findings.host import (
    ASKED_GPUS,
    ASSUMED_MIB_A_CORE,
    RECORDED_CORES,
    idle_node_hours,
    known_mib_a_core,
    node_memory_mib,
    unused_memory_hours,
)
from fallow.analysis.samples.gpu_time import hours_by_part
from fallow.analysis.samples.job_usage import each_second_once, under_one_name
from fallow.analysis.samples.matching import match_records
from fallow.model.cluster import Cluster
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.scope import size_in
from fallow.model.jobs.table import BEGAN, PREEMPTED, RECORDED_BILLING, STOPPED
from fallow.model.samples.usage import USAGE, total
from fallow.model.units import HOUR
from fallow.slurm.site import Site

# These add up over runs. Each is null where nothing says what it is.
AMOUNTS = (
    *("gpu_hours", "cpu_hours", "measured_gpu_hours", "wasted_gpu_hours", "lost_gpu_hours", "preempted_gpu_hours"),
    *("energy_kwh", "metered_gpu_hours", "billing_su"),
    *("measured_core_hours", "idle_core_hours", "idle_node_core_hours", "unused_memory_core_hours", "extra_gpu_hours"),
)
_READ = (
    *("node", "source", "gpu_uuid", "holder", "job_id", "job_id_raw", "user", "start", "end", "gpu_model", "held_s"),
    *("gpu_s", "measured_s", "idle_s", "few_sms_s", "busy_pct", "sm_active_pct", "energy_j"),
)
SUMMARY_COLUMNS = pl.Schema({name: USAGE[name] for name in _READ})
_SAMPLED = {
    "record": pl.UInt32(),
    "model": pl.String(),
    **dict.fromkeys(("measured", "wasted", "joules"), pl.Float64()),
}
# A span, or one for each row.
Edges = Span | tuple[pl.Expr, pl.Expr]
c = pl.col


def with_amounts(
    jobs: pl.DataFrame,
    summaries: Iterable[pl.DataFrame],
    others: pl.DataFrame | None,
    span: Span,
    cluster: Cluster | None,
    site: Site,
) -> pl.DataFrame:
    """`jobs` with the AMOUNTS that fall in `span`, and the `gpu_model` that samples name.

    `summaries` are batches of those in the span. Other clusters' jobs, `others`, may own some.
    """
    records = jobs.select(record=pl.int_range(pl.len(), dtype=pl.UInt32))
    sampled = records.join(
        sampled_amounts(jobs, summaries, others, span), on="record", how="left", maintain_order="left"
    )
    return amounts_within(jobs.hstack(sampled), span, cluster, site)


def sampled_amounts(
    jobs: pl.DataFrame, summaries: Iterable[pl.DataFrame], others: pl.DataFrame | None, span: Span
) -> pl.DataFrame:
    """What the summaries hold of each `record` of `jobs` in the span."""
    parts = [pl.DataFrame(schema=_SAMPLED), *(_by_record(rows, jobs, others, span) for rows in summaries)]
    return pl.concat(parts).group_by("record").agg(c("model").max(), *(total(c(name)) for name in list(_SAMPLED)[2:]))


def amounts_within(jobs: pl.DataFrame, span: Edges, cluster: Cluster | None, site: Site) -> pl.DataFrame:
    """As `with_amounts`, for jobs that have the columns of `sampled_amounts`."""
    hours = (STOPPED.clip(*span) - BEGAN.clip(*span)) / HOUR
    jobs = jobs.with_columns(hours=hours, gpu_hours=hours * size_in("gpus", cluster))
    # A node sees a job for a moment longer than Slurm counts it.
    scale = (c("gpu_hours") / c("measured")).clip(upper_bound=1)
    by_jobstats = pl.when(c("gpus") > 0, c("gpu_busy_pct").is_not_null()).then(
        c("hours") * pl.min_horizontal("measured_gpus", "gpus")
    )
    is_sampled = c("measured") > 0
    factors = {name: qos.usage_factor for name, qos in site.qos.items()}
    factor = c("qos").str.to_lowercase().replace_strict(factors, default=1, return_dtype=pl.Float64) if factors else 1
    has_state = c("state").is_not_null()
    return jobs.with_columns(
        **_host_amounts(cluster),
        gpu_model="model",
        cpu_hours=c("hours") * c("cpus"),
        measured_gpu_hours=pl.when(is_sampled).then(c("measured") * scale).otherwise(by_jobstats),
        wasted_gpu_hours=pl.when(is_sampled)
        .then(c("wasted") * scale)
        .otherwise(by_jobstats * (1 - c("gpu_busy_pct") / 100)),
        lost_gpu_hours=pl.when(has_state).then(c("gpu_hours") * outcome(jobs).is_in(LOST)),
        preempted_gpu_hours=pl.when(has_state).then(c("gpu_hours") * PREEMPTED),
        energy_kwh=c("joules") / 3.6e6,
        metered_gpu_hours=pl.when(c("joules").is_not_null()).then(c("measured") * scale),
        billing_su=RECORDED_BILLING * c("hours") * factor,
    ).drop("hours", *_SAMPLED)


def _host_amounts(cluster: Cluster | None) -> dict[str, pl.Expr]:
    """From Slurm's record alone. A run's use is taken to be even over its length."""
    cores, share = RECORDED_CORES, (c("hours") * HOUR / c("run_s")).fill_nan(0)
    peak_mib = node_memory_mib(c("host_memory_peak_mib"))
    memory = unused_memory_hours(cores, peak_mib, known_mib_a_core(cluster).fill_null(ASSUMED_MIB_A_CORE))
    has_memory = (c("state") == "COMPLETED") & peak_mib.is_not_null() & (c("mem_mib") > 0)
    return {
        "measured_core_hours": pl.when(cores.is_not_null()).then(c("hours") * c("cpus")),
        "idle_core_hours": c("hours") * (c("cpus") - cores).clip(lower_bound=0),
        "idle_node_core_hours": pl.when((cores * c("step_nodes")).is_not_null()).then(
            share * idle_node_hours(cores).fill_null(0)
        ),
        "unused_memory_core_hours": pl.when(has_memory).then(share * memory.fill_null(0)),
        "extra_gpu_hours": pl.when(ASKED_GPUS > 0).then(c("hours") * (c("gpus") - ASKED_GPUS).clip(lower_bound=0)),
    }


def _by_record(rows: pl.DataFrame, jobs: pl.DataFrame, others: pl.DataFrame | None, span: Span) -> pl.DataFrame:
    matches = match_records(rows, jobs, others).filter(c("record") < jobs.height)
    rows = rows.with_row_index("row").join(matches, on="row").drop("row").with_columns(run="record")
    rows = each_second_once(under_one_name(rows))
    start, end = c("start").dt.epoch("ms") / 1000, c("end").dt.epoch("ms") / 1000
    inside = ((end.clip(*span) - start.clip(*span)) / (end - start)).fill_nan(0)
    drawn = rows.group_by("run").agg(model=pl.max("gpu_model"), joules=total(c("energy_j") * inside))
    found = drawn.join(hours_by_part(rows, [span]), on="run", how="left")
    wasted = c("idle_gpu_hours") + c("few_sms_gpu_hours").fill_null(0)
    return found.select(record="run", model="model", measured="measured_gpu_hours", wasted=wasted, joules="joules")
