"""Facts for runs without samples, from Slurm's record alone: a Jobstats summary, or Slurm's own counters."""

import polars as pl

from fallow.config import Thresholds
from fallow.model.jobs.table import UNFINISHED
from fallow.model.units import HOUR

c = pl.col
HAS_ACCOUNTED_USE = (c("gpus") > 0) & (c("run_s") > 0) & pl.coalesce("gpu_busy_pct", "gpu_busy_peak_pct").is_not_null()
# Slurm writes 0 where it cannot measure, so a 0 is trusted only if the partition and GPU type have other values.
_COUNTS_HERE = (c("gpu_busy_peak_pct") > 0).any().over("partition", "gpu_type")
IS_ACCOUNTED = HAS_ACCOUNTED_USE & (c("gpu_busy_pct").is_not_null() | _COUNTS_HERE & ~UNFINISHED)


def accounted_facts(jobs: pl.DataFrame, limits: Thresholds) -> pl.DataFrame:
    """Facts for `jobs`, which are the rows with IS_ACCOUNTED and have the column `record`.

    Both sources read a GPU about twice a minute, so short jobs are not judged.
    Slurm keeps only highest readings, which show that a job never worked, but not how much it did. It has them
    only for steps that have ended.
    """
    by_jobstats = c("gpu_busy_pct").is_not_null()
    seen = pl.when(by_jobstats).then(pl.min_horizontal("measured_gpus", "gpus")).otherwise("gpus")
    # If all GPUs read under half a percent, but not 0, one of them may still have done the job's work.
    unused = pl.min_horizontal("unused_gpus", seen - (c("gpu_busy_pct") > 0))
    unused = pl.when(by_jobstats).then(unused).when(c("gpu_busy_peak_pct") == 0).then("gpus").otherwise(0)
    peak = pl.coalesce("gpu_memory_peak_mib", pl.when(c("gpus") == 1).then("gpu_memory_sum_mib"))
    held = pl.coalesce(peak, c("gpu_memory_sum_mib") // c("gpus"))
    jobs = jobs.with_columns(seen_gpus=seen, unused_gpus=pl.min_horizontal(unused, seen), held_mib=held)
    hours, busy = c("run_s") * c("seen_gpus") / HOUR, c("gpu_busy_pct") / 100
    judged = c("run_s") >= limits.least_accounted_s
    holds = (c("held_mib") >= limits.held_memory_mib).fill_null(False)
    holding = judged & holds & ((c("unused_gpus") == c("seen_gpus")) | (c("gpu_busy_pct") < 1).fill_null(False))
    used = c("seen_gpus") - c("unused_gpus")
    working = pl.when(used > 0).then(c("gpu_busy_pct") * c("seen_gpus") / used)
    return jobs.select(
        *("record", "seen_gpus", "unused_gpus", "gpu_busy_pct", "gpu_memory_total_mib"),
        gpu_memory_peak_mib=peak,
        measured_by=pl.when(by_jobstats).then(pl.lit("jobstats")).otherwise(pl.lit("slurm")),
        measured_pct=(100 * c("seen_gpus") / c("gpus")).round(1),
        measured_gpu_hours=hours,
        idle_gpu_hours=hours * (1 - busy),
        busy_gpu_hours=hours * busy,
        judged_gpus=judged * c("seen_gpus"),
        is_whole=judged & (c("seen_gpus") == c("gpus")),
        gpu_equivalents=c("seen_gpus"),
        unused_hours=c("run_s") * c("unused_gpus") / HOUR,
        holds_memory=holds,
        holding_gpus=holding * c("seen_gpus"),
        holding_mib="held_mib",
        holding_hours=holding * hours * (1 - busy.fill_null(0)),
        working_busy_pct=working,
        working_activity_pct=working,
    )
