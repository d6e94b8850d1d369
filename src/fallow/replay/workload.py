"""The jobs of a log, as one table that both engines replay."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from fallow.model.cluster import Cluster, Resource
from fallow.model.errors import InputError
from fallow.model.jobs.compact import restacked
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import (
    ACCOUNTED_USE,
    ARRIVAL,
    BEGAN,
    RAN,
    RECORDED_BILLING,
    STOPPED,
    SUBMITTED,
    WAIT,
    has,
    submission_order,
)
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.units import HOUR, counted, format_duration
from fallow.replay.demands import demands_of, has_only_counts
from fallow.replay.links import dependencies_of, with_arrays
from fallow.replay.policies import POOL
from fallow.replay.prediction import PREDICTORS, predict, requested
from fallow.replay.preempted_runs import as_whole_jobs
from fallow.replay.requests import with_longest_limits, with_requests
from fallow.replay.run_use import RunUse
from fallow.replay.sharing.needs import Needs
from fallow.slurm.sacct import SAVE_COMMAND
from fallow.slurm.site import Site

NEVER = 2**63 - 1
UNUSED_BY_REPLAYS = ("cpu_time_s", "exit_code", "cluster", *ACCOUNTED_USE)
# A log needs this many jobs for Fallow to infer that it opens on a cluster already at work.
_JOBS_TO_TELL_A_CUT = 200
_COLUMNS = (
    "job", "job_id", "user", "account", "partition", "qos", "submit_s", "nodes", "cpus", "gpus", "mem_mib", "gpu_type",
    "required_gpu_type", "mig_slices", "shards", "whole_nodes", "counted", "selected", "run_s", "limit_s", "arrival_s",
    "recorded_wait_s", "size", "share", "billing", "cancelled_s", "asked_cpus", "asked_gpus", "constraints",
    "reservation", "priority", "requeues", "requested_partitions", "began", "finished_s", "array_throttle",
    "dependency", "seen_until_s", "is_first",
)  # fmt: skip
# A caller may add these to the scope's jobs, for the changes that move jobs between types of GPU.
_OPTIONAL = ("gpu_pool", "gpu_peak_mib")


class NotReplayableError(InputError):
    """The log or the cluster lacks what a replay needs."""

    def __init__(self, reason: str, notices: Sequence[Notice] = ()) -> None:
        advice = " ".join(map(str, notices)) or f"On Slurm, this command supplies them: {SAVE_COMMAND}"
        super().__init__(f"{reason}. {advice}")
        self.reason = reason
        self.notices = notices


@dataclass(frozen=True)
class Workload:
    """`jobs` is in order of `enters_s`, when a job joins the Slurm model's queue. It has these columns too:

    - `job` numbers the jobs that ran, in order of arrival. One that never ran has none, and waits until `cancelled_s`.
    - A job has a further row, with no `job`, for each other partition that it named. Its rows share an `entry_of`.
    - `arrival_s` is when the job became eligible in the record, and `queued_s` when it would have but for its array's
      `throttle` and the jobs that it `depends` on.
    - `run_s` is cut at `limit_s`. `size` is how much of `resource` the job holds.
    - `resumes` marks a job that was running when the period opened. It keeps its recorded start.
    - `counted` marks the jobs that results are about. `chosen` also has those that arrived before the period opened.
    - Changes may add `part_of` and `own_size` (see `replay.rebuilding`), `is_backlog` and `is_new_entry`.

    `unfit` has the jobs that are too large for the cluster. With `pooled`, the cluster is one pool and has no nodes.
    `preempted` has the recorded runs of the jobs that were preempted, if the replay makes its own preemptions.
    """

    jobs: pl.DataFrame
    resource: Resource
    pooled: bool
    unfit: pl.DataFrame
    needs: Needs | None
    basis: Literal["simulated", "assumed"]
    notices: tuple[Notice, ...]
    dependencies: pl.DataFrame
    preempted: pl.DataFrame | None
    opening_s: int
    use: RunUse | None = None


def build_workload(scope: Scope, site: Site, placement: str | None, refresh_s: int | None) -> Workload:
    """With `refresh_s`, the workload has predicted run times and GPU needs, from a table renewed that often."""
    cluster, notices = scope.cluster, list[Notice]()
    order = submission_order(scope.jobs, first=ARRIVAL)
    order = order.filter(scope.jobs.select(RAN & ARRIVAL.is_not_null()).to_series().gather(order))
    ran = restacked([scope.jobs.drop(*UNUSED_BY_REPLAYS, "job_id_raw", "node_list", strict=False)], order)
    if ran.is_empty():
        raise NotReplayableError("a replay needs jobs with submit and run times, and the log has none")
    if cluster is None:
        raise NotReplayableError("a replay needs jobs' sizes, and the log has none")
    if placement not in (None, POOL) and not cluster.nodes:
        raise InputError(f"--placement {placement} needs the cluster's nodes. Give --cluster or --nodes.")
    if unrun := scope.jobs.height - ran.height:
        text = f"{counted(unrun, 'job')} never ran or had no submit time, so no replay has a result for them."
        notices.append(Notice("note", text))
    hardware = replace(cluster, nodes=(*cluster.nodes, *scope.retired_nodes))
    ran = with_longest_limits(with_requests(ran, hardware, site), site)
    unlimited = ran.select((pl.col("time_limit_s").is_null() & pl.col("most_s").is_null()).sum()).item()
    is_assumed = cluster.origin == "inferred" or unlimited * 20 > ran.height
    ran = _with_times(ran, notices).with_row_index("job")
    pooled = not cluster.nodes or placement == POOL or (placement is None and has_only_counts(ran))
    notices += _about_the_cluster(ran, cluster, pooled)
    ran, unfit = _fitting(ran, hardware, pooled, notices)
    needs = Needs.of(ran, refresh_s) if refresh_s else None
    use = RunUse.of(ran) if "shows_needs" in ran.columns else None
    ran = ran.hstack(predict(ran, refresh_s)) if refresh_s else ran
    preempts = not pooled and any(era.preempts_by for era in (site, *dict(site.earlier).values()))
    ran, preempted = as_whole_jobs(ran) if preempts else (ran.with_columns(seen_until_s=pl.lit(None, pl.Int64)), None)
    size = scope.size.fill_null(0)
    unrun_jobs = with_requests(_waited_in_vain(scope, ran, with_reruns=not preempts), hardware, site)
    jobs = pl.concat([ran, unrun_jobs], how="diagonal_relaxed").with_columns(
        size=size,
        is_first=~pl.col("is_rerun"),
        share=_share(cluster, size / (scope.capacity or 1)),
        billing=pl.coalesce(RECORDED_BILLING, "cpus", size),
    )
    # Without this reference, each column is freed as soon as it has been sorted.
    del ran
    optional = [name for name in _OPTIONAL if name in jobs.columns]
    jobs = with_arrays(jobs.select(*_COLUMNS, *optional, *(PREDICTORS if refresh_s else ())))
    dependencies, opening = dependencies_of(jobs), _opening(scope, jobs)
    jobs = _from_opening(jobs, opening, dependencies).drop("began", "finished_s", "array_throttle", "dependency")
    keys = pl.arg_sort_by("enters_s", "queued_s", "submit_s", "array", "task", maintain_order=True)
    order = jobs.select(keys).to_series()
    jobs = _with_entries(restacked([jobs.drop("task")], order), site, () if pooled else cluster.partitions)
    basis: Literal["simulated", "assumed"] = "assumed" if is_assumed else "simulated"
    return Workload(
        jobs, scope.resource, pooled, unfit, needs, basis, tuple(notices), dependencies, preempted, opening, use
    )


def never_fitting(jobs: pl.DataFrame, cluster: Cluster | None) -> tuple[pl.Series, list[Notice]]:
    """Mark the jobs that never ran and are too large for the cluster, so that they do not count as waiting."""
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


def _with_times(ran: pl.DataFrame, notices: list[Notice]) -> pl.DataFrame:
    longest = max(1, ran.select(pl.max_horizontal("run_s", "time_limit_s").max()).item())
    allowed = pl.when(pl.col("most_s").is_not_null()).then(pl.max_horizontal("most_s", "run_s"))
    ran = ran.with_columns(limit_s=pl.coalesce("time_limit_s", allowed))
    if unlimited := ran["limit_s"].null_count():
        text = f"{counted(unlimited, 'job')} had no time limit. Replays assume the longest seen"
        notices.append(Notice("note", f"{text}, {format_duration(longest)}."))
    if overlong := int((ran["run_s"] > ran["time_limit_s"]).sum()):
        notices.append(Notice("note", f"{counted(overlong, 'job')} ran past the time limit. Replays stop them at it."))
    limit = pl.col("limit_s").fill_null(longest)
    ran = ran.with_columns(submit_s=SUBMITTED, arrival_s=ARRIVAL, limit_s=limit, began=BEGAN, finished_s=STOPPED)
    return ran.with_columns(run_s=pl.min_horizontal("run_s", limit), recorded_wait_s=WAIT)


def _about_the_cluster(ran: pl.DataFrame, cluster: Cluster, pooled: bool) -> list[Notice]:
    notices = []
    if (ran["gpus"] > 0).any() and not cluster.whole_gpus and cluster.origin != "inferred":
        notices.append(
            Notice("warning", "Jobs used GPUs, but the cluster's description has none, so replays ignore GPUs.")
        )
    if not pooled and cluster.partitions and has(ran, "partition"):
        named = ran["partition"].drop_nulls().unique().str.split(",").explode()
        if unknown := sorted(set(named) - cluster.partitions):
            text = "Some jobs' partitions are not in the cluster's description, so replays let them use any node."
            notices.append(Notice("warning", text, tuple(unknown[:MAX_EXAMPLES])))
    return notices


def _fitting(
    jobs: pl.DataFrame, cluster: Cluster, pooled: bool, notices: list[Notice]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The jobs that can be replayed, and those that are too large."""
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
    jobs = jobs.filter(~(weightless | too_large))
    if not jobs["counted"].any():
        raise NotReplayableError("none of the chosen jobs can be replayed", notices)
    return jobs, unfit


