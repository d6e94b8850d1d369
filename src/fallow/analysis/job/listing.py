"""The job table as users see it, with efficiency where it is known."""

from collections.abc import Sequence

import polars as pl

from fallow.analysis.findings.accounted import HAS_ACCOUNTED_USE
from fallow.analysis.findings.facts import fact_batches
from fallow.analysis.findings.host import HAS_HOST_USE
from fallow.analysis.findings.rules import rule_names
from fallow.analysis.findings.sampled import SampledRuns
from fallow.config import Thresholds
from fallow.model.jobs.compact import stacked
from fallow.model.jobs.history import History
from fallow.model.jobs.scope import size_in
from fallow.model.jobs.table import with_derived
from fallow.model.units import HOUR

# Columns that the job table may already have, from Jobstats or sacct's steps. Values from the facts replace them.
_BETTER = ("gpu_busy_pct", "gpu_memory_peak_mib", "gpu_memory_total_mib", "host_memory_peak_mib", "cpu_efficiency_pct")
_NEW = (
    *("measured_by", "measured_pct", "sm_active_pct", "gpu_memory_peak_pct", "host_memory_peak_pct"),
    *("gpu_hours", "idle_gpu_hours", "wasted_gpu_hours", "period_s", "findings"),
)


def job_table(
    history: History, measured: SampledRuns, wanted: pl.Expr, limits: Thresholds, more_facts: Sequence[str] = ()
) -> pl.DataFrame:
    is_known = (
        HAS_ACCOUNTED_USE
        | HAS_HOST_USE
        | pl.col("record").is_in(measured.facts["record"].drop_nulls().unique().implode())
    )
    jobs = history.jobs.with_row_index("record")
    # Most logs have no measurement, and need not wait for the rules.
    judged = history.jobs if jobs.select((wanted & is_known).any()).item() else history.jobs.clear()
    batches = fact_batches(judged, measured, history.cluster, limits, wanted & is_known)
    return _with_figures(jobs.filter(wanted), pl.concat(_figures(facts, more_facts) for facts in batches))


def with_efficiency(jobs: pl.DataFrame, facts: pl.DataFrame) -> pl.DataFrame:
    """The jobs with efficiency columns from `facts`. Both frames have the column `record`."""
    return _with_figures(jobs, _figures(facts))


def _figures(facts: pl.DataFrame, more: Sequence[str] = ()) -> pl.DataFrame:
    facts = facts.with_columns(findings=rule_names()).select("record", *_BETTER, *_NEW, *more).drop_nulls("record")
    return facts.with_columns(
        pl.col("gpu_memory_peak_pct", "host_memory_peak_pct").round(1),
        pl.col("cpu_efficiency_pct").round(2),
        pl.selectors.ends_with("gpu_hours").round(4),
    )


def _with_figures(jobs: pl.DataFrame, figures: pl.DataFrame) -> pl.DataFrame:
    """Joins the figures to the jobs one column at a time, so that the jobs' own columns are not copied."""
    known = figures.select("record").with_row_index("place").unique("record", keep="first")
    places = jobs.select("record").join(known, on="record", how="left", maintain_order="left")
    seen = stacked([figures.drop("record")], places["place"]).rename({name: f"{name} seen" for name in _BETTER})
    table = with_derived(jobs.drop("record")).hstack(seen)
    table = table.with_columns(
        *(pl.coalesce(f"{name} seen", name).alias(name) for name in _BETTER if figures[name].count()),
        gpu_hours=pl.coalesce("gpu_hours", (size_in("gpus", None) * pl.col("run_s") / HOUR).round(4)),
    )
    return table.drop(pl.selectors.ends_with(" seen"))
