"""Each run's facts, from the summaries of its GPUs and from its periods."""

import polars as pl

from fallow.analysis.job_usage import run_usage
from fallow.analysis.measured import Measured
from fallow.analysis.parts import hours_by_part
from fallow.config import Thresholds
from fallow.model.units import HOUR
from fallow.model.usage import merged, total

# Whatever went unmeasured could have been anything, and a shared card's figures are not the job's own.
_LEAST_MEASURED, _MOST_SHARED = 0.8, 0.1
c = pl.col


def sampled_facts(measured: Measured, limits: Thresholds) -> pl.DataFrame:
    gpus = merged(measured.usage.drop_nulls("gpu_uuid"), ["run", "node", "gpu_uuid"], keep=["run"])
    facts = run_usage(measured.usage).select(
        *("run", "record", "job_id", "user", "start", "end", "nodes", "gpu_model", "gpu_hours", "measured_pct"),
        *("sm_active_pct", "gpu_memory_total_mib", "energy_kwh", "cpu_time_s", "host_memory_peak_mib"),
        measured_by="sources",
        gpu_busy_pct="busy_pct",
        gpu_memory_peak_mib="memory_peak_mib",
    )
    host = measured.usage.filter(c("gpu_uuid").is_null()).group_by("run", "node").agg(total(c("host_measured_s")))
    for more in (
        gpus.group_by("run").agg(**_of_gpus(limits)),
        host.group_by("run").agg(pl.mean("host_measured_s"), host_nodes=pl.len()),
        hours_by_part(measured.usage, limits),
    ):
        facts = facts.join(more, on="run", how="left")
    is_whole = (c("judged_gpus") == c("seen_gpus")) & (c("measured_pct") >= 100 * _LEAST_MEASURED)
    facts = facts.with_columns(is_whole=is_whole)
    return _with_stalls(facts, measured.periods_of_runs(limits), limits)


def _seconds(span: pl.Expr) -> pl.Expr:
    return span.dt.total_milliseconds() / 1000


def _of_gpus(limits: Thresholds) -> dict[str, pl.Expr]:
    measured, busy, active = c("measured_s"), c("busy_pct"), c("sm_active_pct")
    hours = measured * c("card_share") / HOUR
    judged = (measured >= limits.least_measured_s) & (measured >= _LEAST_MEASURED * c("held_s"))
    judged &= c("shared_s") <= _MOST_SHARED * c("held_s")
    used = c("first_active").is_not_null()
    holds = (c("memory_used_mib") >= limits.held_memory_mib).fill_null(False)
    holding = judged & holds & (100 * c("idle_s") >= limits.mostly_idle_pct * measured)
    thin = judged & (busy >= limits.few_sms_busy_pct) & (100 * active < limits.few_sms_pct * busy)
    at_work_s, span_s = _seconds(c("last_active") - c("first_active")), _seconds(c("end") - c("start"))
    unmeasured_s = (span_s - measured).max()
    between_s = (c("idle_s") - (span_s - at_work_s)).clip(lower_bound=0).filter(judged & used)
    return {
        "seen_gpus": pl.len(),
        "judged_gpus": judged.sum(),
        "cards": pl.sum("card_share"),
        "held_s": pl.mean("held_s"),
        "unused_gpus": (judged & ~used).sum(),
        "unused_hours": hours.filter(judged & ~used).sum(),
        "holds_memory": holds.any(),
        "holding_gpus": holding.sum(),
        "holding_mib": c("memory_used_mib").filter(holding).mean(),
        "holding_idle_pct": 100 * c("idle_s").filter(holding).sum() / measured.filter(holding).sum(),
        "holding_hours": (c("idle_s") * c("card_share") / HOUR).filter(holding).sum(),
        "thin_gpus": thin.sum(),
        "thin_busy_pct": busy.filter(thin).mean(),
        "thin_sm_pct": active.filter(thin).mean(),
        "thin_hours": (hours * (busy - active) / 100).filter(thin).sum(),
        "head_s": _seconds(pl.min("first_active") - pl.min("start")) - unmeasured_s,
        "tail_s": _seconds(pl.max("end") - pl.max("last_active")) - unmeasured_s,
        "between_bursts_s": between_s.mean(),
        "between_bursts_pct": (100 * between_s.sum() / at_work_s.filter(judged & used).sum()).fill_nan(None),
        "between_bursts_hours": (between_s * c("card_share").filter(judged & used)).sum() / HOUR,
        "working_busy_pct": (busy * measured / at_work_s).clip(upper_bound=100).max(),
        "working_sm_pct": (100 * active / busy).filter(used & (busy > 0)).clip(upper_bound=100).max(),
    }


def _with_stalls(facts: pl.DataFrame, periods: pl.DataFrame, limits: Thresholds) -> pl.DataFrame:
    """For each kind of stall: the hours of all such periods, and the costliest of them."""
    fields = [name for name in periods.columns if name != "run"]
    periods = periods.join(facts.select("run", "measured_gpu_hours"), on="run", maintain_order="left")
    own_hours = c("stall_gpu_hours") - c("lag_gpu_hours").fill_null(0)
    is_deep = 100 * c("in_stall_pct") <= limits.stall_depth_pct * c("between_stalls_pct")
    moves, is_long = c("transfer").is_not_null(), c("stall_pct") >= limits.starved_pct
    kinds = {
        "communication": (own_hours, is_deep & moves),
        "starving": (own_hours, is_deep & ~moves & is_long),
        "pause": (own_hours, is_deep & ~moves & ~is_long),
        "lag": (c("lag_gpu_hours"), c("timing") == "one_lags"),
    }
    for kind, (hours, is_such) in kinds.items():
        found = periods.filter(is_such, 100 * hours >= limits.least_stall_pct * c("measured_gpu_hours"))
        found = found.group_by("run").agg(hours.sum().alias(f"{kind}_hours"), pl.struct(fields).first().alias(kind))
        facts = facts.join(found, on="run", how="left")
    strongest = periods.group_by("run").agg(pl.first("period_s"), total(c("stall_gpu_hours")))
    return facts.join(strongest, on="run", how="left")
