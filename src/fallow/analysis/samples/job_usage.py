"""One row for each run of a job, from the summaries of its GPUs and nodes."""

import polars as pl

from fallow.analysis.samples.matching import match_records, telling_user
from fallow.model.jobs.compact import stacked
from fallow.model.samples.devices import METRICS
from fallow.model.samples.recording import SOURCES
from fallow.model.samples.usage import OWN_ID, merged, total
from fallow.model.units import DAY, HOUR

_KNOWN_BY = ("job_id", "job_id_raw", "node", "user", "sluid", "restart", "start", "end")


def run_usage(rows: pl.DataFrame) -> pl.DataFrame:
    """One row for each `run`. Time with no record, as while a monitor was down, counts as held but not measured."""
    span_s = (pl.max("end") - pl.min_horizontal(pl.min("start"), pl.min("job_start"))).dt.total_milliseconds() / 1000
    # A GPU that was attributed only by a process on it may not have been the job's for the whole run.
    had_s = pl.when((pl.col("attributed_by") == "process").all()).then(pl.sum("held_s")).otherwise(span_s)
    each_gpu = rows.drop_nulls("gpu_uuid").group_by("run", "node", "gpu_uuid").agg(had_s=had_s)
    figures = {
        "nodes": pl.col("node").n_unique(),
        "gpus": pl.col("gpu_uuid").drop_nulls().n_unique(),
        "cpu_time_s": total(pl.col("cpu_s")).round(1),
        "sources": pl.col("source").sort_by("rank").unique(maintain_order=True).str.join(","),
        "allocated_s": pl.max("allocated_s"),
        "record": pl.max("record"),
    }
    counts = rows.sort("start").group_by("run", maintain_order=True).agg(**figures)
    counts = counts.join(each_gpu.group_by("run").agg(pl.sum("had_s")), on="run", how="left", maintain_order="left")
    whole_s = pl.max_horizontal("held_s", "had_s", "allocated_s")
    return pl.concat([merged(rows, ["run"]), counts], how="horizontal").select(
        *("run", "record"),
        *("job_id", "job_id_raw", "restart", "user", "sources", "start", "end", "nodes", "gpus", "gpu_model"),
        (pl.col("gpu_s") * whole_s / pl.col("held_s") / HOUR).alias("gpu_hours"),
        (100 * pl.col("measured_s") / whole_s).round(1).alias("measured_pct"),
        (100 * pl.col("shared_s") / pl.col("held_s")).round(1).alias("shared_pct"),
        (100 * pl.col("idle_s") / pl.col("measured_s")).round(1).alias("idle_pct"),
        pl.col(METRICS).cast(pl.Float64).round(2),
        *("memory_peak_mib", "gpu_memory_total_mib"),
        (pl.col("energy_j") / 3.6e6).alias("energy_kwh"),
        *("cpu_time_s", "host_memory_peak_mib"),
    )


def under_one_name(rows: pl.DataFrame) -> pl.DataFrame:
    """Drops rows that repeat a GPU's time under another name for its node. Those that match a `record` stay."""
    gpus = rows.group_by("gpu_uuid").agg(pl.col("node").n_unique()).drop_nulls().filter(pl.col("node") > 1)
    if gpus.is_empty():
        return rows
    rows = rows.with_row_index("row")
    named = rows.join(gpus, on="gpu_uuid", how="semi").sort(pl.col("record").is_null(), "node")
    named = named.select("row", "gpu_uuid", "node", "start", "end", day=pl.col("start").dt.date()).with_row_index(
        "place"
    )
    pairs = named.join(named, on=["gpu_uuid", "day"], suffix=" other")
    common = pl.min_horizontal("end", "end other") - pl.max_horizontal("start", "start other")
    is_repeat = (pl.col("node") != pl.col("node other")) & (pl.col("place") > pl.col("place other"))
    repeats = pairs.filter(is_repeat, 2 * common > pl.col("end") - pl.col("start"))
    return rows.join(repeats, on="row", how="anti", maintain_order="left").drop("row")


def each_second_once(rows: pl.DataFrame) -> pl.DataFrame:
    """Drops rows that could count time twice. Sources add up, because an import skips GPU time that is stored. It
    cannot do so for host rows or GPUs without a UUID, so for those only the node's best source is kept."""
    rows = rows.with_columns(rank=pl.col("source").replace_strict(SOURCES, range(len(SOURCES)), default=len(SOURCES)))
    is_host = pl.col("gpu_uuid").is_null()
    is_best = pl.col("rank") == pl.min("rank").over("run", "node", is_host)
    may_repeat = (is_host | pl.col("gpu_uuid").str.contains("/")).any().over("run", "node", is_host)
    return rows.filter(is_best | ~may_repeat)


def with_runs(rows: pl.DataFrame, jobs: pl.DataFrame, others: pl.DataFrame | None = None) -> pl.DataFrame:
    """Adds `run`, a label shared by the rows of one run. A matching Slurm record decides a row's run and names, and
    `record` is its row in `jobs`. Without one, runs differ in id, user or restart count, or lie over a day apart.
    `is_disputed` marks rows that match no record although one has their id and time. Rows of `others` are dropped."""
    known = pl.selectors.by_name(*_KNOWN_BY, "cluster", require_all=False)
    runs = _runs(rows.select(known), jobs, others)
    return stacked([rows.drop(runs.columns, strict=False)], runs["row"]).hstack(runs.drop("row"))


def _runs(rows: pl.DataFrame, jobs: pl.DataFrame, others: pl.DataFrame | None) -> pl.DataFrame:
    """The columns that `with_runs` adds, sorted by `start`. `row` is each one's index in `rows`."""
    matches = match_records(rows, jobs, others).with_columns(is_disputed=pl.col("record").is_null())
    rows = rows.with_row_index("row").join(matches, on="row", how="left").sort("start", "row")
    rows = rows.filter((pl.col("record") < jobs.height).fill_null(True))
    records = jobs.select("job_id", "job_id_raw", "user", "start", "end", gpu_s=pl.col("gpus") * pl.col("run_s"))
    rows = rows.hstack(stacked([records], rows["record"]).rename(lambda name: f"slurm_{name}"))
    rows = rows.with_columns(own_id=OWN_ID, owner=telling_user(pl.col("user")))
    for within in (["own_id", "node"], ["own_id"]):
        rows = rows.with_columns(_filled("owner").over(within))
    job = ("own_id", "owner")
    apart = (pl.col("start") - pl.col("end").cum_max().shift()).over(job) > pl.duration(seconds=DAY)
    rows = rows.with_columns(_filled("restart").over(job), apart=apart)
    episode = pl.col("apart").fill_null(False).cum_sum().over(job)
    label = pl.format("{} {} {} {}", "own_id", pl.col("owner").fill_null(""), pl.col("restart").fill_null(0), episode)
    return rows.select(
        *("row", "restart", "record"),
        pl.col("is_disputed").fill_null(False),
        run=pl.coalesce(pl.col("record").cast(pl.String), label),
        job_id=pl.coalesce("slurm_job_id", "job_id", "job_id_raw"),
        job_id_raw=pl.coalesce("slurm_job_id_raw", "job_id_raw"),
        user=pl.coalesce("slurm_user", "user"),
        allocated_s="slurm_gpu_s",
        run_start="slurm_start",
        run_end="slurm_end",
    )


def _filled(name: str) -> pl.Expr:
    """Fills a column's nulls from adjacent rows, since a node learns some facts only after a run's first moments."""
    return pl.col(name).fill_null(strategy="forward").fill_null(strategy="backward")
