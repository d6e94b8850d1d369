"""What a change does to the jobs themselves: hours freed and lost, and jobs ended, resized, split or moved."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass

import polars as pl

from fallow.model.jobs.coverage import Span
from fallow.model.units import HOUR
from fallow.replay.changes.preemptible_tier import TIER

c = pl.col


@dataclass(frozen=True)
class JobChanges:
    """docs/output.md describes each field. Hours are of the main resource, and counts are means of several replays."""

    freed_hours: float = 0
    lost_hours: float = 0
    gained_hours: float = 0
    preemptible_hours: float = 0
    ended_jobs: float = 0
    woken_jobs: float = 0
    resized_jobs: float = 0
    undersized_jobs: float = 0
    shortened_jobs: float = 0
    split_jobs: float = 0
    moved_jobs: float = 0
    longest_run_s: float = 0

    def beyond(self, other: "JobChanges") -> "JobChanges":
        return JobChanges(*(max(0, own - theirs) for own, theirs in zip(astuple(self), astuple(other), strict=True)))


def tally_of(runs: pl.DataFrame, arrivals: Span, before_replay: Mapping[str, float]) -> dict[str, float]:
    """Adds what only the replay tells. A backlog's runs count if they lie within the span of the `arrivals`."""
    hours, is_done = c("size") * c("run_s") / HOUR, ~c("preempted")
    is_backlog = pl.lit(False)
    if "is_backlog" in runs.columns:
        is_backlog = c("is_backlog") & (c("start_s") >= arrivals[0]) & (c("end_s") <= arrivals[1])
    figures = {
        "longest_run_s": c("run_s").filter("counted").max(),
        "gained_hours": hours.filter(is_backlog & is_done).sum(),
        "lost_hours": hours.filter(is_backlog & ~is_done).sum(),
        "preemptible_hours": hours.filter((is_backlog | c("counted")) & is_done & (c("qos") == TIER)).sum(),
    }
    if "is_new_entry" in runs.columns:
        figures["moved_jobs"] = (c("counted") & c("is_first") & c("is_new_entry")).sum()
    if "gpu_s" in runs.columns:
        figures["lost_hours"] += c("gpu_s").filter(c("counted") & c("is_rerun")).sum() / HOUR
    found = runs.select(**figures).row(0, named=True)
    return {**before_replay} | {name: before_replay.get(name, 0) + (value or 0) for name, value in found.items()}


def as_whole_jobs(runs: pl.DataFrame) -> pl.DataFrame:
    """The counted runs, with each later piece of a job added to its first: splitting a job must not cut its wait."""
    columns = "user", "run_s", "wait_s", "arrival_s", "qos", "partition", "preempted", "is_first", "suspended"
    runs = runs.select(*columns, "counted", "job", "part_of", "is_repeat", size="own_size").filter("counted")
    is_later = (c("job") != c("part_of")) & ~c("is_repeat")
    later = runs.filter(is_later).group_by(job="part_of").agg(pl.sum("wait_s", "run_s"))
    runs = runs.filter(~is_later).join(later, on="job", how="left", maintain_order="left")
    return runs.with_columns(
        c(name) + c(f"{name}_right").fill_null(0) * ~c("is_repeat") for name in ("wait_s", "run_s")
    )
