"""Each run's periods, from the rows of its GPUs and pieces."""

import polars as pl

from fallow.config import Thresholds
from fallow.model.samples.usage import SAME_PERIOD, total, weighted_mean
from fallow.model.units import HOUR

# A GPU counts as lagging only if, between stalls, it works at least this hard compared with the others.
_AS_HARD = 0.7
_LEVELS = ("confidence_pct", "stall_pct", "in_stall_pct", "between_stalls_pct", "transfer_pct", "transfer_mib_s")


def periods_of_runs(rows: pl.DataFrame, limits: Thresholds) -> pl.DataFrame:
    """Each run's periods, costliest first (see docs/output.md). `rows` are PERIODS with `run` and `card_share`."""
    searched = rows.unique(["run", "node", "gpu_uuid", "start"]).group_by("run").agg(pl.sum("searched_s"))
    rows = rows.drop_nulls("period_s").sort("run", "period_s")
    is_new = (pl.col("run") != pl.col("run").shift()) | (pl.col("period_s") > SAME_PERIOD * pl.col("period_s").shift())
    rows = rows.with_columns(group=is_new.fill_null(True).cum_sum(), cycles=pl.col("periodic_s") / pl.col("period_s"))
    # If a period stalls the GPUs, drop the rows that show the same period only in traffic.
    rows = rows.filter(pl.col("stall_pct").is_not_null() | pl.col("stall_pct").is_null().all().over("group"))
    gpus = rows.group_by("run", "group", "node", "gpu_uuid").agg(
        pl.sum("periodic_s", "cycles"),
        *_means(),
        total(pl.col("lost_s")),
        pl.first("card_share"),
        pl.max("interval_ms"),
        pl.col("series", "transfer").sort_by("periodic_s").last(),
        in_step=weighted_mean(pl.col("in_step"), pl.col("periodic_s")) > 0.5,
    )
    gpus = gpus.with_columns(loss=pl.col("lost_s") / pl.col("periodic_s")).sort("group", "loss", "node", "gpu_uuid")
    gpus = gpus.with_columns(lags=(pl.int_range(pl.len()).over("group") == 0) & _one_lags(limits).over("group"))
    lags, stalls = pl.col("lags"), ~pl.col("lags") & (pl.col("stall_pct") > 0).fill_null(True)
    waited = (pl.col("loss") - pl.first("loss")) * pl.col("periodic_s") * pl.col("card_share")
    timing = pl.when(pl.col("in_step").all()).then(pl.lit("together")).otherwise(pl.lit("apart"))
    periods = gpus.group_by("run", "group").agg(
        *_means(stalls),
        pl.col("series", "transfer").filter(stalls).sort_by(pl.col("periodic_s").filter(stalls)).last(),
        pl.sum("periodic_s"),
        pl.max("interval_ms"),
        period_s=pl.sum("periodic_s") / pl.sum("cycles"),
        cycles=pl.max("cycles").round().cast(pl.Int64),
        stall_gpu_hours=total(pl.col("lost_s") * pl.col("card_share")) / HOUR,
        timing=pl.when(lags.any()).then(pl.lit("one_lags")).when(pl.col("in_step").count() > 1).then(timing),
        lagging_node=pl.col("node").filter(lags).first(),
        lagging_gpu_uuid=pl.col("gpu_uuid").filter(lags).first(),
        lag_gpu_hours=pl.when(lags.any()).then(waited.sum() / HOUR),
    )
    periods = periods.drop_nulls("series").join(searched, on="run")
    periods = periods.sort("run", "stall_gpu_hours", "confidence_pct", descending=[False, True, True], nulls_last=True)
    return periods.select(
        "run",
        pl.col("period_s").round_sig_figs(4),
        "series",
        # The driver refreshes busy time only every 200 ms.
        (pl.max_horizontal("interval_ms", 100 + 100 * (pl.col("series") == "busy")) / 1000).alias("interval_s"),
        pl.col("confidence_pct").clip(upper_bound=100).round(),
        "cycles",
        (100 * pl.col("periodic_s") / pl.col("searched_s")).clip(upper_bound=100).round(1).alias("periodic_pct"),
        (pl.col("period_s") * pl.col("stall_pct") / 100).round_sig_figs(3).alias("stall_s"),
        pl.col("stall_pct", "in_stall_pct", "between_stalls_pct").round(1),
        *("stall_gpu_hours", "transfer"),
        pl.when(pl.col("transfer").is_not_null()).then(pl.col("transfer_mib_s").round()),
        pl.col("transfer_pct").round(1),
        *("timing", "lagging_node", "lagging_gpu_uuid", "lag_gpu_hours"),
    )


def _means(among: pl.Expr | None = None) -> list[pl.Expr]:
    weights = pl.col("periodic_s") if among is None else pl.col("periodic_s") * among
    return [weighted_mean(pl.col(name), weights).alias(name) for name in _LEVELS]


def _one_lags(limits: Thresholds) -> pl.Expr:
    """Whether the first GPU, in rows sorted by loss, works on while the others wait.

    With only two GPUs, one that never pauses may simply have other work, so it must also stall briefly with the other.
    """
    loss, level, in_step = pl.col("loss"), pl.col("between_stalls_pct"), pl.col("in_step")
    stands_apart = 100 * (loss.slice(1, 1).first() - loss.first()) >= limits.lag_pct
    is_coupled = (pl.len() > 2) | in_step.first()
    return (stands_apart & is_coupled & in_step.all() & (level.first() >= _AS_HARD * level.median())).fill_null(False)
