"""Each run's facts, from the summaries of its GPUs and from its periods."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from fallow.analysis.samples.gpu_time import hours_by_part
from fallow.analysis.samples.job_usage import run_usage
from fallow.analysis.samples.measured import Measured
from fallow.config import Thresholds
from fallow.model.jobs.compact import compacted, stacked
from fallow.model.jobs.coverage import Span
from fallow.model.samples.usage import all_reasons, merged, total
from fallow.model.units import HOUR

c = pl.col
# A GPU is judged only if mostly measured and hardly shared, since a shared GPU's figures are not the job's own.
_LEAST_MEASURED, _MOST_SHARED = 0.8, 0.1
# Calling a GPU unused needs nearly all its time measured. A node and Slurm differ by seconds on a job's start and end.
_NEARLY_ALL, _EDGE_S = 0.95, 5
# A blip is work this short, and this much shorter than the adjacent pause: a program opening or closing the GPU.
_BLIP_S, _BLIP_SHARE = 60, 0.1
_FEWEST_READINGS = 20
# A GPU counts as used if it worked for over 3 s, or for over 1% of the time measured. Less is only a blip.
_USED = c("measured_s") - c("idle_s") > pl.min_horizontal(3, 0.01 * c("measured_s"))
# With coarser samples, too many of the periods found are aliases of a faster one.
_COARSEST_S = 2
_IS_IDLE_GPU = (c("card_share") == 1) & (c("idle_energy_j") > 0)
_OF_ROWS = {
    "busiest_gpu_pct": pl.max("busy_pct"),
    # What whole GPUs drew while they did nothing at all, and for how long.
    "resting_j": c("idle_energy_j").filter(_IS_IDLE_GPU).sum(),
    "resting_s": (c("idle_s") * c("gpu_s") / c("held_s")).filter(_IS_IDLE_GPU).sum(),
}


@dataclass(frozen=True)
class SampledRuns:
    """What is kept of any number of summaries: a row of `facts` for each run, and `Measured`'s two small tables."""

    facts: pl.DataFrame
    models: pl.DataFrame
    disputed: pl.DataFrame

    @staticmethod
    def of(batches: Iterable[Measured], limits: Thresholds, covers: Sequence[Span] | None = None) -> "SampledRuns":
        """Each batch has whole runs. With `covers`, the facts also have each run's hours `inside` those."""
        facts, models, disputed = [], [], []
        for measured in batches:
            found = _sampled_facts(measured, limits)
            if covers is not None:
                found = found.join(hours_by_part(measured.usage, covers), on="run", how="left", suffix=" inside")
            facts.append(compacted(found))
            models.append(measured.models)
            disputed.append(measured.disputed)
        return SampledRuns(
            stacked(facts), *(pl.concat(parts).unique(maintain_order=True) for parts in (models, disputed))
        )


def _sampled_facts(measured: Measured, limits: Thresholds) -> pl.DataFrame:
    of_run = ["run", "run_start", "run_end"]
    gpus = _with_work(merged(measured.usage.drop_nulls("gpu_uuid"), ["run", "node", "gpu_uuid"], keep=of_run))
    facts = run_usage(measured.usage).select(
        *("run", "record", "job_id", "user", "start", "end", "nodes", "gpu_model", "gpu_hours", "measured_pct"),
        *("sm_active_pct", "gpu_memory_total_mib", "energy_kwh", "cpu_time_s", "host_memory_peak_mib"),
        measured_by="sources",
        gpu_busy_pct="busy_pct",
        gpu_memory_peak_mib="memory_peak_mib",
    )
    host = measured.usage.filter(c("gpu_uuid").is_null()).group_by("run", "node").agg(total(c("host_measured_s")))
    nodes = gpus.group_by("run", "node").agg(used=_USED.sum())
    for more in (
        gpus.group_by("run").agg(**_of_gpus(limits)),
        host.group_by("run").agg(pl.mean("host_measured_s"), host_nodes=pl.len()),
        nodes.group_by("run").agg(used_nodes=(c("used") > 0).sum(), most_used_gpus=pl.max("used")),
        hours_by_part(measured.usage),
        measured.usage.group_by("run").agg(**_OF_ROWS),
    ):
        facts = facts.join(more, on="run", how="left")
    is_whole = (c("judged_gpus") == c("seen_gpus")) & (c("measured_pct") >= 100 * _LEAST_MEASURED)
    facts = facts.with_columns(is_whole=is_whole)
    return _with_stalls(facts, measured.periods_of_runs(limits), limits)


