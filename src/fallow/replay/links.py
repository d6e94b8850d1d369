"""Arrays, their throttles and dependencies: what made a job eligible when it did, so that a replay can do the same."""

import re
from collections.abc import Iterator

import polars as pl

from fallow.model.jobs.table import has
from fallow.model.units import MINUTE

c = pl.col
DEPENDENCIES = pl.Schema({"job": pl.UInt32(), "condition": pl.UInt32(), "waits": pl.Boolean()})
# Slurm notices within this long that a job has ended. A job that became eligible later waited for something else.
_NOTICED_S = 5 * MINUTE
_EXPLAINED_SHARE = 0.8
_AFTER_END = re.compile(r"(?:after(?:any|ok|notok):)?([0-9_:]+)")


def with_arrays(jobs: pl.DataFrame) -> pl.DataFrame:
    """Adds `array`, which numbers the arrays of several tasks, `task`, `throttle` and `queued_s`.

    A task is `queued_s` when it would have been eligible but for its throttle.
    """
    parts = c("job_id").str.splitn("_", 2).struct
    tasks = jobs.with_row_index("row").filter(c("job_id").str.contains(r"^[0-9]+_[\[0-9]"))
    tasks = tasks.select(
        *("row", "arrival_s", "began", "finished_s", "submit_s"),
        id=parts[0],
        task=parts[1].str.extract("([0-9]+)").cast(pl.Int64, strict=False),
        stated=pl.coalesce("array_throttle", parts[1].str.extract("%([0-9]+)").cast(pl.Int64, strict=False)),
    )
    tasks = tasks.filter(pl.len().over("id", "submit_s") > 1).with_columns(array=pl.min("row").over("id", "submit_s"))
    tasks = tasks.join(_throttles(tasks), on="array", how="left").select(
        "row",
        "task",
        "throttle",
        array=c("array").rank("dense").cast(pl.Int32) - 1,
        queued_s=pl.when(c("throttle") > 0).then(pl.min("arrival_s").over("array")),
    )
    jobs = jobs.with_row_index("row").join(tasks, on="row", how="left", maintain_order="left")
    return jobs.drop("row").with_columns(queued_s=pl.coalesce("queued_s", "arrival_s"))


def dependencies_of(jobs: pl.DataFrame) -> pl.DataFrame:
    """A row of DEPENDENCIES for each job that `waits` for a condition, and for each whose end is part of one.

    A dependency counts only if the record bears it out: the job became eligible as the last of its parents ended.
    """
    if not has(jobs, "dependency"):
        return pl.DataFrame(schema=DEPENDENCIES)
    ran = jobs.drop_nulls("job").with_columns(base=c("job_id").str.extract("^([0-9]+)"))
    named = [(text, target) for text in ran["dependency"].drop_nulls().unique() for target in _targets(text)]
    targets = pl.DataFrame(named, {"dependency": pl.String, "target": pl.String}, orient="row")
    # A parent's id is lower than its child's, which also rules out cycles.
    is_older = c("target").str.extract("^([0-9]+)").cast(pl.Float64) < c("base").cast(pl.Float64)
    children = (
        ran.select("job", "base", "dependency", "submit_s", "queued_s").join(targets, on="dependency").filter(is_older)
    )
    parents = pl.concat(ran.select("job", "finished_s", target=name) for name in ("job_id", "base")).unique()
    parents = parents.join(children, on="target", how="semi")
    children = children.join(parents.group_by("target").agg(pl.max("finished_s")), on="target")
    late_s = c("queued_s") - pl.max_horizontal(pl.max("finished_s").over("job"), "submit_s")
    children = children.filter(late_s.is_between(-MINUTE, _NOTICED_S))
    both = pl.concat(
        [
            children.select("job", "target", waits=True),
            parents.join(children, on="target", how="semi").select("job", "target", waits=False),
        ]
    )
    return both.select("job", condition=c("target").rank("dense") - 1, waits="waits").unique().cast(DEPENDENCIES)


def _targets(dependency: str) -> Iterator[str]:
    """The jobs and tasks whose ends the job waits for. Nothing if it also waits for something else, or for any one."""
    found = [_AFTER_END.fullmatch(part) for part in dependency.replace("_*", "").split(",")]
    if all(found):
        yield from (target for part in found if part for target in part[1].split(":") if target)


def _throttles(tasks: pl.DataFrame) -> pl.DataFrame:
    """Each array's `throttle`: the stated one if the record keeps to it, else the peak if ends released the tasks."""
    ran = tasks.drop_nulls("began")
    steps = pl.concat(ran.select("array", time=name, step=step) for name, step in (("began", 1), ("finished_s", -1)))
    peaks = (
        steps.sort("array", "time", "step").with_columns(c("step").cum_sum()).group_by("array").agg(peak=pl.max("step"))
    )
    releases = tasks.select("array", "arrival_s").unique().filter(c("arrival_s") > pl.min("arrival_s").over("array"))
    releases = releases.sort("arrival_s").join_asof(
        ran.select("array", "finished_s").sort("finished_s"),
        left_on="arrival_s",
        right_on="finished_s",
        by="array",
        tolerance=_NOTICED_S,
        check_sortedness=False,
    )
    explained = releases.group_by("array").agg(explained=c("finished_s").is_not_null().mean())
    arrays = (
        tasks.group_by("array").agg(pl.max("stated")).join(peaks, on="array").join(explained, on="array", how="left")
    )
    inferred = pl.when(c("explained") >= _EXPLAINED_SHARE).then(c("peak").clip(lower_bound=1))
    return arrays.select("array", throttle=pl.when(c("stated") >= c("peak")).then("stated").otherwise(inferred))
