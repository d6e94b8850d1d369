"""How much of one GPU each finished run needed, for deciding which jobs could share."""

import polars as pl

from fallow.analysis.findings.accounted import HAS_ACCOUNTED_USE
from fallow.analysis.findings.facts import fact_batches
from fallow.analysis.findings.sampled import SampledRuns
from fallow.config import Thresholds
from fallow.model.samples.gpu_needs import NEEDS, ON_ONE_GPU

c = pl.col
_FULL_PCT = 90


def with_needs(jobs: pl.DataFrame, measured: SampledRuns, limits: Thresholds) -> pl.DataFrame:
    """`jobs` with the columns of NEEDS added. `measured` must be matched with them.

    Activity is measured while the job worked, so an idle start does not make a heavy job look light. A job on a shared
    GPU has no figures of its own, so it counts as fully busy if that GPU was.
    """
    if measured.facts.is_empty() and not jobs.select(HAS_ACCOUNTED_USE.any()).item():
        return jobs.with_columns(pl.lit(None, dtype).alias(name) for name, dtype in NEEDS.items())
    is_own = c("is_whole") & (c("mig_slices").fill_null(0) == 0)
    busy = pl.when(is_own, c("gpu_busy_pct").is_not_null()).then(pl.max_horizontal("gpu_busy_pct", "working_busy_pct"))
    needs = pl.concat(
        facts.select(
            "record",
            need_busy=busy / 100,
            need_sms=pl.min_horizontal(busy, pl.coalesce("working_activity_pct", busy)) / 100,
            need_mib="gpu_memory_peak_mib",
            gpu_mib="gpu_memory_total_mib",
        )
        for facts in fact_batches(jobs, measured, None, limits, ON_ONE_GPU)
    ).unique("record", keep="first")
    joined = jobs.select("shards", "gpu_busy_pct").with_row_index("record")
    joined = joined.join(needs, on="record", how="left", maintain_order="left")
    sampled = measured.facts.select("record", gpu_pct="busiest_gpu_pct").drop_nulls("record")
    filled_gpu = (c("shards") > 0) & (pl.coalesce("gpu_pct", "gpu_busy_pct") >= _FULL_PCT)
    joined = joined.join(sampled, on="record", how="left", maintain_order="left")
    joined = joined.with_columns(need_busy=pl.coalesce("need_busy", pl.when(filled_gpu).then(1)))
    return jobs.hstack(joined.select(NEEDS.names()).cast(NEEDS))
