"""One row for each run, with all that the rules and the cluster's study need to know of it."""

from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl

from fallow.analysis.cluster.hours_by_owner import timed_out
from fallow.analysis.findings.accounted import HAS_ACCOUNTED_USE, IS_ACCOUNTED, accounted_facts
from fallow.analysis.findings.base import FIT, offers_of
from fallow.analysis.findings.host import RECORDED_CORES, busy_nodes, known_mib_a_core, node_memory_mib
from fallow.analysis.findings.rules import with_verdicts
from fallow.analysis.findings.sampled import SampledRuns
from fallow.analysis.findings.stranding import with_stranding
from fallow.analysis.samples.measured import Measured
from fallow.config import Thresholds
from fallow.model.cluster import Cluster
from fallow.model.jobs.scope import size_in
from fallow.model.jobs.table import STEP_USE, UNFINISHED
from fallow.model.units import DAY, HOUR

_RECORDED = (
    *("job_id", "job_id_raw", "name", "user", "account", "partition", "qos", "state", "start", "end", "run_s"),
    *("time_limit_s", "nodes", "node_list", "cpus", "gpus", "mem_mib", "shards", "mig_slices", "gpu_type"),
    *("required_gpu_type", "req_tres", "cpu_time_s", "host_memory_peak_mib", "gpu_busy_peak_pct", *STEP_USE),
)
# A GPU counts as smaller only at this share of another's memory or less. Some differ only nominally.
_CLEARLY_SMALLER = 0.8
# Samples show a run's needs if they cover this share of it, but for some seconds at its ends.
_COVERED, _EDGES_S = 0.9, 10
BATCH_JOBS = 100_000
# Summaries are read by whole days, so a margin of two days includes every job that may own one.
_NEAR_S, _NEVER_S = 2 * DAY, 2**40
c = pl.col
_RAN_THROUGH = c("state").is_in(("COMPLETED", "TIMEOUT")).fill_null(True)


def run_facts(
    jobs: pl.DataFrame, measured: Measured, cluster: Cluster | None, limits: Thresholds, wanted: pl.Expr | None = None
) -> pl.DataFrame:
    return pl.concat(fact_batches(jobs, SampledRuns.of([measured], limits), cluster, limits, wanted))


