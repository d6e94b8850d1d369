"""Telling when two rows describe the same run, and merging them."""

import polars as pl

from fallow.model.jobs.compact import stacked
from fallow.model.jobs.table import BEGAN, INTERRUPTED, RAN, SCHEMA, STOPPED, UNFINISHED, has
from fallow.model.units import HOUR

TWIN_COLUMNS = ("job_id", "submit", "start", "end", "run_s")
_OWNER_IF_NO_ID = pl.when(pl.col("job_id").is_null()).then("user")
_SAME_SUBMISSION = (pl.col("job_id"), pl.col("submit"), _OWNER_IF_NO_ID)
# How many rows are further along: started ones of a waiting row's submission, or ended ones of a running row's start.
_AHEAD = (
    pl.when(pl.col("start").is_null())
    .then((pl.col("start").is_not_null() | ~UNFINISHED).sum().over(*_SAME_SUBMISSION))
    .otherwise((~UNFINISHED).sum().over(*_SAME_SUBMISSION, "start"))
)


def merge_runs(jobs: pl.DataFrame) -> pl.DataFrame:
    """One row for each run. The most advanced record wins, and the others fill its gaps.

    Slurm's key is cluster, raw id and submit time. Saved logs often lack one of those, so the printed id also serves,
    an unnamed cluster matches a named one, and the start stands in for a missing submit time.
    """
    job_id, raw, submit, start = (pl.col(name) for name in ("job_id", "job_id_raw", "submit", "start"))
    jobs = _merge_on(jobs, [job_id, pl.coalesce(submit, start)], pl.lit(True))
    if has(jobs, "job_id_raw"):
        jobs = _merge_on(jobs, [raw, submit], raw.is_not_null() & submit.is_not_null())
    if has(jobs, "submit") and jobs["submit"].has_nulls():
        jobs = _merge_on(jobs, [job_id, start], start.is_not_null() & submit.is_null().any().over(job_id, start))
    return _without_stale_arrays(_without_overtaken_exports(jobs))


def number_siblings(jobs: pl.DataFrame, *, alike_rows_differ: bool) -> pl.DataFrame:
    """Adds `sibling` to an export's rows, where re-runs and array tasks may share an id and a submit time.

    Such runs differ in start or end. Rows that match in those too are duplicates, unless `alike_rows_differ` or they
    have no id; then `sibling` numbers them. An unfinished row is numbered after the rows that are further along, so
    it can be dropped as out of date once a later export has more of them.
    """
    if not (alike_rows_differ or jobs["job_id"].has_nulls()):
        return jobs.with_columns(sibling=pl.lit(0, pl.Int64))
    nth = pl.int_range(pl.len()).over(*_SAME_SUBMISSION, "start", "end") + pl.when(UNFINISHED).then(_AHEAD).otherwise(0)
    return jobs.with_columns(sibling=pl.when(pl.col("job_id").is_null() | alike_rows_differ).then(nth).otherwise(0))


def shifted_twins(jobs: pl.DataFrame) -> pl.Series:
    """The rows that repeat a finished run some hours apart, as happens when a source is read in the wrong time zone."""
    runs = jobs.select(TWIN_COLUMNS).with_row_index("row")
    runs = runs.filter(pl.col("job_id").is_not_null(), pl.col("end").is_not_null(), pl.col("run_s") > 0)
    runs = runs.filter(pl.col("job_id").hash().is_duplicated())
    start = pl.col("start").dt.epoch("s")
    runs = runs.select("row", "job_id", "run_s", start, shift=start - pl.coalesce("submit", "start").dt.epoch("s"))
    pairs = runs.filter(pl.struct("job_id", "run_s", "shift").is_duplicated()).group_by("job_id", "run_s", "shift")
    apart = pl.col("apart")
    twins = pairs.agg(pl.max("row"), apart=pl.max("start") - pl.min("start"))
    rows = twins.filter(apart > 0, apart % 900 == 0, apart <= 26 * HOUR)["row"]
    return rows if len(rows) >= 3 else rows.clear()


def with_reruns(jobs: pl.DataFrame) -> pl.DataFrame:
    """Adds `is_rerun`, for a run that follows another of the same job, and `was_rerun`, for the run that it follows."""
    runs = jobs.select("job_id", "user", "cluster", "submit", "start", "end", "state", "sibling").with_row_index("row")
    runs = runs.filter(pl.col("job_id").hash().is_duplicated(), pl.col("job_id").is_not_null())
    runs = runs.sort("job_id", "cluster", "submit", "start", nulls_last=True)
    ended = pl.col("end").shift()
    follows = pl.all_horizontal(
        *(pl.col(name).eq_missing(pl.col(name).shift()) for name in ("job_id", "user")),
        (pl.col("cluster") == pl.col("cluster").shift()).fill_null(True),
        pl.coalesce("start", ended) >= ended,
        # A requeue sets the submit time. An id that comes round again does so much later.
        pl.coalesce("submit", "start") - ended <= pl.duration(days=1),
        # In other exports than Slurm's own, an array's tasks may share an id.
        pl.col("sibling").is_null() | INTERRUPTED.shift(),
    ).fill_null(False)
    marks = {"is_rerun": follows, "was_rerun": follows.shift(-1, fill_value=False)}
    nothing = pl.repeat(False, jobs.height, eager=True)
    return jobs.with_columns(
        nothing.clone().scatter(runs.filter(mark)["row"], True).alias(name) for name, mark in marks.items()
    )


