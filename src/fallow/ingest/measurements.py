"""Adding other tools' samples, and `watch`'s recordings, to a store."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, count, groupby
from pathlib import Path

import msgspec
import polars as pl

from fallow.analysis.samples.digest import MIDDLE, digest
from fallow.analysis.samples.stretches import SPAN_MIDDLE, narrowed, placed, without
from fallow.formats.samples.series import held_by, with_holdings
from fallow.ingest.choosing import UNNAMED
from fallow.ingest.given_job import SLACK_S, check_fit, check_unknown_job, runs_of
from fallow.ingest.gpu_locations import GpuLocations
from fallow.ingest.periods import Stored, search_periods, stored_span
from fallow.ingest.stores import stored_jobs
from fallow.ingest.whole_nodes import WholeNodeJobs
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.jobs.runs import merge_runs
from fallow.model.jobs.table import BEGAN, STOPPED
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.options import Filter, SampleOptions
from fallow.model.progress import report_progress
from fallow.model.samples.devices import METRICS
from fallow.model.samples.recording import HASHED_PART_DIGITS, Recording, SampleSource, table
from fallow.model.units import DAY, counted, format_duration
from fallow.slurm.hostlist import short_name
from fallow.store.damage import on_damage, tell
from fallow.store.folder import opened_cluster
from fallow.store.imports import Entry, Part, record_samples
from fallow.store.measurements import (
    add_digest,
    covered,
    given_jobs,
    locked_node,
    monitored_until,
    remove_partial_files,
)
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
    other_node_names: set[str] = field(default_factory=set)
    job_ignored: bool = False
    has_values: bool = False
    spans: list[Stored] = field(default_factory=list)
    damage: list[Notice] = field(default_factory=list)

    def absorb(self, other: "AddedSamples") -> "AddedSamples":
        for name in ("read", "new", "unattributed", "left_to_monitor", "missing_s"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.other_nodes |= other.other_nodes
        self.other_node_names |= other.other_node_names
        self.job_ignored |= other.job_ignored
        self.has_values |= other.has_values
        self.damage += other.damage
        return self

    def notices(self) -> Iterator[Notice]:
        if self.other_node_names:
            text = "The store already has some of these GPUs' time under another node's name, and keeps it only there."
            yield Notice("note", text, tuple(sorted(self.other_node_names)[:MAX_EXAMPLES]))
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
    given_runs: pl.DataFrame
    locations: GpuLocations
    may_repeat: bool


def check_node(sources: Sequence[SampleSource], options: SampleOptions) -> None:
    if len(options.nodes) != 1 and any(None in source.nodes for source in sources):
        raise InputError("the log does not say which node it is from. Name that one node with --node NAME.")


def check_given_job(
    store: Path, sources: Sequence[SampleSource], options: SampleOptions, where: Filter, jobs: pl.DataFrame
) -> None:
    """Refuses samples that miss the job of `--job`. `jobs` are those that are being imported with them."""
    if not (options.job and sources):
        return
    runs = runs_of(
        merge_runs(pl.concat([stored_jobs(store, where.cluster_name, _is(options.job)), jobs.filter(_is(options.job))]))
    )
    spans = defaultdict[str, list[pl.DataFrame]](list)
    for recording in chain(*sources):
        if recording.holders.is_empty() and (node := _node_of(recording, options)):
            spans[node].append(_in_period(recording, where).spans)
    for node, parts in spans.items():
        if (own := pl.concat(parts)).height:
            # Under another name, the same GPUs may be stored already, and are then not stored again.
            taken = GpuLocations(store).taken_elsewhere((store, node), own)
            names = {node, *(taken["node"] if without(own, taken.drop("node")).is_empty() else ())}
            span = own.select(pl.min("start") / 1000, pl.max("end") / 1000).row(0)
            if runs.is_empty():
                meanwhile = (span[1] >= BEGAN) & (span[0] <= STOPPED)
                others = pl.concat([stored_jobs(store, where.cluster_name, meanwhile), jobs.filter(meanwhile)])
                check_unknown_job(options.job, runs_of(others), node, span)
            check_fit(options.job, runs, names, span, max(part["gpu_uuid"].n_unique() for part in parts))


def _is(job: str | None) -> pl.Expr:
    return ((pl.col("job_id") == (job or "")) | (pl.col("job_id_raw") == (job or ""))).fill_null(False)


def add_recordings(
    store: Path,
    sources: Sequence[SampleSource],
    options: SampleOptions,
    where: Filter,
    entry: Entry,
    pool: WorkerPool = LOCAL,
) -> AddedSamples:
    """Stores the sources' samples. Time that the store already has for a GPU is skipped, so nothing counts twice.

    Importing the same samples again replaces them, so a second import can attribute them to jobs. The caller has the
    store's lock.
    """
    if not sources:
        return AddedSamples()
    store, name = store.resolve(), where.cluster_name
    folder, parts = opened_cluster(store, None if name == UNNAMED else name), list[AddedSamples]()
    given = runs_of(stored_jobs(store, name, _is(options.job)) if options.job else History().jobs)
    with issued(folder) as ticket:
        plan = _Import(
            folder, ticket, options, where, WholeNodeJobs(store, name), given, GpuLocations(store), pool is not LOCAL
        )
        try:
            # Each kind of source names nodes in its own way, so the kinds are imported one after another.
            for _, alike in groupby(sources, type):
                tasks = list(enumerate(_by_node(alike, options), len(parts)))
                parts += in_order(pool, _add_sources, plan, tasks, "Summarising samples")
        finally:
            record_samples(folder, entry, ticket.parts(), sum(part.new for part in parts))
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
                _add(plan, node, recording, added, number, next(steps))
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


def _add(plan: _Import, node: str, recording: Recording, added: AddedSamples, task: int, step: int) -> None:
    store, job, is_spooled = plan.store, plan.options.job, recording.part is not None
    whole_ms = _length_ms(recording.spans)
    recording = _in_period(recording, plan.where)
    # A segment that the period cuts short must not replace the whole segment in the store.
    is_spooled &= _length_ms(recording.spans) == whole_ms
    part = str(recording.part) if is_spooled else _part(recording)
    recording = _on_node(recording, node, job)
    spans = recording.spans
    # A spool's segment without readings still says why it has none.
    if not (_has_values(recording) or (is_spooled and recording.source == "monitor")):
        return
    added.has_values = True
    added.read += (inside := _count_inside(recording, spans))
    reach = spans.group_by("gpu_uuid").agg(pl.min("start"), pl.max("end"))
    added.missing_s += (_length_ms(reach) - _length_ms(spans)) / 1000
    added.job_ignored |= bool(job and recording.holders.height)
    if not is_spooled and (until := monitored_until(store, node)):
        spans = without(
            spans, table("spans", ((device.uuid, until, until + _SPOOLED_MS) for device in recording.devices))
        )
        added.left_to_monitor += inside - _count_inside(recording, spans)
    elsewhere = plan.locations.taken_elsewhere((store, node), spans)
    if _length_ms(rest := without(spans, elsewhere.drop("node"))) < _length_ms(spans):
        added.other_node_names |= set(elsewhere["node"])
    spans, taken = rest, covered(store, node, rest)
    spans = without(spans, taken.filter(pl.col("part") != part).drop("part"))
    new = without(spans, taken.drop("part"))
    # With a different --job, the same samples get different GPU names, but are still not new.
    added.new += plan.ticket.first_count(
        task, step, 0 if part in taken["part"] and not is_spooled else _count_inside(recording, new)
    )
    if is_spooled and spans.height and new.is_empty():
        # An earlier or shorter copy of a segment must not replace what its monitor has delivered.
        added.spans += stored_span(node, recording)
    elif spans.height or recording.spans.is_empty():
        result = digest(_with_jobs(narrowed(recording, spans), plan, part))
        reached = stored_span(node, recording)
        for stored in reached:
            plan.ticket.note(task, Part(node, stored.source, part, stored.first_ms, stored.last_ms))
        plan.locations.add((store, node), spans)
        add_digest(store, node, recording.source, part, result)
        added.spans += reached
        added.unattributed += result.samples["holders"].null_count()


def _has_values(recording: Recording) -> bool:
    known = recording.samples.filter(pl.any_horizontal(pl.col(METRICS).is_not_null()))
    return bool(recording.host_use.height or _count_inside(replace(recording, samples=known), recording.spans))


def _length_ms(spans: pl.DataFrame) -> int:
    return int((spans["end"] - spans["start"]).sum())


def _node_of(recording: Recording, options: SampleOptions) -> str | None:
    """The node under which to store the recording, or None if --node asks only for other nodes."""
    nodes = [short_name(node) for node in options.nodes]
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


def _with_jobs(recording: Recording, plan: _Import, part: str) -> Recording:
    """If the source names no jobs, attributes its GPUs to the given job, or else to the jobs that had all of them."""
    if recording.holders.height or recording.spans.is_empty():
        return recording
    first, last = recording.spans.select(pl.min("start"), pl.max("end")).row(0)
    if not (job := plan.options.job):
        return with_holdings(recording, plan.jobs.holders(str(recording.node), len(recording.devices), first, last))
    runs = plan.given_runs.select((pl.col("begin", "end") * 1000).clip(first, last)).filter(
        pl.col("begin") < pl.col("end")
    )
    if runs.is_empty():
        return held_by(recording, job)
    held = [(job, "given", begin, end) for begin, end in runs.rows()]
    own = table("spans", (("", *run) for run in runs.rows()))
    # One log of a node may be given to each of its jobs in turn. One that ran at the same time is replaced.
    for other, begin, end in given_jobs(plan.store, str(recording.node), part, recording.spans).rows():
        left = without(table("spans", [("", begin, end)]), own)
        if other != job and (end - begin - _length_ms(left)) / 1000 <= 4 * SLACK_S:
            held += [(other, "given", since, until) for since, until in left["start", "end"].rows()]
    return with_holdings(recording, held)
