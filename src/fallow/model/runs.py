"""Telling when two rows describe the same run, and merging them."""

import polars as pl

from fallow.model.jobs import RAN, SCHEMA, UNFINISHED, has

_SUBMITTED = pl.col("submit").is_not_null()


def merge_runs(jobs: pl.DataFrame) -> pl.DataFrame:
    """One row for each run. The most advanced record wins, and the others fill its gaps.

    Slurm's key is cluster, raw id and submit time. Exports often lack one of those, so the printed id also serves,
    an unnamed cluster matches a named one, and the start stands in for a missing submit time.
    """
    jobs = _merge_on(jobs, [pl.col("job_id"), pl.coalesce("submit", "start")], pl.lit(True))
    if has(jobs, "job_id_raw"):
        jobs = _merge_on(
            jobs, [pl.col("job_id_raw"), pl.col("submit")], pl.col("job_id_raw").is_not_null() & _SUBMITTED
        )
    if has(jobs, "submit") and jobs["submit"].has_nulls():
        jobs = _merge_on(jobs, [pl.col("job_id"), pl.col("start")], pl.col("start").is_not_null())
    return _without_stale_arrays(jobs)


def number_siblings(jobs: pl.DataFrame, *, always: bool) -> pl.DataFrame:
    """Mark the rows of an export that are different runs under one id and submit time, or that have no id.

    With `always`, rows that agree in everything are different runs too. Otherwise they are one run written twice.
    """
    finished_runs = pl.struct("start", "end").filter(pl.col("end").is_not_null()).n_unique()
    distinct = pl.lit(always) | pl.col("job_id").is_null()
    shares_id = distinct | (finished_runs.over("job_id", "submit") > 1)
    nth_alike = pl.int_range(pl.len()).over("job_id", "submit", "start", "end", "user")
    return jobs.with_columns(sibling=pl.when(distinct).then(nth_alike).when(shares_id).then(0))


def _merge_on(jobs: pl.DataFrame, key: list[pl.Expr], applies: pl.Expr) -> pl.DataFrame:
    fingerprint = jobs.select(key[0].hash(1) ^ key[1].hash(2)).to_series()
    if fingerprint.n_unique() == jobs.height:
        return jobs
    jobs = jobs.with_row_index("row").with_columns(repeated=applies & fingerprint.is_duplicated())
    shares_id = pl.col("sibling").is_not_null().any().over(key)
    identity = [
        *key,
        pl.col("cluster").fill_null(pl.col("cluster").drop_nulls().first().over(key)),
        pl.when(shares_id).then(pl.struct("start", "end", "user", pl.col("sibling").fill_null(0))),
    ]
    best_first = [
        UNFINISHED,
        ~RAN,
        pl.when(UNFINISHED).then(-pl.col("run_s")),
        pl.col("pending_tasks"),
        pl.sum_horizontal(pl.col(SCHEMA.names()).is_null()),
        # Of two equal records, a finished one stays as it is, and a live one follows the later source.
        pl.when(UNFINISHED).then(-pl.col("row").cast(pl.Int64)).otherwise("row"),
    ]
    merged = (
        jobs.filter("repeated")
        .with_columns(identity=pl.struct(part.alias(f"part{nth}") for nth, part in enumerate(identity)))
        .sort(best_first)
        .group_by("identity")
        .agg(
            pl.col("row").min(),
            pl.col("pending_tasks").first(),
            *(pl.col(name).drop_nulls().first() for name in SCHEMA if name != "pending_tasks"),
        )
    )
    kept = ["row", *SCHEMA]
    return pl.concat([jobs.filter(~pl.col("repeated")).select(kept), merged.select(kept)]).sort("row").drop("row")


def _without_stale_arrays(jobs: pl.DataFrame) -> pl.DataFrame:
    """A row such as `36_[1-100]` is out of date once its first task has a row of its own."""
    if not has(jobs, "pending_tasks"):
        return jobs
    arrays = jobs.with_row_index("row").filter(pl.col("pending_tasks").is_not_null())
    first_tasks = arrays.select("row", "submit", pl.col("job_id").str.replace(r"^(\d+_)\[(\d+).*", "${1}${2}"))
    own_rows = jobs.filter(pl.col("pending_tasks").is_null()).select("job_id", "submit")
    stale = first_tasks.join(own_rows, on=["job_id", "submit"], how="semi")["row"]
    return jobs.with_row_index("row").filter(~pl.col("row").is_in(stale.implode())).drop("row")