def _merge_on(jobs: pl.DataFrame, key: list[pl.Expr], applies: pl.Expr) -> pl.DataFrame:
    fingerprint = jobs.select(key[0].hash(1) ^ key[1].hash(2)).to_series()
    if fingerprint.n_unique() == jobs.height:
        return jobs
    jobs = jobs.with_row_index("row").with_columns(repeated=applies & fingerprint.is_duplicated())
    only_exports = pl.col("sibling").is_not_null().all().over(key)
    identity = [
        *key,
        pl.col("cluster").fill_null(pl.col("cluster").drop_nulls().first().over(key)),
        pl.when(only_exports).then(pl.struct("start", "end", "sibling", _OWNER_IF_NO_ID)),
        pl.when(~only_exports).then("episode"),
        # In a federation, the clusters that did not get the job keep a record of it too.
        (pl.col("state") == "REVOKED").fill_null(False) & pl.col("cluster").is_null(),
    ]
    best_first = [
        UNFINISHED,
        ~RAN,
        pl.when(UNFINISHED).then(-pl.col("run_s")),
        pl.col("pending_tasks"),
        pl.sum_horizontal(pl.col(SCHEMA.names()).is_null()),
        # On a tie, a finished run keeps its first record, and an unfinished run takes the later one.
        pl.when(UNFINISHED).then(-pl.col("row").cast(pl.Int64)).otherwise("row"),
    ]
    in_pieces = pl.min("start") < pl.max("start")
    merged = (
        _with_episodes(jobs.filter("repeated"), key)
        .with_columns(identity=pl.struct(part.alias(f"part{nth}") for nth, part in enumerate(identity)))
        .sort(best_first)
        .group_by("identity")
        .agg(
            pl.col("row").min(),
            pl.col("pending_tasks").first(),
            *(_best(name) for name in SCHEMA if name not in ("pending_tasks", "start", "end", "run_s")),
            pl.min("start"),
            end=pl.when(in_pieces).then(pl.max("end")).otherwise(_best("end")),
            run_s=pl.when(in_pieces).then(STOPPED.max() - BEGAN.min()).otherwise(_best("run_s")),
        )
    )
    # A single gather, so that the table is copied only once.
    alone = jobs["row"].filter(~jobs["repeated"])
    places = pl.concat([alone, pl.int_range(merged.height, dtype=pl.UInt32, eager=True) + jobs.height])
    order = pl.concat([alone, merged["row"]]).arg_sort()
    return stacked([jobs.select(SCHEMA.names()), merged.select(SCHEMA.names())], places.gather(order))


def _best(name: str) -> pl.Expr:
    return pl.col(name).drop_nulls().first()


def _with_episodes(rows: pl.DataFrame, key: list[pl.Expr]) -> pl.DataFrame:
    """Adds `episode`, which numbers the separate runs that share a key. Rows that never started join the last.

    `sacct -T` cuts a run at the edges of the period, so pieces that touch are one run. Rows further apart are re-runs.
    """
    start = pl.col("start").dt.epoch("s")
    reached = pl.max_horizontal(start, STOPPED, pl.col("end").dt.epoch("s")).cum_max().shift()
    return rows.sort("start", nulls_last=True).with_columns(
        episode=(start > reached + 1).fill_null(False).cum_sum().over(key)
    )


def _without_overtaken_exports(jobs: pl.DataFrame) -> pl.DataFrame:
    open_export = UNFINISHED & pl.col("sibling").is_not_null()
    if not has(jobs, "sibling") or not jobs.select(open_export.any()).item():
        return jobs
    return jobs.filter(~(open_export & (pl.col("sibling") < _AHEAD)))


def _without_stale_arrays(jobs: pl.DataFrame) -> pl.DataFrame:
    """Drops a pending array's row, such as `36_[1-100]`, once its first task has a row of its own."""
    if not has(jobs, "pending_tasks"):
        return jobs
    arrays = jobs.with_row_index("row").filter(pl.col("pending_tasks").is_not_null(), UNFINISHED)
    first_tasks = arrays.select("row", "submit", pl.col("job_id").str.replace(r"^(\d+_)\[(\d+).*", "${1}${2}"))
    own_rows = jobs.filter(pl.col("pending_tasks").is_null()).select("job_id", "submit")
    started = first_tasks.join(own_rows, on=["job_id", "submit"], how="semi")
    # Changing an array's throttle changes the row's id, so only the last such row is kept.
    renamed = first_tasks.filter(~pl.struct("job_id", "submit").is_last_distinct())
    stale = pl.concat([started["row"], renamed["row"]])
    return jobs.with_row_index("row").filter(~pl.col("row").is_in(stale.implode())).drop("row")