def _requests(jobs: pl.DataFrame) -> tuple[str, ...]:
    sizes = ("nodes", "cpus", "mem_mib", "gpus", "required_gpu_type")
    return tuple(
        f"job {job['job_id'] or job['job']}: {', '.join(f'{name}={job[name]}' for name in sizes if job[name])}"
        for job in jobs.head(MAX_EXAMPLES).iter_rows(named=True)
    )


def _share(cluster: Cluster, otherwise: pl.Expr) -> pl.Expr:
    """The larger of a job's shares of all GPUs and of all CPUs, as the submit module computes it."""
    asked = (pl.col("gpus").fill_null(0), cluster.whole_gpus), (requested("cpus", "cpu"), cluster.total("cpus"))
    share = pl.max_horizontal(0.0, *(amount / total for amount, total in asked if total))
    return pl.when(share > 0).then(share).otherwise(otherwise)


def _waited_in_vain(scope: Scope, ran: pl.DataFrame, *, with_reruns: bool) -> pl.DataFrame:
    """Jobs that were cancelled while they waited, or that still waited at the end. Held jobs never competed."""
    last = ran.select(pl.max("arrival_s")).item()
    released = pl.col("eligible").is_not_null() | (not has(scope.jobs, "eligible"))
    competed = released & ~pl.col("never_fits") & ARRIVAL.is_not_null()
    competed &= pl.lit(True) if with_reruns else ~pl.col("is_rerun")
    unrun = scope.jobs.filter(~RAN, competed).with_columns(
        submit_s=SUBMITTED,
        arrival_s=ARRIVAL,
        cancelled_s=pl.col("end").dt.epoch("s").fill_null(last),
        limit_s=pl.col("time_limit_s").fill_null(ran["limit_s"].max()),
        requested_partitions=pl.lit(None, pl.String),
        run_s=pl.lit(0, pl.Int64),
        counted=False,
    )
    return unrun.filter(pl.col("cancelled_s") > pl.col("arrival_s"))


