"""Helpers for the changes that alter the jobs, the hardware or the site's records."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.units import HOUR
from fallow.replay.links import DEPENDENCIES
from fallow.replay.prediction import PREDICTORS
from fallow.replay.scenario import Scenario
from fallow.replay.slurm.associations import association_tree
from fallow.replay.slurm.classes import with_classes
from fallow.replay.slurm.limits import site_limits
from fallow.slurm.site import Site

c = pl.col
# A job's own row, unless it keeps its recorded start.
MAY_CHANGE = c("job").is_not_null() & ~c("resumes")
# Above the number of any job in the log, even one that a shorter scenario leaves out.
_FIRST_NEW_JOB = 2**28


def rebuilt(scenario: Scenario, site: Site | None = None, cluster: Cluster | None = None) -> Scenario:
    """The scenario with all that follows from its jobs, `site` and `cluster` worked out again."""
    site = site or scenario.site
    jobs, tree = association_tree(scenario.jobs.drop("leaf"), site, scenario.usage)
    jobs, classes = with_classes(jobs)
    jobs, limits, accrual = site_limits(jobs, [site], scenario.usage)
    changed = replace(scenario.with_jobs(jobs), site=site, tree=tree, classes=classes, limits=limits, accrual=accrual)
    return changed.on(cluster or scenario.cluster)


def without(scenario: Scenario, unfit: pl.Expr) -> Scenario:
    """Drops the rows that are `unfit`. A job whose own row goes loses its other partitions' rows too."""
    marks = scenario.jobs.select(unfit.fill_null(False)).to_series()
    if not marks.any():
        return scenario
    gone = scenario.jobs.filter(marks, c("job").is_not_null())["entry_of"]
    return scenario.with_jobs(scenario.jobs.filter(~marks, ~c("entry_of").is_in(gone.implode())))


def with_more_entries(scenario: Scenario, copies: Sequence[pl.DataFrame]) -> Scenario:
    """Adds edited copies of jobs' own rows as further places in which those jobs queue."""
    jobs = scenario.jobs if "is_new_entry" in scenario.jobs.columns else scenario.jobs.with_columns(is_new_entry=False)
    blank = {column: pl.lit(None, jobs.schema[column]) for column in ("job", "recorded_wait_s")}
    added = (
        rows.with_columns(**blank, counted=False, chosen=False, selected=False, is_new_entry=True).select(jobs.columns)
        for rows in copies
    )
    order = jobs.select("entry_of").unique(maintain_order=True).with_row_index("place")
    rows = pl.concat([jobs, *added]).join(order, on="entry_of", maintain_order="left")
    return scenario.with_jobs(rows.sort("place", maintain_order=True).drop("place"))


def hours_of(jobs: pl.DataFrame, amount_s: pl.Expr) -> float:
    return float(jobs.select(amount_s.filter("counted").sum()).item()) / HOUR


def count_of(jobs: pl.DataFrame) -> int:
    return int(jobs.select((c("counted") & c("is_first")).sum()).item())


def new_numbers(jobs: pl.DataFrame, nth: pl.Expr) -> dict[str, pl.Expr]:
    """`job` and `entry_of` for the `nth` job that is added to these."""
    job, entry = jobs.select(pl.max("job", "entry_of").fill_null(0) + 1).row(0)
    return {"job": (nth + max(job, _FIRST_NEW_JOB)).cast(pl.UInt32), "entry_of": (nth + entry).cast(pl.UInt32)}


def in_pieces(scenario: Scenario, pieces: pl.DataFrame) -> Scenario:
    """Runs each job of `pieces`, which are in order of `entry_of` and `nth`, as a chain of jobs.

    A piece's other columns replace the job's own, unless null. Every piece is `part_of` the job, whose results add up
    their waits and keep its `own_size`.
    """
    jobs, pieces = scenario.jobs, pieces.with_columns(c("nth").cast(pl.Int64))
    if "part_of" not in jobs.columns:
        jobs = jobs.with_columns(part_of="job", own_size="size")
    replaced = [name for name in pieces.columns if name not in ("entry_of", "nth")]

    def joined(which: pl.DataFrame, how: Literal["left", "inner"]) -> pl.DataFrame:
        rows = jobs.join(which, on="entry_of", how=how, maintain_order="left")
        rows = rows.with_columns(
            pl.coalesce(f"{name}_right", name).cast(jobs.schema[name]).alias(name) for name in replaced
        )
        return rows.with_columns(c(name).clip(upper_bound="limit_s") for name in PREDICTORS if name in jobs.columns)

    later = pieces.filter(c("nth") > 0).with_row_index("added")
    numbers = new_numbers(jobs, c("added"))
    more = joined(later, "inner").sort("added", maintain_order=True)
    more = more.with_columns(
        pl.lit(None, jobs.schema["array"]).alias("array"),
        pl.lit(None, pl.Int64).alias("recorded_wait_s"),
        whole="job",
        job=pl.when(c("job").is_not_null()).then(numbers["job"]),
        entry_of=numbers["entry_of"],
        queued_s="submit_s",
        depends=True,
        is_first=False,
    )
    rows = pl.concat([joined(pieces.filter(nth=0), "left").select(jobs.columns), more.select(jobs.columns)])
    links = _chained(scenario.workload.dependencies, more.drop_nulls("job"))
    rows = rows.sort("enters_s", maintain_order=True) if more.height else rows
    return replace(scenario, workload=replace(scenario.workload, jobs=rows, dependencies=links))


def _chained(links: pl.DataFrame, pieces: pl.DataFrame) -> pl.DataFrame:
    """Each piece waits for the one before, and whatever waited for the `whole` job now waits for the piece too."""
    condition = c("added") + links.select(pl.max("condition").fill_null(0) + 1).item()
    previous = pl.when(nth=1).then("whole").otherwise(c("job") - 1)
    inherited = links.filter(~c("waits")).rename({"job": "whole"}).join(pieces.select("whole", "job"), on="whole")
    parts = (
        links,
        pieces.select("job", condition=condition, waits=True),
        pieces.select(job=previous, condition=condition, waits=False),
        inherited.select(DEPENDENCIES.names()),
    )
    return pl.concat(part.cast(DEPENDENCIES) for part in parts)


def chosen_users(scenario: Scenario, pct: float) -> pl.Expr:
    """Whether a job's user is among `pct` of the users, taken evenly from heavy to light. Each seed takes others."""
    users = scenario.jobs.group_by("user").agg(held=(c("size") * c("run_s")).sum().round())
    users = users.sort("held", "user", descending=True, nulls_last=True)
    # Steps of the golden ratio spread a few seeds evenly.
    place = pl.int_range(pl.len()) * pct / 100 + (0.5 + 0.618034 * scenario.seed) % 1
    chosen = users.filter((place + pct / 100).floor() > place.floor())["user"]
    return c("user").is_in(chosen.implode(), nulls_equal=True)
