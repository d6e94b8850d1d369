"""What a cluster's GPUs did in the hours that jobs held them."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from fallow.analysis.cluster.distributions import Distribution, distributions
from fallow.analysis.cluster.hours_by_owner import hours_in_period
from fallow.analysis.cluster.stakes import findings_table, stakes_by_user
from fallow.analysis.cluster.use import Use
from fallow.analysis.findings.base import offers_of
from fallow.analysis.findings.facts import fact_batches
from fallow.analysis.findings.rules import RULES, WASTE, column, findings_of, with_stakes
from fallow.analysis.findings.sampled import SampledRuns
from fallow.analysis.samples.gpu_time import MEASURED_PARTS
from fallow.config import Costs, Thresholds
from fallow.model.jobs.compact import compacted, stacked
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import INTERRUPTED, JOB_COUNT
from fallow.model.notices import Notice
from fallow.model.samples.usage import FEW_SMS_PCT, total, weighted_mean
from fallow.model.units import HOUR, counted

HELD_PARTS = (*MEASURED_PARTS, "unmeasured")
_WORST_SHOWN = 20
_GPU_RULES = [rule for rule in RULES if not rule.counts_cores]
c = pl.col
_STAKE = (c("at_stake_gpu_hours") * c("in_period")).alias("gpu_hours")
# What the cluster's figures need of each run's facts.
_KEPT = (
    *("is_rerun", "was_interrupted", "resting_j", "resting_s"),
    *("account", "user", "gpu_type", "gpus", "cpus", "mem_mib", "run_s", "time_limit_s", "timed_out"),
    *("is_running", "hours", "node_hours", "in_period", "measured_by", "measured_pct", "measured_gpu_hours"),
    *("sm_active_pct", "gpu_busy_pct", "gpu_busy_peak_pct", "gpu_memory_peak_pct", "cpu_efficiency_pct"),
    *("host_memory_peak_pct", "stall_gpu_hours", *(f"{part}_gpu_hours" for part in HELD_PARTS)),
)


@dataclass(frozen=True)
class IdleCost:
    """The cost of allocated but idle GPU-hours. The prices are assumed, and so is the power if `power_is_assumed`."""

    gpu_hours: float
    power_w: float | None
    power_is_assumed: bool
    energy_kwh: float | None
    currency: str
    price_per_kwh: float
    price_per_gpu_hour: float
    energy_cost: float | None
    gpu_hours_cost: float


@dataclass(frozen=True)
class HostUse:
    """GPU jobs' use of CPUs and host memory. Each figure comes with the share of GPU-hours for which it is known."""

    cpu_efficiency_pct: float | None
    cpu_known_pct: float
    host_memory_peak_pct: float | None
    memory_known_pct: float


@dataclass(frozen=True)
class Efficiency:
    """docs/output.md describes the fields. `parts` add up to the cluster's hours, where those are known."""

    gpu_hours: float
    measured_gpu_hours: float
    measured_pct: float
    sources: pl.DataFrame
    few_sms_pct: float
    parts: pl.DataFrame
    distributions: tuple[Distribution, ...]
    by_account: pl.DataFrame | None
    by_user: pl.DataFrame | None
    by_gpu_type: pl.DataFrame | None
    by_size: pl.DataFrame | None
    idle: IdleCost | None
    host: HostUse
    findings: pl.DataFrame
    worst_jobs: pl.DataFrame
    periodic_jobs: int
    stall_gpu_hours: float | None

    def hours_of(self, part: str) -> float:
        return float(self.parts.filter(part=part)["gpu_hours"].sum())

    def share_of_measured_pct(self, part: str) -> float:
        return 100 * self.hours_of(part) / self.measured_gpu_hours


