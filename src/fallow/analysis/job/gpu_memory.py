"""How much memory each run held on its fullest GPU, and how much its GPUs had."""

import polars as pl

from fallow.analysis.findings.facts import beside_jobs, fact_batches
from fallow.analysis.findings.sampled import SampledRuns
from fallow.config import Thresholds
from fallow.model.jobs.table import RAN


def with_gpu_memory(jobs: pl.DataFrame, measured: SampledRuns, limits: Thresholds) -> pl.DataFrame:
    """Adds `gpu_peak_mib` and `gpu_total_mib`. A run that was measured only in part has no peak."""
    peak, total = pl.when("is_whole").then("gpu_memory_peak_mib"), pl.col("gpu_memory_total_mib")
    batches = fact_batches(jobs, measured, None, limits, RAN & (pl.col("gpus") > 0))
    figures = {"gpu_peak_mib": peak.cast(pl.Float64), "gpu_total_mib": total.cast(pl.Float64)}
    return beside_jobs(jobs, (facts.select("record", **figures) for facts in batches))
