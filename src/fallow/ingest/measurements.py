"""Adding other tools' samples, and `watch`'s recordings, to a store."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import polars as pl

from fallow.analysis.digest import MIDDLE, digest
from fallow.analysis.stretches import placed, without
from fallow.formats.series import job_holders
from fallow.model.errors import InputError
from fallow.model.jobs import BEGAN, STOPPED
from fallow.model.notices import Notice
from fallow.model.options import Filter, SampleOptions
from fallow.model.recording import Recording, table
from fallow.model.units import counted
from fallow.slurm.hostlist import expand_hosts
from fallow.store.folder import locked_store
from fallow.store.history import read_store
from fallow.store.measurements import add_digest, covered


@dataclass
class AddedSamples:
    read: int = 0
    new: int = 0
    unattributed: int = 0

    def notices(self) -> tuple[Notice, ...]:
        advice = "Import the job history first, give --job ID, or turn on dcgm-exporter's hpc_job label."
        text = f"Of the new samples, {counted(self.unattributed, 'sample')} could not be tied to a job. {advice}"
        return (Notice("note", text),) if self.unattributed else ()


def add_recordings(store: Path, recordings: Iterable[Recording], options: SampleOptions, where: Filter) -> AddedSamples:
    """Time that the store already has for a GPU is left out, so that nothing counts twice."""
    added = AddedSamples()
    with locked_store(store):
        jobs = _GpuJobs(store)
        for found in recordings:
            if not (recording := _on_its_node(found, options)):
                continue
            node = recording.node
            assert node
            recording = _in_period(recording, where)
            added.read += _count_inside(recording)
            if recording.spans.height:
                recording = replace(recording, spans=without(recording.spans, covered(store, node, recording.spans)))
                if recording.spans.is_empty():
                    continue
            result = digest(_with_jobs(recording, options.job, jobs))
            if result.timeline.height:
                add_digest(store, node, recording.source, _part(recording), result)
            added.new += result.samples.height
            added.unattributed += result.samples["holders"].null_count()
    return added


def _on_its_node(recording: Recording, options: SampleOptions) -> Recording | None:
    """None if other nodes were asked for."""
    nodes = options.nodes
    if recording.node is None and len(nodes) != 1:
        raise InputError("the log does not say which node it is from. Name one with --node NAME.")
    if recording.node is not None and nodes and recording.node not in nodes:
        return None
    node = recording.node or nodes[0]
    # Inside a job, GPUs are numbered from 0 again.
    prefix = f"{node}/job-{options.job}" if options.job else node
    names = {d.uuid: prefix + d.uuid if d.uuid.startswith("/") else d.uuid for d in recording.devices}
    named = pl.col("gpu_uuid").replace(names)
    return replace(
        recording,
        node=node,
        devices=tuple(msgspec.structs.replace(device, uuid=names[device.uuid]) for device in recording.devices),
        spans=recording.spans.with_columns(named),
        samples=recording.samples.with_columns(named),
    )


def _in_period(recording: Recording, where: Filter) -> Recording:
    since, until = (None if moment is None else round(moment * 1000) for moment in where.seconds)

    def inside(rows: pl.DataFrame) -> pl.DataFrame:
        return rows.filter(pl.col("end") > (since or 0), pl.col("start") < (until or 2**62))

    spans = inside(recording.spans).with_columns(pl.col("start", "end").clip(since or 0, until or 2**62))
    return replace(recording, spans=spans, host_use=inside(recording.host_use), traffic=inside(recording.traffic))


def _count_inside(recording: Recording) -> int:
    return placed(recording.samples.select("gpu_uuid", "time", "interval_ms"), MIDDLE, recording.spans).height


def _part(recording: Recording) -> str:
    content = repr((recording.spans.rows(), recording.holders.rows(), recording.host_use.head(1).rows()))
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def _with_jobs(recording: Recording, job: str | None, jobs: "_GpuJobs") -> Recording:
    """For a source that names no jobs: the given one, or else those that had all of the node's GPUs."""
    if recording.holders.height or recording.spans.is_empty():
        return recording
    first, last = recording.spans.select(pl.min("start"), pl.max("end")).row(0)
    held = [(job, "given", first, last)] if job else jobs.sole_holders(recording, first, last)
    return replace(
        recording,
        holders=job_holders(pl.Series(sorted({key for key, *_ in held}), dtype=pl.String)),
        holdings=table("holdings", ((device.uuid, *row) for device in recording.devices for row in held)),
    )


class _GpuJobs:
    """The store's runs with GPUs, read when first needed."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._runs: pl.DataFrame | None = None

    def sole_holders(self, recording: Recording, first: int, last: int) -> list[tuple[str, str, int, int]]:
        """Runs that had as many GPUs on each of their nodes as this one has, and no other GPU job beside them."""
        if self._runs is None:
            jobs = read_store(self._store).jobs.filter(pl.sum_horizontal("gpus", "shards", "mig_slices") > 0)
            self._runs = jobs.select(
                "node_list",
                "nodes",
                "gpus",
                key=pl.coalesce("job_id_raw", "job_id"),
                start=BEGAN * 1000,
                end=STOPPED * 1000,
            ).drop_nulls()
        runs = self._runs.filter(pl.col("start") < last, pl.col("end") > first)
        here = [hosts for hosts in runs["node_list"].unique() if recording.node in _hosts(hosts)]
        runs = runs.filter(pl.col("node_list").is_in(here)).sort("start")
        alone = (pl.col("start") >= pl.col("end").cum_max().shift()).fill_null(True) & (
            pl.col("end") <= pl.col("start").shift(-1)
        ).fill_null(True)
        whole = runs.filter(alone & (pl.col("gpus") == pl.col("nodes") * len(recording.devices)))
        return whole.select("key", pl.lit("whole node"), "start", "end").rows()


def _hosts(node_list: str) -> tuple[str, ...]:
    try:
        return expand_hosts(node_list)
    except ValueError:
        return ()