def measure_efficiency(
    scope: Scope, use: Use, measured: SampledRuns, limits: Thresholds, costs: Costs, *, anonymous: bool = False
) -> Efficiency | None:
    """None if no chosen job held a GPU. `use` must be GPU use, and `measured` be of the scope's jobs and period."""
    kept, stakes, worst = [], list[pl.DataFrame](), []
    for facts in _in_period(scope, measured, limits):
        held_any = facts.filter(c("hours") > 0).with_columns(pl.coalesce("gpu_type", "gpu_model"))
        kept.append(compacted(held_any.select(_KEPT)))
        stakes += stakes_by_user(facts.filter((c("hours") > 0) | (c("stranded_gpus") > 0)), _GPU_RULES)
        worst.append(_worst(facts))
    runs = stacked(kept)
    if runs.is_empty():
        return None
    held, unmeasured = runs.select(pl.sum("hours", "unmeasured_gpu_hours")).row(0)
    sources = runs.drop_nulls("measured_by")
    sources = sources.group_by(source="measured_by").agg(jobs=pl.len(), gpu_hours=pl.sum("measured_gpu_hours"))
    sources = sources.sort("gpu_hours", "source", descending=True).with_columns(hours_pct=100 * c("gpu_hours") / held)
    size = pl.lit(2.0).pow(c("gpus").log(2).ceil()).cast(pl.Int64, strict=False)
    by_size = _by(runs.with_columns(largest=pl.when(c("gpus") > 0).then(size).otherwise(0)), "largest")
    return Efficiency(
        gpu_hours=held,
        measured_gpu_hours=max(0.0, held - unmeasured),
        measured_pct=max(0.0, 100 * (1 - unmeasured / held)),
        sources=sources,
        few_sms_pct=FEW_SMS_PCT,
        parts=_parts(runs, use),
        distributions=distributions(runs),
        by_account=_by(runs, "account"),
        by_user=_by(runs, "user"),
        by_gpu_type=_by(runs, "gpu_type"),
        by_size=by_size if by_size is None else _with_size_range(by_size),
        idle=_idle_cost(runs, costs),
        host=_host_use(runs),
        findings=findings_table(pl.concat(stakes), offers_of(scope.cluster), "gpu_hours"),
        worst_jobs=_worst_jobs(_worst(pl.concat(worst)), anonymous=anonymous),
        periodic_jobs=runs["stall_gpu_hours"].count(),
        stall_gpu_hours=runs.select(total(c("stall_gpu_hours") * c("in_period"))).item(),
    )


def unrecorded_runs(scope: Scope, measured: SampledRuns) -> tuple[Notice, ...]:
    """Warns of measured runs that the history lacks, unless a partition filter has dropped jobs on purpose."""
    if not scope.period or scope.only_partitions:
        return ()
    inside = (c("start").dt.epoch("s") < scope.period[1]) & (c("end").dt.epoch("s") > scope.period[0])
    if count := measured.facts.select((c("record").is_null() & (c("seen_gpus") > 0) & inside).sum()).item():
        text = f"{counted(count, 'measured run')} had no match in the job history, and their GPUs count as unallocated."
        return (Notice("warning", f"{text} Import the history of that time, in the right time zone."),)
    return ()


def _in_period(scope: Scope, measured: SampledRuns, limits: Thresholds) -> Iterator[pl.DataFrame]:
    """Batches of run facts, with their hours cut to the period. `in_period` is the share of the run inside it."""
    jobs = scope.jobs.with_columns(hours=hours_in_period(scope, "gpus"), node_hours=hours_in_period(scope, "jobs"))
    jobs = jobs.with_columns(was_interrupted=INTERRUPTED | c("was_rerun"))
    for facts in fact_batches(jobs, measured, scope.cluster, limits, c("selected") & (c("node_hours") > 0)):
        recorded = facts.drop_nulls("record")
        more = jobs.select("hours", "node_hours", "is_rerun", "was_interrupted")
        yield _cut_to_period(recorded.hstack(more[recorded["record"]]))


def _cut_to_period(facts: pl.DataFrame) -> pl.DataFrame:
    facts = facts.with_columns(in_period=(c("node_hours") * HOUR / c("run_s")).clip(upper_bound=1))
    names = [f"{part}_gpu_hours" for part in ("measured", *MEASURED_PARTS)]
    # Slurm's counters give only peaks, so they cannot split a run's hours into idle and busy.
    divides = c("idle_gpu_hours").is_not_null()
    inside = {name: pl.coalesce(f"{name} inside", c(name) * c("in_period")) for name in names}
    facts = facts.with_columns(pl.when(divides).then(hours).fill_null(0).alias(name) for name, hours in inside.items())
    # A node sees a job for a moment longer than Slurm counts it.
    scale = (c("hours") / c("measured_gpu_hours")).fill_nan(0).clip(upper_bound=1)
    facts = facts.with_columns(c(names) * scale)
    # A stretch of idleness may lie wholly outside the period.
    stretches = (column(rule) for rule in RULES if rule.name in ("idle_head", "idle_middle", "idle_tail"))
    facts = facts.with_columns(
        pl.when(c("in_period") < 1).then(c(name).clip(upper_bound=c("idle_gpu_hours")) / c("in_period")).otherwise(name)
        for name in stretches
    )
    return facts.with_columns(unmeasured_gpu_hours=(c("hours") - c("measured_gpu_hours")).clip(lower_bound=0))


