"""Adding other tools' samples, and `watch`'s recordings, to a store."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain, count, groupby
from pathlib import Path

import msgspec
import polars as pl

from fallow.analysis.samples.digest import MIDDLE, digest
from fallow.analysis.samples.stretches import SPAN_MIDDLE, narrowed, placed, without
from fallow.formats.samples.series import held_by, with_holdings
from fallow.ingest.periods import Stored, search_periods, stored_span
from fallow.ingest.whole_nodes import WholeNodeJobs
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.options import Filter, SampleOptions
from fallow.model.progress import report_progress
from fallow.model.samples.recording import HASHED_PART_DIGITS, Recording, SampleSource, table
from fallow.model.units import DAY, counted, format_duration
from fallow.slurm.hostlist import short_name
from fallow.store.damage import on_damage, tell
from fallow.store.folder import locked_store
from fallow.store.measurements import add_digest, covered, locked_node, monitored_until, remove_partial_files
from fallow.store.tickets import Ticket, issued
from fallow.workers.pool import LOCAL, Check, WorkerPool, in_order

# A spool of the default size holds this much, so a monitor may still deliver samples this long after its last ones.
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
    damage: list[Notice] = field(default_factory=list)

    def absorb(self, other: "AddedSamples") -> "AddedSamples":
        for name in ("read", "new", "unattributed", "left_to_monitor", "missing_s"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.other_nodes |= other.other_nodes
        self.job_ignored |= other.job_ignored
        self.damage += other.damage
        return self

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


@dataclass(frozen=True)
class _Import:
    store: Path
    ticket: Ticket
    options: SampleOptions
    where: Filter
    jobs: WholeNodeJobs
    may_repeat: bool


def add_recordings(
    store: Path, sources: Sequence[SampleSource], options: SampleOptions, where: Filter, pool: WorkerPool = LOCAL
) -> AddedSamples:
    """Stores the sources' samples. Time that the store already has for a GPU is skipped, so nothing counts twice.
    Importing the same samples again replaces them, so a second import can attribute them to jobs."""
    if not sources:
        return AddedSamples()
    parts: list[AddedSamples] = []
    with locked_store(store), issued(store) as ticket:
        plan = _Import(store.resolve(), ticket, options, where, WholeNodeJobs(store.resolve()), pool is not LOCAL)
        # Each kind of source names nodes in its own way, so the kinds are imported one after another.
        for _, alike in groupby(sources, type):
            tasks = list(enumerate(_by_node(alike, options), len(parts)))
            parts += in_order(pool, _add_sources, plan, tasks, "Summarising samples")
        spans = sorted(span for part in parts for span in part.spans)
        by_node = [list(found) for _, found in groupby(spans, lambda span: span.node)]
        parts += in_order(pool, _search_node, plan, by_node, "Searching for periods")
    added = reduce(AddedSamples.absorb, parts, AddedSamples())
    for notice in added.damage:
        tell(notice)
    return added


def _by_node(sources: Iterable[SampleSource], options: SampleOptions) -> list[list[SampleSource]]:
    """Groups the sources that share a node, keeping their order, because the first wins where they overlap."""
    given = short_name(options.nodes[0]) if options.nodes else None
    listed, leaders = list(sources), dict[str | None, str | None]()

    def leader(node: str | None) -> str | None:
        node = node or given
        while leaders.setdefault(node, node) != node:
            node = leaders[node]
        return node

    for source in listed:
        first, *others = map(leader, source.nodes)
        leaders |= dict.fromkeys(others, first)
    groups: dict[str | None, list[SampleSource]] = defaultdict(list)
    for source in listed:
        groups[leader(next(iter(source.nodes)))].append(source)
    return list(groups.values())


def _add_sources(plan: _Import, task: tuple[int, list[SampleSource]], _: Check) -> AddedSamples:
    (number, sources), added, steps = task, AddedSamples(), count()
    with on_damage(added.damage.append):
        for recording in chain(*sources):
            report_progress(f"Summarising the samples of {recording.node or 'a node'}")
            if not (node := _node_of(recording, plan.options)):
                added.other_nodes.add(str(recording.node))
                continue
            plan.ticket.check()
            with locked_node(plan.store, node):
                _add(plan, node, recording, added, partial(plan.ticket.first_count, number, next(steps)))
    return added


def _search_node(plan: _Import, spans: list[Stored], _: Check) -> AddedSamples:
    plan.ticket.check()
    added = AddedSamples()
    with on_damage(added.damage.append):
        search_periods(plan.store, spans, jobs_go_on=False)
    # Remove the partial files that killed workers left.
    if plan.may_repeat:
        remove_partial_files(plan.store, spans[0].node)
    return added


def _add(
    plan: _Import, node: str, recording: Recording, added: AddedSamples, as_at_first: Callable[[int], int]
) -> None:
    store, job, is_spooled = plan.store, plan.options.job, recording.part is not None
    whole_ms = _length_ms(recording.spans)
    recording = _in_period(recording, plan.where)
    # A segment that the period cuts short must not replace the whole segment in the store.
    is_spooled &= _length_ms(recording.spans) == whole_ms
    part = str(recording.part) if is_spooled else _part(recording)
    recording = _on_node(recording, node, job)
    spans = recording.spans
    added.read += (inside := _count_inside(recording, spans))
    reach = spans.group_by("gpu_uuid").agg(pl.min("start"), pl.max("end"))
    added.missing_s += (_length_ms(reach) - _length_ms(spans)) / 1000
    added.job_ignored |= bool(job and recording.holders.height)
    if not is_spooled and (until := monitored_until(store, node)):
        spans = without(
            spans, table("spans", ((device.uuid, until, until + _SPOOLED_MS) for device in recording.devices))
        )
        added.left_to_monitor += inside - _count_inside(recording, spans)
    taken = covered(store, node, spans)
    spans = without(spans, taken.filter(pl.col("part") != part).drop("part"))
    new = without(spans, taken.drop("part"))
    # With a different --job, the same samples get different GPU names, but are still not new.
    added.new += as_at_first(0 if part in taken["part"] and not is_spooled else _count_inside(recording, new))
    if is_spooled and spans.height and new.is_empty():
        # An earlier or shorter copy of a segment must not replace what its monitor has delivered.
        added.spans += stored_span(node, recording)
    elif spans.height or recording.spans.is_empty():
        result = digest(_with_jobs(narrowed(recording, spans), job, plan.jobs))
        add_digest(store, node, recording.source, part, result)
        added.spans += stored_span(node, recording)
        added.unattributed += result.samples["holders"].null_count()


def _length_ms(spans: pl.DataFrame) -> int:
    return int((spans["end"] - spans["start"]).sum())


def _node_of(recording: Recording, options: SampleOptions) -> str | None:
    """The node under which to store the recording, or None if --node asks only for other nodes."""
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
    """Cuts the recording to the period. A host reading goes by its midpoint, so it is in only one period."""
    first, last = where.seconds
    since, until = round((first or 0) * 1000), 2**62 if last is None else round(last * 1000)

    def inside(rows: pl.DataFrame, moment: pl.Expr) -> pl.DataFrame:
        return rows.filter(moment.is_between(since, until, closed="left"))

    spans = recording.spans.filter(pl.col("end") > since, pl.col("start") < until)
    return replace(
        recording,
        spans=spans.with_columns(pl.col("start", "end").clip(since, until)),
        clients=inside(recording.clients, pl.col("time")),
        host_use=inside(recording.host_use, SPAN_MIDDLE),
        traffic=inside(recording.traffic, SPAN_MIDDLE),
        gaps=inside(recording.gaps, pl.col("end")),
    )


def _count_inside(recording: Recording, spans: pl.DataFrame) -> int:
    return placed(recording.samples.select("gpu_uuid", "time", "interval_ms"), MIDDLE, spans).height


def _part(recording: Recording) -> str:
    content = repr((recording.spans.rows(), recording.samples.head(50).rows(), recording.host_use.head(1).rows()))
    return hashlib.sha256(content.encode()).hexdigest()[:HASHED_PART_DIGITS]


def _with_jobs(recording: Recording, job: str | None, jobs: WholeNodeJobs) -> Recording:
    """If the source names no jobs, attributes its GPUs to `job`, or else to the jobs that had all of them."""
    if recording.holders.height or recording.spans.is_empty():
        return recording
    if job:
        return held_by(recording, job)
    first, last = recording.spans.select(pl.min("start"), pl.max("end")).row(0)
    return with_holdings(recording, jobs.holders(str(recording.node), len(recording.devices), first, last))