def beside_jobs(jobs: pl.DataFrame, batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """`jobs` with the batches' columns added, each row's from the first that has its `record`."""
    found = pl.concat(batches).unique("record", keep="first")
    rows = jobs.select(record=pl.int_range(pl.len(), dtype=pl.UInt32))
    return jobs.hstack(rows.join(found, on="record", how="left", maintain_order="left").drop("record"))


def fact_batches(
    jobs: pl.DataFrame,
    measured: SampledRuns,
    cluster: Cluster | None,
    limits: Thresholds,
    wanted: pl.Expr | None = None,
) -> Iterator[pl.DataFrame]:
    """Yields facts for the `wanted` jobs, whose row in `jobs` is `record`, and for measured runs without a record.

    `measured` must be matched with the same `jobs`. Samples take precedence over the record's figures of use. A run's
    facts take over a kilobyte, so a long log's come in batches.
    """
    is_accounted = IS_ACCOUNTED if jobs.select(HAS_ACCOUNTED_USE.any()).item() else False
    jobs = jobs.with_row_index("record").with_columns(timed_out=timed_out(jobs), is_accounted=is_accounted)
    jobs = jobs.with_columns(is_wanted=True if wanted is None else wanted)
    sampled, models = measured.facts, _gpu_models(measured, jobs)
    sizes, mib_a_core = _sizes_of_types(jobs, sampled), known_mib_a_core(cluster)
    for first in range(0, max(1, jobs.height), BATCH_JOBS):
        records = jobs.slice(first, BATCH_JOBS).filter("is_wanted")
        is_last = first + BATCH_JOBS >= jobs.height
        own = sampled.filter(c("record").is_in(records["record"].implode()).fill_null(is_last))
        accounted = accounted_facts(records.filter("is_accounted"), limits)
        accounted = accounted.join(own.filter(c("measured_gpu_hours") > 0), on="record", how="anti")
        use = pl.concat([own.join(accounted, on="record", how="anti"), accounted], how="diagonal_relaxed")
        hours = size_in("gpus", cluster) * c("run_s") / HOUR
        records = records.select("record", *_RECORDED, "timed_out", is_running=UNFINISHED, recorded_hours=hours)
        facts = with_stranding(records, jobs, cluster, limits)
        facts = facts.join(use, on="record", how="full", coalesce=True, suffix=" seen", maintain_order="left_right")
        facts = _reconciled(facts, sizes).with_columns(
            offers=pl.lit(" ".join(offers_of(cluster))), mib_a_core=mib_a_core
        )
        yield with_verdicts(_with_smaller_gpu(facts, models), limits)


def needed_to_judge(wanted: pl.Expr) -> pl.Expr:
    """The `wanted` jobs and all others that their facts depend on. The rest of a history need not be read."""
    start = c("start").dt.epoch("s")
    end = pl.max_horizontal(c("end").dt.epoch("s").fill_null(_NEVER_S), start + c("run_s"))
    # Jobs that ran beside them may have held stranded GPUs, or may own samples from the same days.
    first, last = start.filter(wanted).min(), end.filter(wanted & start.is_not_null()).max()
    is_near = (start <= last + _NEAR_S) & (end >= first - _NEAR_S)
    return pl.any_horizontal(
        wanted,
        is_near,
        # One job for each test of the whole log that `timed_out`, IS_ACCOUNTED and `_gpu_models` make.
        _first_where(c("state") == "TIMEOUT"),
        _first_where(c("state").is_not_null()),
        _first_where(c("job_id_raw").is_not_null()),
        _first_where(c("gpu_busy_peak_pct") > 0, "partition", "gpu_type"),
        _first_where((c("gpus") > 0) & c("gpu_memory_total_mib").is_not_null(), "gpu_type", "gpu_memory_total_mib"),
    )


def _first_where(condition: pl.Expr, *keys: str) -> pl.Expr:
    """True for the first job that meets the condition. With `keys`, for the first with each combination of them."""
    rows = condition.arg_true()
    first = rows.gather(pl.struct(keys).filter(condition).arg_unique()) if keys else rows.head(1)
    return pl.int_range(pl.len(), dtype=pl.UInt32).is_in(first.implode())


def facts_of_one(facts: pl.DataFrame) -> dict[str, Any]:
    """The first run's facts as a dict, with every value None if there is no run."""
    return facts.row(0, named=True) if facts.height else dict.fromkeys(facts.columns)


def _reconciled(facts: pl.DataFrame, sizes: dict[str, int]) -> pl.DataFrame:
    """Merges recorded and sampled facts. A running job's record may be older than its samples."""
    seen_s = (c("end seen") - pl.coalesce("start", "start seen")).dt.total_milliseconds() / 1000
    is_stale = c("is_running") | c("record").is_null()
    run_s = pl.when(is_stale).then(pl.max_horizontal("run_s", seen_s)).otherwise("run_s")
    has_all_hosts = c("host_nodes") >= c("nodes").fill_null(1)
    sampled_cores = pl.when(has_all_hosts).then(c("cpu_time_s seen") / c("host_measured_s"))
    is_covered = has_all_hosts & (c("host_measured_s") >= _COVERED * run_s - _EDGES_S)
    recorded_mib, seen_mib = c("host_memory_peak_mib"), c("host_memory_peak_mib seen")
    peak_mib = node_memory_mib(pl.when(is_covered).then(pl.coalesce(recorded_mib, seen_mib)).otherwise(recorded_mib))
    recorded_cores = pl.when(c("run_s") > 0, ~c("is_running")).then(c("cpu_time_s") / c("run_s"))
    hours = pl.when(c("gpus") > 0).then("recorded_hours").otherwise(pl.coalesce("gpu_hours", "recorded_hours"))
    size_of_type = c("gpu_type").replace_strict(sizes, default=None, return_dtype=pl.Int64) if sizes else None
    facts = facts.with_columns(
        *(pl.coalesce(name, f"{name} seen") for name in ("job_id", "user", "start", "nodes")),
        end=pl.when(c("record").is_null()).then("end seen").otherwise("end"),
        run_s=run_s,
        cpu_time_s=pl.coalesce("cpu_time_s", "cpu_time_s seen"),
        gpus=pl.coalesce("gpus", "seen_gpus"),
        gpu_hours=pl.when(is_stale).then(pl.max_horizontal("recorded_hours", "gpu_hours")).otherwise(hours),
        cpu_cores=pl.coalesce(recorded_cores, sampled_cores).fill_nan(None),
        # What the rules may rely on. Samples also see the work of killed processes, and of those outside the steps.
        sure_cores=pl.when(_RAN_THROUGH).then(
            pl.max_horizontal(RECORDED_CORES, pl.when(is_covered).then(sampled_cores.fill_nan(None)))
        ),
        node_memory_mib=pl.when(peak_mib.is_not_null()).then(pl.max_horizontal(peak_mib, seen_mib)),
        host_memory_peak_mib=pl.max_horizontal("host_memory_peak_mib", "host_memory_peak_mib seen"),
        is_whole=(c("is_whole") & (c("seen_gpus") >= c("gpus").fill_null(0))).fill_null(False),
        gpu_model=pl.coalesce("gpu_model", "gpu_type"),
        gpu_memory_total_mib=pl.coalesce("gpu_memory_total_mib", size_of_type),
        measured_by=pl.when(c("measured_gpu_hours") > 0).then("measured_by"),
    )
    memory_pct = (100 * c("gpu_memory_peak_mib") / c("gpu_memory_total_mib")).fill_nan(None)
    host_memory_pct = 100 * pl.coalesce(c("host_memory_peak_mib") * c("nodes"), "step_memory_mib") / c("mem_mib")
    # A GPU at work shows that its node had work.
    busy = pl.max_horizontal(busy_nodes(c("sure_cores")), "used_nodes")
    return facts.drop(pl.selectors.ends_with(" seen")).with_columns(
        step_nodes=pl.when(c("step_nodes").is_not_null()).then(busy),
        gpu_memory_peak_pct=memory_pct.clip(upper_bound=100),
        cpu_efficiency_pct=pl.when(c("cpus") > 0).then(100 * c("cpu_cores") / c("cpus")),
        host_memory_peak_pct=pl.when(c("mem_mib") > 0).then(host_memory_pct),
        wasted_gpu_hours=c("idle_gpu_hours") + c("few_sms_gpu_hours").fill_null(0),
    )


def _sizes_of_types(jobs: pl.DataFrame, sampled: pl.DataFrame) -> dict[str, int]:
    """The memory size of each GPU type whose GPUs, as far as seen, all have about the same size."""
    size, chosen = c("gpu_memory_total_mib"), jobs.lazy().filter("is_wanted")
    seen = chosen.select("record", "gpu_type").join(sampled.lazy().select("record", size), on="record").drop("record")
    both = pl.concat([seen, chosen.filter("is_accounted").select("gpu_type", size)], how="vertical_relaxed")
    sizes = both.group_by("gpu_type").agg(pl.when(size.min() >= _CLEARLY_SMALLER * size.max()).then(size.max()))
    return dict(sizes.drop_nulls().collect().iter_rows())


def _gpu_models(measured: SampledRuns, jobs: pl.DataFrame) -> list[tuple[str, int]]:
    """The model and memory size of every whole GPU that any source has seen, smallest first."""
    size = pl.when(c("gpus") > 0).then("gpu_memory_total_mib")
    accounted = jobs.select(gpu_model="gpu_type", gpu_memory_total_mib=size).drop_nulls()
    seen = pl.concat([measured.models, accounted]).drop_nulls().filter(~c("gpu_model").str.contains(","))
    return seen.unique().sort("gpu_memory_total_mib", "gpu_model").rows()


def _with_smaller_gpu(facts: pl.DataFrame, models: list[tuple[str, int]]) -> pl.DataFrame:
    least, most = FIT * c("gpu_memory_peak_mib"), _CLEARLY_SMALLER * c("gpu_memory_total_mib")

    def smallest(part: int, dtype: type[pl.DataType]) -> pl.Expr:
        fitting = (pl.when(least <= model[1], most >= model[1]).then(pl.lit(model[part], dtype)) for model in models)
        return pl.coalesce(*fitting, pl.lit(None, dtype))

    return facts.with_columns(smaller_gpu=smallest(0, pl.String), smaller_gpu_mib=smallest(1, pl.Int64))