def _parts(runs: pl.DataFrame, use: Use) -> pl.DataFrame:
    hours = {"down": use.down_hours, "maintenance": use.maintenance_hours, "reserved": use.reserved_hours}
    hours |= {"unallocated": use.idle_hours, "others": use.unselected_hours}
    hours |= {part: float(runs[f"{part}_gpu_hours"].sum()) for part in HELD_PARTS}
    whole = sum(filter(None, hours.values()))
    rows = [(part, value, 100 * value / whole) for part, value in hours.items() if value and value > whole * 1e-12]
    return pl.DataFrame(rows, ["part", "gpu_hours", "hours_pct"], orient="row")


def _by(runs: pl.DataFrame, name: str) -> pl.DataFrame | None:
    """Totals for each value of the column `name`, with the most wasted hours first."""
    if not runs[name].count():
        return None
    wasted = pl.sum("idle_gpu_hours") + pl.sum("few_sms_gpu_hours")
    groups = runs.group_by(name=name).agg(
        *(pl.sum(f"{part}_gpu_hours") for part in HELD_PARTS),
        jobs=JOB_COUNT,
        gpu_hours=pl.sum("hours"),
        sm_active_pct=weighted_mean(c("sm_active_pct"), c("measured_gpu_hours")),
        gpu_memory_peak_pct=weighted_mean(c("gpu_memory_peak_pct"), c("hours")),
        wasted_gpu_hours=pl.when(pl.sum("measured_gpu_hours") > 0).then(wasted),
    )
    return groups.sort("wasted_gpu_hours", "gpu_hours", "name", descending=[True, True, False], nulls_last=True)


def _with_size_range(groups: pl.DataFrame) -> pl.DataFrame:
    smallest = pl.min_horizontal(c("name") // 2 + 1, "name")
    return groups.sort("name").select(smallest.alias("smallest"), c("name").alias("largest"), pl.exclude("name"))


def _idle_cost(runs: pl.DataFrame, costs: Costs) -> IdleCost | None:
    """Prices idle hours at the power that these jobs' GPUs drew when fully idle, which is less than between kernels."""
    if not runs["measured_gpu_hours"].sum():
        return None
    hours = float(runs["idle_gpu_hours"].sum())
    joules, seconds = runs.select(pl.sum("resting_j", "resting_s")).row(0)
    power_w = joules / seconds if seconds else costs.idle_power_w
    kwh = None if power_w is None else hours * power_w / 1000
    return IdleCost(
        gpu_hours=hours,
        power_w=power_w,
        power_is_assumed=not seconds and power_w is not None,
        energy_kwh=kwh,
        currency=costs.currency,
        price_per_kwh=costs.per_kwh,
        price_per_gpu_hour=costs.per_gpu_hour,
        energy_cost=None if kwh is None else kwh * costs.per_kwh,
        gpu_hours_cost=hours * costs.per_gpu_hour,
    )


def _host_use(runs: pl.DataFrame) -> HostUse:
    figures = []
    for name, size in (("cpu_efficiency_pct", "cpus"), ("host_memory_peak_pct", "mem_mib")):
        figures.append(weighted_mean(c(name).clip(upper_bound=100), c(size) * c("node_hours")).alias(name))
        figures.append((100 * c("hours").filter(c(name).is_not_null()).sum() / pl.sum("hours")).alias(size))
    return HostUse(*runs.select(figures).row(0))


def _worst(facts: pl.DataFrame) -> pl.DataFrame:
    facts = with_stakes(facts).filter(_STAKE > 0)
    order = pl.arg_sort_by(_STAKE, "record", descending=[True, False])
    return facts[facts.select(order.head(_WORST_SHOWN)).to_series()]


def _worst_jobs(worst: pl.DataFrame, *, anonymous: bool) -> pl.DataFrame:
    first = [next(found for found in findings_of(row) if found.rule in WASTE) for row in worst.to_dicts()]
    return worst.select(
        pl.when(not anonymous).then("job_id").alias("job_id"),
        *("user", "gpus", _STAKE),
        rule=pl.Series([finding.rule for finding in first], dtype=pl.String),
        title=pl.Series([finding.title for finding in first], dtype=pl.String),
    )
