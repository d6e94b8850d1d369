"""The generated cluster as if it ran now: its jobs on GPUs, a queue, and samples. Nothing here is measured."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import numpy as np
import polars as pl

from fallow.demo.cluster import START, generate_history
from fallow.demo.programs import FULL_W, IDLE_W
from fallow.demo.samples import as_timeline, generate_measurements
from fallow.model.jobs.history import History
from fallow.model.jobs.table import conform, shaped
from fallow.model.samples.node_state import FORMAT_VERSION, GpuHolder, GpuState, NodeState
from fallow.model.samples.usage import SAMPLES
from fallow.model.units import MINUTE, MINUTE_MS
from fallow.present.gpus import gpus_now
from fallow.present.slurm import QueuedJob, SlurmNode
from fallow.present.snapshot import Snapshot, snapshot_of
from fallow.slurm.hostlist import fold_hosts, hosts_if_valid

# The afternoon of the tenth day becomes the present.
_PRESENT = START + timedelta(days=9, hours=15)
_DOWN, _SILENT = "a100-28", "a100-20"
_PER_NODE, _SAMPLED_MS, _TICK_MS = 8, 10 * MINUTE_MS, 100
c = pl.col
# As the generated site's weights have it.
_GPU_RATE = c("gpu_type").replace_strict({"a100": 60, "h100": 180})


@dataclass(frozen=True)
class LiveDemo:
    """`places` has each job's `node` and `gpu_index`, with the `gpu_uuid` that its measurements have."""

    history: History
    places: pl.DataFrame
    timeline: pl.DataFrame
    periods: pl.DataFrame
    now: datetime

    @staticmethod
    def of(seed: int, now: datetime) -> "LiveDemo":
        history, shift = generate_history(seed), now - _PRESENT
        places = _placed(history)
        lists = places.group_by("job_id").agg(c("node").unique().sort())
        lists = lists.select("job_id", node_list=pl.Series([fold_hosts(nodes) for nodes in lists["node"]]))
        jobs = history.jobs.drop("node_list").join(lists, on="job_id", how="left", maintain_order="left")
        jobs = jobs.filter(c("submit") < _PRESENT).with_columns(c("submit", "eligible", "start", "end") + shift)
        # A job that found no GPUs in one piece cannot be shown as running.
        jobs = jobs.filter(c("node_list").is_not_null() | (c("end") <= now) | (c("start") >= now))
        waits, runs = c("start") >= now, c("end") > now
        jobs = jobs.with_columns(
            pl.when(~waits).then(c("start", "node_list")),
            alloc_tres=pl.when(~waits).then(pl.format("billing={}", c("cpus") + c("gpus") * _GPU_RATE)),
            end=pl.when(~runs).then("end"),
            run_s=pl.when(~waits).then((c("end").clip(upper_bound=now) - c("start")).dt.total_seconds()),
            state=pl.when(waits).then(pl.lit("PENDING")).when(runs).then(pl.lit("RUNNING")).otherwise("state"),
        )
        history = replace(
            history,
            jobs=conform(jobs),
            outages=history.outages.with_columns(c("start", "end") + shift),
            covers=((round((START + shift).timestamp()), round(now.timestamp())),),
        )
        ran = history.jobs.drop_nulls("start").with_columns(c("end").fill_null(now))
        usage, periods = (_moved(rows, places) for rows in generate_measurements(replace(history, jobs=ran), seed))
        return LiveDemo(history, places, as_timeline(usage), periods, now)

    def samples(self, seed: int) -> pl.DataFrame:
        """Rows of SAMPLES for the last minutes, made from each GPU's means and its period."""
        cycle = (
            self.periods.drop_nulls("stall_pct")
            .unique("gpu_uuid")
            .select("gpu_uuid", "period_s", "stall_pct", "transfer")
        )
        start, end, first = (
            c("start").dt.epoch("ms"),
            c("end").dt.epoch("ms"),
            1000 * self.now.timestamp() - _SAMPLED_MS,
        )
        rows = self.timeline.drop_nulls("gpu_uuid").filter(end > first).join(cycle, on="gpu_uuid", how="left")
        rows = rows.select(
            *("node", "source", "gpu_uuid", "sm_active_pct", "busy_pct", "memory_used_mib", "period_s", "transfer"),
            job_ids_raw="job_id",
            stall=c("stall_pct").fill_null(0) / 100,
            time=pl.int_ranges(start.clip(lower_bound=int(first)) // _TICK_MS * _TICK_MS + _TICK_MS, end, _TICK_MS),
        )
        rows = rows.explode("time").drop_nulls("time")
        is_stalled = (c("time") / 1000 % c("period_s") < c("stall") * c("period_s")).fill_null(False)
        level, moves = ~is_stalled / (1 - c("stall")), c("transfer").is_not_null()
        noise = pl.Series(np.random.default_rng([seed, 2]).normal(1, 0.03, rows.height))
        active = (c("sm_active_pct") * level * noise).clip(0, 100)
        rows = rows.with_columns(
            sm_active_pct=active,
            busy_pct=pl.when(moves).then("busy_pct").otherwise((c("busy_pct") * level).clip(0, 100)),
            power_w=IDLE_W + (FULL_W - IDLE_W) * active / 100,
            interval_ms=_TICK_MS,
            holders=1,
        )
        return shaped(rows.sort("node", "time"), SAMPLES)

    def snapshot(self) -> Snapshot:
        """The jobs stand still, while idle times grow."""
        now, live = datetime.now(UTC), self.history.jobs.filter(c("end").is_null())
        seen = self.timeline.group_by("gpu_uuid").agg(pl.max("last_active", "memory_peak_mib"))
        held = self.places.join(live.drop_nulls("start"), on="job_id").join(seen, on="gpu_uuid", how="left")
        jobs = {(row["node"], row["gpu_index"]): row for row in held.iter_rows(named=True)}
        nodes, states = [], {}
        for node in self.history.cluster.nodes if self.history.cluster else ():
            gpus = [self._state(index, jobs.get((node.name, index)), now) for index in range(_PER_NODE)]
            count, is_down = sum(bool(gpu.holders) for gpu in gpus), node.name == _DOWN
            nodes.append(SlurmNode(node.name, node.gres, dict.fromkeys(node.gres, count), is_down, is_down))
            states[node.name] = NodeState(
                FORMAT_VERSION, node.name, START if node.name == _SILENT else now, tuple(gpus)
            )
        return snapshot_of(now, "cluster", list(gpus_now(nodes, states, now)), list(map(_queued, live.to_dicts())))

    def _state(self, index: int, job: dict[str, Any] | None, now: datetime) -> GpuState:
        if job is None:
            return GpuState("", index, None, 1, None, 0, (), "idle", now, None, self.now)
        holders, active = (GpuHolder("job", job["start"], job["job_id"], None, job["user"]),), job["last_active"]
        # The few jobs without measurements count as working.
        works = job["memory_peak_mib"] is None or (active and active >= self.now - timedelta(seconds=MINUTE))
        idle_since = None if works else active or job["start"]
        activity: Literal["working", "idle"] = "working" if works else "idle"
        return GpuState("", index, None, 1, None, job["memory_peak_mib"], holders, activity, now, active, idle_since)


def _queued(job: dict[str, Any]) -> QueuedJob:
    return QueuedJob(
        **{name: job[name] for name in ("job_id", "user", "account", "partition", "name", "state", "submit", "gpus")},
        job_id_raw=job["job_id"],
        reason=None if job["start"] else "Priority",
        since=job["start"] or job["submit"],
        nodes=hosts_if_valid(job["node_list"] or ""),
    )


def _placed(history: History) -> pl.DataFrame:
    """Gives the widest jobs their GPUs first. A few of the rest find none, and get no place."""
    names = [node.name for node in history.cluster.nodes] if history.cluster else []
    since, until = ((c(edge) - START).dt.total_minutes() for edge in ("start", "end"))
    jobs = history.jobs.select(
        "job_id", "gpu_type", "gpus", "nodes", since=since, until=pl.max_horizontal(until, since + 1)
    )
    is_taken = np.zeros((len(names), _PER_NODE, jobs.select(pl.max("until")).item()), bool)
    for node, first, last in history.outages.select("node", since, until).rows():
        is_taken[names.index(node), :, first:last] = True
    is_taken[names.index(_DOWN), :, (_PRESENT - START) // timedelta(minutes=1) - 1 :] = True
    of_type = {name: np.char.startswith(names, name) for name in jobs["gpu_type"].unique()}
    places = []
    for job_id, gpu_type, gpus, nodes, first, last in jobs.sort(-c("gpus"), "since", "job_id").rows():
        is_free, each = ~np.asarray(is_taken[:, :, first:last].any(2)), gpus // nodes
        fitting = np.flatnonzero(of_type[gpu_type] & (is_free.sum(1) >= each))[:nodes]
        for nth, node in enumerate(fitting if len(fitting) == nodes else ()):
            indexes = np.flatnonzero(is_free[node])[:each]
            is_taken[node, indexes, first:last] = True
            for own, index in enumerate(indexes, nth * _PER_NODE):
                places.append((job_id, f"{job_id}-{own}", f"{gpu_type}-{nth + 1:02}", names[node], int(index)))
    return pl.DataFrame(places, ["job_id", "gpu_uuid", "stand_in", "node", "gpu_index"], orient="row")


def _moved(rows: pl.DataFrame, places: pl.DataFrame) -> pl.DataFrame:
    """Measurements are generated on stand-in nodes."""
    nodes = places.select("job_id", node="stand_in", placed="node").unique()
    moved = rows.join(nodes, on=["job_id", "node"], how="left")
    moved = moved.join(places.select("gpu_uuid", index="gpu_index"), on="gpu_uuid", how="left")
    return shaped(moved.with_columns(node=pl.coalesce("placed", "node"), gpu_index="index"), rows.schema)
