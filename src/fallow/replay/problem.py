"""A log and a cluster, made ready for the engine. One problem serves any number of policies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.compact import stacked
from fallow.model.errors import InputError
from fallow.model.jobs import ACCOUNTED_USE, ARRIVAL, RAN, SUBMITTED, WAIT, has, submission_order
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.units import MINUTE, counted, format_duration
from fallow.replay.demands import Demands, demands_of, has_only_counts
from fallow.replay.engine.machine import Layout
from fallow.replay.engine.workload import Int64s, Workload
from fallow.replay.policies import POOL
from fallow.slurm.sacct import SAVE_COMMAND

UNUSED_BY_REPLAYS = ("node_list", "cpu_time_s", "exit_code", "priority", "cluster", "job_id_raw", *ACCOUNTED_USE)


class NotReplayableError(InputError):
    """The log or the cluster lacks what a replay needs."""

    def __init__(self, reason: str, notices: Sequence[Notice] = ()) -> None:
        advice = " ".join(map(str, notices)) or f"On Slurm, this command supplies them: {SAVE_COMMAND}"
        super().__init__(f"{reason}. {advice}")
        self.reason = reason
        self.notices = notices


@dataclass(frozen=True)
class Island:
    """Nodes that are scheduled together. Job n of `workload` is row `rows[n]`, and its times count from `origin_s`."""

    rows: Int64s
    nodes: Int64s
    origin_s: int
    workload: Workload
    layout: Layout


@dataclass(frozen=True)
class Problem:
    """`jobs` gains `submit_s`, `arrival_s`, `limit_s` and `recorded_wait_s`, and its `run_s` is cut at the limit.

    `unfit` holds the jobs that no placement can hold. `assumed` is true if some input had to be made up.
    """

    jobs: pl.DataFrame
    unfit: pl.DataFrame
    cluster: Cluster
    pooled: bool
    demands: Demands
    assumed: bool
    notices: tuple[Notice, ...]

    @property
    def basis(self) -> Literal["simulated", "assumed"]:
        return "assumed" if self.assumed else "simulated"

    @property
    def islands(self) -> tuple[Island, ...]:
        return _islands(self.jobs, self.demands)

    def on(self, cluster: Cluster) -> "Problem":
        """The same jobs on other hardware."""
        return replace(_placed(self.jobs, cluster, self.pooled, []), assumed=self.assumed)

    def until(self, moment: int) -> "Problem":
        return replace(self, jobs=self.jobs.filter(pl.col("arrival_s") < moment)).on(self.cluster)

    def counting_from(self, moment: int) -> "Problem":
        """Earlier jobs still run, but results leave them out."""
        return replace(self, jobs=self.jobs.with_columns(pl.col("counted") & (pl.col("arrival_s") >= moment)))

    def perturbed(self, seed: int) -> "Problem":
        """Each arrival a little later. How much results move shows how much of a difference is chance."""
        shifts = arrival_shifts(seed, self.jobs.height)
        jobs = self.jobs.with_columns(pl.col("arrival_s") + shifts).sort("arrival_s", maintain_order=True)
        return replace(self, jobs=jobs).on(self.cluster)


def arrival_shifts(seed: int, count: int) -> Int64s:
    return np.random.default_rng(seed).integers(0, MINUTE + 1, count)


def prepare(jobs: pl.DataFrame, cluster: Cluster | None, placement: str | None = None) -> Problem:
    """`jobs` is the job table, with a column `counted` for the jobs that results are about."""
    order = submission_order(jobs, first=ARRIVAL)
    order = order.filter(jobs.select(RAN & ARRIVAL.is_not_null()).to_series().gather(order))
    ran = stacked([jobs.drop(*UNUSED_BY_REPLAYS, "reservation", strict=False)], order)
    if ran.is_empty():
        raise NotReplayableError("a replay needs jobs with submit and run times, and the log has none")
    if cluster is None:
        raise NotReplayableError("a replay needs jobs' sizes, and the log has none")
    if placement not in (None, POOL) and not cluster.nodes:
        raise InputError(f"--placement {placement} needs the cluster's nodes. Give --cluster or --nodes.")
    notices = []
    if ran.height < jobs.height:
        text = (
            f"{counted(jobs.height - ran.height, 'job')} never ran or had no submit time, and took no part in replays."
        )
        notices.append(Notice("note", text))
    longest = max(1, ran.select(pl.max_horizontal("run_s", "time_limit_s").max()).item())
    if unlimited := ran["time_limit_s"].null_count():
        text = f"{counted(unlimited, 'job')} had no time limit. Replays assume the longest seen"
        notices.append(Notice("note", f"{text}, {format_duration(longest)}."))
    if overlong := int((ran["run_s"] > ran["time_limit_s"]).sum()):
        notices.append(Notice("note", f"{counted(overlong, 'job')} ran past the time limit. Replays stop them at it."))
    if (ran["gpus"] > 0).any() and not cluster.total("gpus") and cluster.origin != "inferred":
        notices.append(
            Notice("warning", "Jobs used GPUs, but the cluster's description has none, so replays ignore GPUs.")
        )
    limit = pl.col("time_limit_s").fill_null(longest)
    ran = ran.with_columns(
        submit_s=SUBMITTED,
        arrival_s=ARRIVAL,
        limit_s=limit,
        run_s=pl.min_horizontal("run_s", limit),
        recorded_wait_s=WAIT,
    )
    pooled = not cluster.nodes or placement == POOL or (placement is None and has_only_counts(ran))
    if not pooled and cluster.partitions and has(ran, "partition"):
        named = ran["partition"].drop_nulls().unique().str.split(",").explode()
        if unknown := sorted(set(named) - cluster.partitions):
            text = "Some jobs' partitions are not in the cluster's description, so replays let them use any node."
            notices.append(Notice("warning", text, tuple(unknown[:MAX_EXAMPLES])))
    problem = _placed(ran.with_row_index("job"), cluster, pooled, notices)
    return replace(problem, assumed=cluster.origin == "inferred" or unlimited * 20 > ran.height)


def never_fitting(jobs: pl.DataFrame, cluster: Cluster | None) -> tuple[pl.Series, list[Notice]]:
    """Which of the jobs that never ran are too large for the cluster. They wait, but for nothing that could come."""
    marks = pl.repeat(False, jobs.height, eager=True)
    unrun = jobs.with_row_index("job").filter(~RAN, pl.col("start").is_null())
    if cluster is None or unrun.is_empty():
        return marks, []
    demands = demands_of(unrun, cluster, pooled=not cluster.nodes or has_only_counts(jobs))
    unfit = unrun.filter(demands.too_large())
    if unfit.is_empty():
        return marks, []
    verb = "is" if unfit.height == 1 else "are"
    text = f"{counted(unfit.height, 'job')} that never ran can never fit this cluster"
    text += f", and {verb} not counted as waiting."
    notice = Notice("note" if cluster.origin == "inferred" else "warning", text, _requests(unfit))
    return marks.scatter(unfit["job"], True), [notice]


def _placed(jobs: pl.DataFrame, cluster: Cluster, pooled: bool, notices: list[Notice]) -> Problem:
    demands = demands_of(jobs, cluster, pooled=pooled)
    weightless = demands.weightless[demands.shape_of_job]
    too_large = demands.too_large()
    unfit = jobs.filter(too_large)
    if weightless.any():
        text = f"{counted(weightless.sum(), 'job')} held nothing that the cluster's description counts"
        notices.append(Notice("warning", f"{text}, and took no part in replays. Describe both its CPUs and its GPUs."))
    if unfit.height:
        text = f"{counted(unfit.height, 'job')} can never fit this cluster, and took no part in replays."
        notices.append(Notice("warning", f"{text} Check the cluster's size.", _requests(unfit)))
    kept = ~(weightless | too_large)
    jobs = jobs.filter(kept)
    if not jobs["counted"].any():
        raise NotReplayableError("none of the chosen jobs can be replayed", notices)
    demands = replace(demands, shape_of_job=demands.shape_of_job[kept])
    return Problem(jobs, unfit, cluster, pooled, demands, False, tuple(notices))


def _requests(jobs: pl.DataFrame) -> tuple[str, ...]:
    sizes = ("nodes", "cpus", "mem_mib", "gpus", "required_gpu_type")
    return tuple(
        f"job {job['job_id'] or job['job']}: {', '.join(f'{name}={job[name]}' for name in sizes if job[name])}"
        for job in jobs.head(MAX_EXAMPLES).iter_rows(named=True)
    )


def _islands(jobs: pl.DataFrame, demands: Demands) -> tuple[Island, ...]:
    arrival, run, limit = (jobs[name].to_numpy() for name in ("arrival_s", "run_s", "limit_s"))
    user = (jobs["user"].rank("dense").cast(pl.Int32) - 1).fill_null(-1).to_numpy()
    shape, island_of_job = demands.shape_of_job, demands.island_of_job()
    islands = []
    for island in np.unique(island_of_job):
        rows = np.flatnonzero(island_of_job == island)
        nodes = np.flatnonzero(demands.island == island)
        shapes, local_shape = np.unique(shape[rows], return_inverse=True)
        # The first resource that these jobs use is the one by which the engine prunes its searches.
        used = np.flatnonzero(demands.demand[shapes].any(axis=0))
        capacity, demand = demands.capacity[np.ix_(nodes, used)], demands.demand[np.ix_(shapes, used)]
        layout = Layout(
            capacity=np.ascontiguousarray(capacity),
            demand=np.ascontiguousarray(demand),
            width=demands.width[shapes].astype(np.int32),
            group=demands.group[shapes].astype(np.int32),
            allowed=np.ascontiguousarray(demands.allowed[:, nodes], np.uint8),
        )
        workload = Workload(
            arrival=arrival[rows] - arrival[rows[0]],
            run=run[rows],
            limit=limit[rows],
            size=demand[local_shape, 0],
            shape=local_shape.astype(np.int32),
            user=user[rows],
            weight=(demand / capacity.sum(axis=0)).max(axis=1)[local_shape],
        )
        islands.append(Island(rows, nodes, int(arrival[rows[0]]), workload, layout))
    return tuple(islands)