def _seconds(span: pl.Expr) -> pl.Expr:
    return span.dt.total_milliseconds() / 1000


def _with_work(gpus: pl.DataFrame) -> pl.DataFrame:
    """When each GPU's work began and ended, its longest pause within that, and the time outside the samples."""
    most_s = pl.min_horizontal(_BLIP_S, _BLIP_SHARE * _seconds(c("pause_end") - c("pause_start")))
    before_s, after_s = _seconds(c("pause_start") - c("first_active")), _seconds(c("last_active") - c("pause_end"))
    opens, closes = (before_s <= most_s) & (after_s > most_s), (after_s <= most_s) & (before_s > most_s)
    # A GPU that was attributed only by a process on it may not have been the job's for the whole run.
    was_held = (c("attributed_by") != "process").fill_null(True)
    unseen_head = c("start") - pl.min_horizontal("job_start", "run_start")
    unseen = {"unseen_head_s": unseen_head, "unseen_tail_s": c("run_end") - c("end")}
    return gpus.with_columns(
        pl.when(~(opens | closes)).then(c("pause_start", "pause_end")),
        idle_start="pause_start",
        idle_end="pause_end",
        work_start=pl.when(opens).then("pause_end").otherwise("first_active"),
        work_end=pl.when(closes).then("pause_start").otherwise("last_active"),
        **{name: (was_held * _seconds(span)).clip(lower_bound=0).fill_null(0) for name, span in unseen.items()},
    )


def _of_gpus(limits: Thresholds) -> dict[str, pl.Expr]:
    measured, busy, active = c("measured_s"), c("busy_pct"), c("sm_active_pct")
    hours, used = measured * c("card_share") / HOUR, _USED.fill_null(False)
    span_s = _seconds(c("end") - c("start"))
    missing_s = span_s - measured + c("unseen_head_s") + c("unseen_tail_s")
    allowed_s = (missing_s + measured) * pl.when(used).then(1 - _LEAST_MEASURED).otherwise(1 - _NEARLY_ALL)
    judged = (measured >= limits.least_measured_s) & (measured >= _LEAST_MEASURED * c("held_s"))
    judged &= (missing_s <= pl.max_horizontal(allowed_s, _EDGE_S)) & (c("shared_s") <= _MOST_SHARED * c("held_s"))
    judged &= (c("readings") >= _FEWEST_READINGS).fill_null(True)
    holds = (c("memory_used_mib") >= limits.held_memory_mib).fill_null(False)
    holding = judged & holds & (100 * c("idle_s") >= limits.mostly_idle_pct * measured)
    few_s, work_s = c("few_sms_s"), c("few_sms_work_s")
    thin = judged & (100 * few_s >= limits.few_sms_busy_pct * measured) & (100 * work_s < limits.few_sms_pct * few_s)
    at_work_s = _seconds(c("work_end") - c("work_start")) - _seconds(c("pause_end") - c("pause_start")).fill_null(0)
    throttled = judged & used & (100 * c("throttled_s") >= limits.throttled_pct * c("held_s")).fill_null(False)
    unmeasured_s = (span_s - measured).max()
    between_s = (c("idle_s") - (span_s - at_work_s)).clip(lower_bound=0).filter(judged & used)
    common_pause_s = _seconds(c("pause_end").filter(used).min() - c("pause_start").filter(used).max())

    def edge(span: pl.Expr, unseen: str) -> pl.Expr:
        return pl.when(pl.max(unseen) <= 6 * _EDGE_S).then(_seconds(span) - unmeasured_s)

    def at_work(pct: pl.Expr) -> pl.Expr:
        return (pct * measured / at_work_s).filter(used).clip(upper_bound=100).max()

    return {
        "seen_gpus": pl.len(),
        "judged_gpus": judged.sum(),
        "gpu_equivalents": pl.sum("card_share"),
        "held_s": pl.mean("held_s"),
        "unused_gpus": (judged & ~used).sum(),
        "unused_hours": hours.filter(judged & ~used).sum(),
        "holds_memory": holds.any(),
        "holding_gpus": holding.sum(),
        "holding_mib": c("memory_used_mib").filter(holding).mean(),
        "holding_idle_pct": 100 * c("idle_s").filter(holding).sum() / measured.filter(holding).sum(),
        "holding_hours": (c("idle_s") * c("card_share") / HOUR).filter(holding).sum(),
        "thin_gpus": thin.sum(),
        "thin_busy_pct": (100 * few_s / measured).filter(thin).mean(),
        "thin_sm_pct": (100 * work_s / few_s).filter(thin).mean(),
        "thin_hours": ((few_s - work_s) * c("card_share") / HOUR).filter(thin).sum(),
        "head_s": edge(c("work_start").filter(used).min() - pl.min("start"), "unseen_head_s"),
        "tail_s": edge(pl.max("end") - c("work_end").filter(used).max(), "unseen_tail_s"),
        "middle_s": pl.when(c("pause_end").filter(used).count() == used.sum()).then(common_pause_s - unmeasured_s),
        "between_bursts_s": between_s.mean(),
        "between_bursts_pct": (100 * between_s.sum() / at_work_s.filter(judged & used).sum()).fill_nan(None),
        "between_bursts_hours": (between_s * c("card_share").filter(judged & used)).sum() / HOUR,
        "working_busy_pct": at_work(busy),
        "working_activity_pct": at_work(pl.coalesce(active, busy)),
        "working_bandwidth_pct": (100 * c("memory_bandwidth_pct") / busy).filter(used & (busy > 0)).max(),
        "working_sm_pct": (100 * active / busy).filter(used & (busy > 0)).clip(upper_bound=100).max(),
        "working_tensor_pct": (100 * c("tensor_pct") / busy).filter(used & (busy > 0)).max(),
        "throttled_gpus": throttled.sum(),
        "throttled_pct": (100 * c("throttled_s") / c("held_s")).filter(throttled).mean(),
        "throttled_by": all_reasons(c("throttled_by").filter(throttled)),
        "throttled_clock_mhz": c("sm_clock_mhz").filter(throttled).mean(),
        **_idle_times(unmeasured_s),
    }


