"""What sharing did to the counted jobs of a replay, besides their waits."""

from dataclasses import dataclass

import polars as pl

from fallow.model.units import HOUR
from fallow.replay.sharing.plan import SharingPlan

c = pl.col
_WORK_S = pl.min_horizontal("done_s", "run_s")
# What a job did before it had to be rerun is lost.
_USEFUL_S = _WORK_S * ~c("is_rerun")
# A job's `size` for computing use: the GPU time that it held, divided by its run time alone.
HELD_SIZE = pl.when(c("slots") > 0).then(c("gpu_s") / c("run_s").clip(lower_bound=1) + c("is_rerun")).otherwise("size")


@dataclass(frozen=True)
class Effects:
    """docs/output.md describes each field. Counts are fractional where they are means of several replays."""

    cards: float
    sharing_jobs: float
    sharing_jobs_pct: float
    freed_gpu_hours: float
    mean_slowdown_pct: float | None
    p95_slowdown_pct: float | None
    mean_added_run_s: float
    outgrown_jobs: float
    at_risk_jobs: float
    timed_out_jobs: float


def effects_of(jobs: pl.DataFrame, plan: SharingPlan, gpus: int, *, are_apart: bool) -> Effects:
    """Sum up the effects of sharing. GPUs that are set apart count as held all the time, used or not."""
    counted = jobs.filter("counted")
    sharers = counted.filter(c("slots") > 0)
    # Ends are rounded to whole seconds, so divide by the work done and not by the run time.
    slowdown_pct = (100 * (c("tried_s") / c("done_s") - 1)).filter(c("done_s") > 0)
    figures = sharers.select(
        useful_s=_USEFUL_S.sum(),
        held_s=c("gpu_s").sum(),
        mean_slowdown_pct=(100 * (c("tried_s").sum() / c("done_s").sum() - 1)).fill_nan(None),
        p95_slowdown_pct=slowdown_pct.quantile(0.95),
        mean_added_run_s=(c("tried_s") - _USEFUL_S).sum() / counted.height,
        outgrown_jobs=c("outgrew").sum(),
        at_risk_jobs=(c("at_risk") & ~c("outgrew")).sum() * (plan.method != "mig"),
        timed_out_jobs=(c("is_rerun") & ~c("outgrew")).sum(),
    ).row(0, named=True)
    span_s = counted.select(pl.max("arrival_s") - pl.min("arrival_s")).item()
    held_s = max(figures.pop("held_s"), gpus * span_s * are_apart)
    freed = (figures.pop("useful_s") - held_s) / HOUR
    return Effects(gpus, sharers.height, 100 * sharers.height / counted.height, freed, **figures)
