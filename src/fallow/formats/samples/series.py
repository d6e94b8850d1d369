"""From other tools' time series to a recording."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from fallow.model.jobs.table import shaped
from fallow.model.samples.devices import METRICS, Device
from fallow.model.samples.recording import SCHEMAS, Recording, table

# A step between samples that is longer than this many usual steps is a gap.
_LONGEST_STEP = 1.9


def as_recording(node: str | None, source: str, devices: Sequence[Device], rows: pl.DataFrame) -> Recording:
    """Builds a recording from `rows`, which has `gpu_uuid`, `time`, some metrics and perhaps `jobs`, a list of ids.
    A GPU needs at least two rows, since only the step between rows shows how long a sample lasts."""
    step = pl.col("time").diff().over("gpu_uuid")
    rows = rows.unique(["gpu_uuid", "time"], keep="first").sort("gpu_uuid", "time").with_columns(step=step)
    rows = rows.with_columns(interval_ms=_interval().over("gpu_uuid")).drop_nulls("interval_ms")
    known = pl.any_horizontal(pl.col([name for name in METRICS if name in rows.columns]).is_not_null())
    rows = rows.filter(known).with_columns(start=pl.col("time") - pl.col("interval_ms"))
    ids = "jobs" if "jobs" in rows.columns else pl.lit([], pl.List(pl.String))
    jobs = rows.select("gpu_uuid", "start", "time", key=ids)
    holdings = _stretches(jobs.explode("key").drop_nulls("key"), "gpu_uuid", "key")
    return Recording(
        node=node,
        source=source,
        devices=tuple(devices),
        spans=_stretches(rows, "gpu_uuid"),
        samples=shaped(rows, pl.Schema(SCHEMAS["samples"])),
        holders=job_holders(holdings["key"].unique().sort()),
        holdings=shaped(holdings.with_columns(attributed_by=pl.lit("label")), pl.Schema(SCHEMAS["holdings"])),
    )


def _interval() -> pl.Expr:
    """Each sample's length: the step before it, unless that is a gap, far longer than both most and nearby steps.

    Steps are compared with their neighbours because a log's rate can change, and two scrapers can take turns.
    """
    # Where times are in whole seconds, a step may look a second longer than it was.
    step = pl.col("step")
    least = step - 1000 * (pl.col("time") % 1000 == 0).all()

    def like_neighbours(side: int) -> pl.Expr:
        return pl.sum_horizontal(least <= step.shift(side * away) * _LONGEST_STEP for away in range(1, 5)) >= 2

    is_usual = (least <= step.quantile(0.5, "lower") * _LONGEST_STEP) | like_neighbours(1) | like_neighbours(-1)
    usual = pl.when(is_usual).then(step)
    return pl.min_horizontal(step, usual.fill_null(strategy="backward").fill_null(strategy="forward"))


def held_by(recording: Recording, job: str) -> Recording:
    """The recording with all its GPUs attributed to one job."""
    first, last = recording.spans.select(pl.min("start"), pl.max("end")).row(0)
    return with_holdings(recording, [(job, "given", first, last)] if recording.spans.height else [])


def with_holdings(recording: Recording, held: Sequence[tuple[str, str, int, int]]) -> Recording:
    """Attributes all the recording's GPUs to the jobs in `held`, each given as (job id, evidence, start, end)."""
    return replace(
        recording,
        holders=job_holders(pl.Series(sorted({key for key, *_ in held}), dtype=pl.String)),
        holdings=table("holdings", ((device.uuid, *row) for device in recording.devices for row in held)),
    )


def job_holders(ids: pl.Series) -> pl.DataFrame:
    """A `holders` table with one row for each job id, raw or as Slurm prints it. The id is also the key."""
    key = pl.col("key")
    raw_id = pl.when(key.str.contains("^[0-9]+$")).then(key)
    holders = ids.to_frame("key").with_columns(holder=pl.lit("job"), job_id=key, job_id_raw=raw_id)
    return shaped(holders, pl.Schema(SCHEMAS["holders"]))


def _stretches(rows: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Joins consecutive rows that have no gap between them into spans."""
    breaks = (pl.col("start") != pl.col("time").shift().over(keys)).fill_null(True)
    rows = rows.sort(*keys, "time").with_columns(stretch=breaks.cum_sum())
    joined = rows.group_by(*keys, "stretch", maintain_order=True).agg(pl.min("start"), end=pl.max("time"))
    return joined.drop("stretch")