def _idle_times(unmeasured_s: pl.Expr) -> dict[str, pl.Expr]:
    """When all of a run's GPUs were idle, as `fallow notify` sees it: any sample with work counts, even a blip."""
    began, last = pl.coalesce(pl.min("run_start"), pl.min("start")), pl.coalesce(pl.max("last_active"), pl.min("start"))
    all_paused = c("idle_end").count() == c("first_active").count()
    return {
        "first_work_s": _seconds(pl.min("first_active") - began),
        "pause_at_s": _seconds(pl.max("idle_start") - began),
        "pause_s": pl.when(all_paused).then(_seconds(pl.min("idle_end") - pl.max("idle_start"))),
        "idle_from_s": _seconds(last - began) + unmeasured_s,
        "idle_for_s": _seconds(pl.max("end") - last) - unmeasured_s,
    }


def _with_stalls(facts: pl.DataFrame, periods: pl.DataFrame, limits: Thresholds) -> pl.DataFrame:
    """Adds two columns for each kind of stall: the GPU-hours of all such periods, and the costliest period."""
    fields = [name for name in periods.columns if name != "run"]
    periods = periods.join(facts.select("run", "measured_gpu_hours", "judged_gpus"), on="run", maintain_order="left")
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
        matters = (100 * hours >= limits.least_stall_pct * c("measured_gpu_hours")) & (c("judged_gpus") > 0)
        found = periods.filter(is_such, matters, c("interval_s") <= _COARSEST_S)
        found = found.group_by("run").agg(hours.sum().alias(f"{kind}_hours"), pl.struct(fields).first().alias(kind))
        facts = facts.join(found, on="run", how="left")
    strongest = periods.group_by("run").agg(pl.first("period_s"), total(c("stall_gpu_hours")))
    return facts.join(strongest, on="run", how="left")
