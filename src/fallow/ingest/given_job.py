"""Checking that samples fall in the job that `--job` gives them to."""

from collections.abc import Collection
from datetime import UTC, datetime

import polars as pl

from fallow.analysis.samples.matching import same_node
from fallow.model.errors import InputError
from fallow.model.jobs.table import BEGAN, STOPPED, UNFINISHED
from fallow.model.timeline import ALWAYS
from fallow.model.units import HOUR, MINUTE, format_duration, listed

SLACK_S, _MOSTLY = 30, 0.9
_FARTHEST_ZONE_S, _ZONE_STEP_S = 26 * HOUR, 15 * MINUTE
c = pl.col


def runs_of(jobs: pl.DataFrame) -> pl.DataFrame:
    """Each run's id, place and `devices`, and its time from `begin` to `end` in Unix seconds, with a little slack."""
    end = pl.when(UNFINISHED).then(ALWAYS[1]).otherwise(pl.max_horizontal(c("end").dt.epoch("s"), STOPPED))
    devices = pl.sum_horizontal("gpus", "mig_slices", "shards")
    runs = jobs.select("job_id", "cluster", "node_list", devices=devices, begin=BEGAN - SLACK_S, end=end + SLACK_S)
    return runs.drop_nulls("begin")


def check_unknown_job(job: str, others: pl.DataFrame, node: str, span: tuple[float, float]) -> None:
    """Refuses an id that the history lacks, if it shows that another job had the node's GPUs then."""
    ended = _fitting(others.filter(c("devices") > 0, c("end") < ALWAYS[1], c("end") >= span[1]), span)
    if ids := [found for found, listing in ended["job_id", "node_list"].rows() if same_node(node, listing)]:
        raise InputError(
            f"the history has no job {job}, but has job {ids[0]} on {node} at the time of the samples. Check --job, "
            "or import that job's history first. Nothing was imported."
        )


def check_fit(job: str, runs: pl.DataFrame, nodes: Collection[str], span: tuple[float, float], gpus: int) -> None:
    """Refuses samples of one node that miss every run of the job. `nodes` are that node's names."""
    # The id may have come round again, or the history may not have been imported yet.
    if runs.is_empty() or span[0] - runs["end"].to_numpy().max() > 30 * 24 * HOUR:
        return
    if (in_time := _fitting(runs, span)).is_empty():
        raise InputError(f"{_missed(job, runs, span)} Nothing was imported.")
    placed = [any(same_node(node, listing) is not False for node in nodes) for listing in in_time["node_list"]]
    if not any(placed):
        raise InputError(
            f"job {job} ran on {in_time['node_list'][0]}, not on {min(nodes)}. Give --node the name that Slurm has "
            "for the node, or check --job. Nothing was imported."
        )
    if 0 < (held := in_time["devices"].to_numpy().max()) < gpus:
        raise InputError(
            f"the samples are of {gpus} GPUs, but job {job} held {held}. Keep only the rows of its own GPUs, or run "
            "nvidia-smi inside the job. Nothing was imported."
        )
    if len(clusters := in_time.filter(pl.Series(placed))["cluster"].drop_nulls().unique().sort()) > 1:
        raise InputError(f"the clusters {listed(list(clusters))} each ran a job {job} there. Give --cluster-name.")


def _fitting(runs: pl.DataFrame, span: tuple[float, float]) -> pl.DataFrame:
    """The runs that hold most of the span, or that it mostly covers."""
    common = c("end").clip(*span) - c("begin").clip(*span)
    runs = runs.cast({"begin": pl.Float64, "end": pl.Float64})
    shorter = pl.min_horizontal(span[1] - span[0], c("end") - c("begin") - 2 * SLACK_S)
    return runs.filter(common > 0, common >= _MOSTLY * shorter - MINUTE)


def _missed(job: str, runs: pl.DataFrame, span: tuple[float, float]) -> str:
    begin, end = runs.sort((c("begin") - span[0]).abs()).select(c("begin") + SLACK_S, c("end") - SLACK_S).row(0)
    ran = f"from {_time(begin)}" + f" to {_time(end)}" * (end < ALWAYS[1] - SLACK_S)
    text = f"the samples, from {_time(span[0])} to {_time(span[1])} UTC, miss job {job}, which ran {ran}."
    shift = round((begin - span[0]) / _ZONE_STEP_S) * _ZONE_STEP_S
    if 0 < abs(shift) <= _FARTHEST_ZONE_S and _fitting(runs, (span[0] + shift, span[1] + shift)).height:
        way = f"{format_duration(abs(shift))} {'later' if shift > 0 else 'earlier'}"
        return f"{text} They would fit it {way}, so their time zone is probably wrong: check --timezone."
    return f"{text} Check --job, cut the samples with --since and --until, or import the job's latest history."


def _time(moment: float) -> str:
    return f"{datetime.fromtimestamp(min(moment, 2**33), UTC):%Y-%m-%d %H:%M}"
