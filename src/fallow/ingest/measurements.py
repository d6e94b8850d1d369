"""Adding other tools' samples, and `watch`'s recordings, to a store."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import polars as pl

from fallow.analysis.digest import MIDDLE, digest
from fallow.analysis.stretches import placed, without
from fallow.formats.series import held_by, with_holdings
from fallow.ingest.periods import Stored, search_periods, stored_span
from fallow.ingest.whole_nodes import WholeNodeJobs
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.options import Filter, SampleOptions
from fallow.model.progress import report_progress
from fallow.model.recording import Recording, table
from fallow.model.units import DAY, counted, format_duration
from fallow.slurm.hostlist import short_name
from fallow.store.folder import locked_store
from fallow.store.measurements import add_digest, covered, monitored_until

# A spool of the default size holds this much, so for so long after its last delivery a monitor may bring more.
_SPOOLED_MS = 3 * DAY * 1000


@dataclass
class AddedSamples:
    read: int = 0
    new: int = 0
    unattributed: int = 0
    left_to_monitor: int = 0
    missing_s: float = 0
    other_nodes: set[str] = field(default_factory=set)
    job_ignored: bool = False
    spans: list[Stored] = field(default_factory=list)

    def notices(self) -> Iterator[Notice]:
        if self.other_nodes and not self.read:
            yield Notice(
                "warning", "No samples are of the nodes that --node names.", tuple(sorted(self.other_nodes)[:5])
            )
        if self.job_ignored:
            yield Notice("warning", "--job was not used where the source itself says who had the GPUs.")
        if self.missing_s >= 1:
            text = (
                f"The samples have holes: {format_duration(self.missing_s)} over all GPUs. Those count as unmeasured."
            )
            yield Notice("note", text)
        if self.left_to_monitor:
            text = f"Left out {counted(self.left_to_monitor, 'sample')} of times that a monitor has yet to deliver."
            yield Notice("note", f"{text} If it has stopped for good, import what lies over 3 days after its last.")
        if self.unattributed:
            advice = "Import the job history or give --job ID, and import the same samples again."
            yield Notice("note", f"{counted(self.unattributed, 'sample')} could not be tied to a job. {advice}")


def add_recordings(store: Path, recordings: Iterable[Recording], options: SampleOptions, where: Filter) -> AddedSamples:
    """Time that the store has for a GPU is left out, so that nothing counts twice. But the same samples replace
    themselves, which lets a second import say whose they were."""
    added = AddedSamples()
    with locked_store(store):
        jobs = WholeNodeJobs(store)
        for recording in recordings:
            node = _node_of(recording, options)
            if node:
                _add(store, node, _in_period(recording, where), options.job, jobs, added)
            else:
                added.other_nodes.add(str(recording.node))
        report_progress("Searching for periods")
        search_periods(store, added.spans, jobs_go_on=False)
    return added


def _add(
    store: Path, node: str, recording: Recording, job: str | None, jobs: WholeNodeJobs, added: AddedSamples
) -> None:
    part = _part(recording)
    recording = _on_node(recording, node, job)
    spans, length = recording.spans, pl.col("end") - pl.col("start")
    added.read += (count := _count_inside(recording, spans))
    holes = spans.group_by("gpu_uuid").agg(ms=pl.max("end") - pl.min("start") - length.sum())
    added.missing_s += float(holes["ms"].sum()) / 1000
    added.job_ignored |= bool(job and recording.holders.height)
    if until := monitored_until(store, node):
        spans = without(
            spans, table("spans", ((device.uuid, until, until + _SPOOLED_MS) for device in recording.devices))
        )
        added.left_to_monitor += count - _count_inside(recording, spans)
    taken = covered(store, node, spans)
    spans = without(spans, taken.filter(pl.col("part") != part).drop("part"))
    added.new += 0 if part in taken["part"] else _count_inside(recording, spans)
    if spans.height or recording.spans.is_empty():
        result = digest(_with_jobs(replace(recording, spans=spans), job, jobs))
        add_digest(store, node, recording.source, part, result)
        added.spans += stored_span(node, recording)
        added.unattributed += result.samples["holders"].null_count()


def _node_of(recording: Recording, options: SampleOptions) -> str | None:
    """None if other nodes were asked for."""
    nodes = [short_name(node) for node in options.nodes]
    if recording.node is None and len(nodes) != 1:
        raise InputError("the log does not say which node it is from. Name that one node with --node NAME.")
    return nodes[0] if recording.node is None else recording.node if recording.node in nodes or not nodes else None


def _on_node(recording: Recording, node: str, job: str | None) -> Recording:
    # Inside a job, GPUs are numbered from 0 again.
    prefix = f"{node}/job-{job}" if job else node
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


def _count_inside(recording: Recording, spans: pl.DataFrame) -> int:
    return placed(recording.samples.select("gpu_uuid", "time", "interval_ms"), MIDDLE, spans).height


def _part(recording: Recording) -> str:
    content = repr((recording.spans.rows(), recording.samples.head(50).rows(), recording.host_use.head(1).rows()))
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def _with_jobs(recording: Recording, job: str | None, jobs: WholeNodeJobs) -> Recording:
    """For a source that names no jobs: the given one, or else those that had all of the node's GPUs."""
    if recording.holders.height or recording.spans.is_empty():
        return recording
    if job:
        return held_by(recording, job)
    first, last = recording.spans.select(pl.min("start"), pl.max("end")).row(0)
    return with_holdings(recording, jobs.holders(str(recording.node), len(recording.devices), first, last))
