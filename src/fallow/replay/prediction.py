"""Run times, predicted from what is known at submission.

The submit module reads a table that is refreshed at intervals. `table_at` makes that table, and `predict` gives what
the module would have answered for each job of a log. Both rest on `recall`, so what is scored is what is deployed.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.model.jobs.table import RAN, STOPPED, SUBMITTED, UNFINISHED
from fallow.model.steps import Floats
from fallow.model.units import DAY, HOUR, MINUTE
from fallow.replay.demands import distinct_rows
from fallow.replay.requests import asked_for

REFRESH_S = HOUR
MEMORY_S = 30 * DAY
# The run time that Slurm's backfill assumes for a job without a limit.
UNLIMITED_S = 365 * DAY
PREDICTORS = ("limit", "last-two", "learned")
KEYS = ("user", "name", "minutes", "request")
# Groups of similar jobs, broadest first. Each pulls the estimate towards the share of their limits that its jobs used.
LEVELS = (("minutes",), ("user",), ("user", "minutes"), ("user", "name", "minutes"), KEYS)
# A job that timed out needed more than its limit. It counts as twice that.
_TIMED_OUT_FACTOR = 2
_RECENT, _FADING, _DOUBT = 12, 0.7, 0.5
_DECIMALS = 4


def requested(column: str, tres: str) -> pl.Expr:
    """What the job asked for, which is all that the submit module sees. Slurm may round that up."""
    return pl.coalesce(asked_for(tres), column, 0)


def features(jobs: pl.DataFrame) -> pl.DataFrame:
    """For each job: its KEYS, when it was `submitted`, and if it has ended, when and after how long."""
    gpus, cpus = pl.col("gpus").fill_null(0), requested("cpus", "cpu")
    limit = pl.col("time_limit_s").fill_null(UNLIMITED_S)
    timed_out = (pl.col("run_s") >= limit) | ((pl.col("state") == "TIMEOUT") & (limit < UNLIMITED_S))
    interrupted = pl.col("state").is_in(["PREEMPTED", "REQUEUED", "NODE_FAIL"]).fill_null(False)
    return jobs.select(
        user=pl.col("user").fill_null(""),
        # Jobs of one series differ by a number in their names.
        name=pl.col("name").fill_null("").str.replace_all("[0-9]+", "#"),
        minutes=(limit / MINUTE).ceil().cast(pl.Int64).cast(pl.String),
        request=pl.when(gpus > 0).then(pl.format("{} gpus", gpus)).otherwise(pl.format("{} cpus", cpus)),
        limit=limit,
        # The module sees a job once, however often it is requeued.
        submitted=pl.when(interrupted.any().over("job_id", "user") & pl.col("job_id").is_not_null())
        .then(SUBMITTED.min().over("job_id", "user"))
        .otherwise(SUBMITTED),
        ended=pl.when(RAN & ~UNFINISHED & ~interrupted).then(pl.coalesce(pl.col("end").dt.epoch("s"), STOPPED)),
        needed=pl.when(timed_out).then(_TIMED_OUT_FACTOR * limit).otherwise("run_s").clip(lower_bound=1),
    )


def predict(jobs: pl.DataFrame, refresh_s: int = REFRESH_S) -> pl.DataFrame:
    """Each job's run time by each of PREDICTORS, from the jobs that had ended by the last refresh before it."""
    known = features(jobs)
    asked = known.with_columns(moment=pl.col("submitted").fill_null(0) // refresh_s * refresh_s)
    estimate = np.zeros(jobs.height)
    for level in LEVELS:
        share, pull = _learned(known, asked, level)
        estimate += pull * (share - estimate)
    limit = pl.col("limit")
    learned = (limit * pl.Series(np.exp(np.minimum(estimate, 0))) + 0.5).floor()
    last_two = pl.lit(pl.Series(_last_two(known, asked)).fill_nan(None)).clip(upper_bound=limit)
    return known.select(
        pl.coalesce(seconds, limit).clip(lower_bound=1).cast(pl.Int64).alias(name)
        for name, seconds in zip(PREDICTORS, (limit, last_two, learned), strict=True)
    )


def table_at(jobs: pl.DataFrame, moment: int) -> Iterator[tuple[str, tuple[str, ...], float, float]]:
    """(level, key, value, pull) for all that is known at `moment`. Level 0 is the mean of the user's last two runs."""
    known = features(jobs).filter(pl.col("ended").is_between(moment - MEMORY_S, moment))
    for number, level in enumerate((("user",), *LEVELS)):
        asked = known.select(level).drop_nulls().unique().sort(level).with_columns(moment=pl.lit(moment, pl.Int64))
        values, pulls = _learned(known, asked, level) if number else (_last_two(known, asked), np.ones(asked.height))
        for key, value, pull in zip(asked.select(level).iter_rows(), values, pulls, strict=True):
            if pull and not np.isnan(value):
                yield str(number), key, float(value), float(pull)


def _learned(known: pl.DataFrame, asked: pl.DataFrame, level: tuple[str, ...]) -> tuple[Floats, Floats]:
    """The mean logarithm of the share of the limit that recent jobs used, and how far to trust it, from 0 to 1."""
    total, weight = np.zeros((2, asked.height))
    for age, (values, found) in enumerate(recall(known, asked, level, (pl.col("needed") / pl.col("limit")).log())):
        total += _FADING**age * values * found
        weight += _FADING**age * found
        if age + 1 == _RECENT:
            break
    return (total / np.maximum(weight, 1)).round(_DECIMALS), (weight / (weight + _DOUBT)).round(_DECIMALS)


def _last_two(known: pl.DataFrame, asked: pl.DataFrame) -> Floats:
    recalled = recall(known, asked, ("user",), pl.col("needed").cast(pl.Float64))
    (last, _), (earlier, found) = next(recalled), next(recalled)
    return np.where(found, (last + earlier) // 2, np.nan)


def last_runs(
    known: pl.DataFrame, asked: pl.DataFrame, series: tuple[str, ...], usable: pl.Expr, most: int
) -> NDArray[np.intp]:
    """For each row of `asked`, the `usable` rows of `known` with its series' last runs, latest first, then -1."""
    row = pl.when(usable).then(pl.int_range(pl.len())).cast(pl.Float64)
    recalled = islice(recall(known, asked, series, row), most)
    return np.array([np.where(found, rows, -1) for rows, found in recalled], np.intp)


def recall(
    known: pl.DataFrame, asked: pl.DataFrame, level: tuple[str, ...], value: pl.Expr
) -> Iterator[tuple[Floats, NDArray[np.bool_]]]:
    """Yield, for each row of `asked`, the value of the latest job with its key that had ended by its `moment`, and
    whether there is one within MEMORY_S. Then yield the same for the job before that, and so on.
    """
    ended = known.select(*level, "ended", "submitted", value=value).drop_nulls([*level, "ended", "value"])
    ended = ended.filter(pl.col("value").is_finite())
    _, keys = distinct_rows(pl.concat([ended.select(level), asked.select(level)]))
    ended = ended.with_columns(key=keys[: ended.height]).sort("key", "ended", "submitted", "value")
    key, moment = keys[ended.height :], asked["moment"].to_numpy()
    # One sortable number for each job: its key in the high bits, and its end in the low.
    stamps = (ended["key"].to_numpy() << 38) + ended["ended"].to_numpy()
    at = np.searchsorted(stamps, (key << 38) + moment, side="right")
    first = np.searchsorted(stamps, (key << 38) + moment - MEMORY_S)
    values = np.append(0.0, ended["value"].to_numpy())
    while True:
        yield values[at], at > first
        at = np.maximum(at - 1, 0)