def _from_opening(jobs: pl.DataFrame, opening: int, dependencies: pl.DataFrame) -> pl.DataFrame:
    resumes = ((pl.col("began") < opening) & pl.col("job").is_not_null()).fill_null(False)
    depends = pl.col("job").is_in(dependencies.filter("waits")["job"].implode()).fill_null(False) & ~resumes
    queued = pl.when(depends).then("submit_s").otherwise("queued_s")
    return jobs.with_columns(
        resumes=resumes,
        depends=depends,
        queued_s=queued,
        enters_s=pl.when(resumes).then("began").otherwise(pl.max_horizontal(queued, opening)),
        chosen="counted",
        counted=pl.col("counted") & (pl.col("arrival_s") >= opening),
    )


def _with_entries(jobs: pl.DataFrame, site: Site, partitions: Collection[str]) -> pl.DataFrame:
    """Gives a job a row for each partition that it could have used, the one in which it ran first.

    A job that never ran has none where its limit was too long, since Slurm never tried it there.
    """
    listed = pl.coalesce("requested_partitions", "partition")
    jobs = jobs.with_row_index("entry_of")
    if partitions and jobs.select(listed.str.contains(",", literal=True).any()).item():
        named, own = pl.col("requested_partitions").str.split(","), pl.col("partition").str.split(",")
        # A partition that has gone would count as the whole cluster.
        known = named.list.filter(pl.element().is_in(list(partitions)))
        is_chosen = pl.col("job").is_not_null() & ~pl.col("resumes") & named.list.contains(pl.col("partition"))
        jobs = jobs.with_columns(partition=pl.when(is_chosen).then(pl.concat_list(own, known)).otherwise(own))
        jobs = jobs.with_columns(pl.col("partition").list.unique(maintain_order=True)).explode("partition")
        is_other = ~pl.col("entry_of").is_first_distinct()
        jobs = jobs.with_columns(
            pl.col("counted", "chosen", "selected") & ~is_other,
            pl.when(~is_other).then(pl.col("job", "recorded_wait_s")).name.keep(),
        )
    if jobs["job"].has_nulls():
        allowed = with_longest_limits(jobs.select("user", "account", "partition", "qos", "limit_s"), site)
        may_run = allowed.select(pl.col("is_admitted") & (pl.col("limit_s") <= pl.col("most_s")).fill_null(True))
        is_tried = may_run.to_series() | jobs["job"].is_not_null()
        jobs = jobs if is_tried.all() else jobs.filter(is_tried)
    return jobs.drop("requested_partitions")


def _opening(scope: Scope, jobs: pl.DataFrame) -> int:
    """When the log becomes complete, or -NEVER. Before then it lacks the jobs that had already ended."""
    if scope.period is None or not has(jobs, "recorded_wait_s"):
        return -NEVER
    opening = scope.period[0]
    early, first = jobs.select((pl.col("arrival_s") < opening).mean(), pl.min("began")).row(0)
    is_cut = scope.opening_is_known or (jobs.height >= _JOBS_TO_TELL_A_CUT and early < 0.25 and opening - first > HOUR)
    has_later_jobs = jobs.select((pl.col("counted") & (pl.col("arrival_s") >= opening)).any()).item()
    return opening if is_cut and has_later_jobs else -NEVER
