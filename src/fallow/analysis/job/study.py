"""One job's study: its profile, Slurm's record of it, and a better header."""

from dataclasses import dataclass, fields, replace
from typing import Any

import polars as pl

from fallow.analysis.findings.facts import facts_of_one, run_facts
from fallow.analysis.job.listing import with_efficiency
from fallow.analysis.job.profile import Profile, profile_of, profile_recordings
from fallow.analysis.job.sbatch_advice import Directive, corrected_header, header_text
from fallow.analysis.job.watched import Watched
from fallow.analysis.mpi.waits import MpiWaits
from fallow.analysis.periods.phases import search_pieces
from fallow.analysis.periods.pieces import pending_pieces
from fallow.analysis.samples.measured import RUN_COLUMNS, Measured
from fallow.analysis.samples.stretches import without
from fallow.config import Thresholds
from fallow.formats.samples.series import held_by
from fallow.model.cluster import Cluster
from fallow.model.jobs.history import History, Trait
from fallow.model.notices import Notice
from fallow.model.samples.recording import Recording
from fallow.model.samples.usage import OWN_ID
from fallow.store.measurements import read_daily
from fallow.store.raw import RawSamples, SpanMs

c = pl.col


@dataclass(frozen=True)
class JobStudy(Profile):
    """A profile with Slurm's record. `job` is its row of the job table, and `sbatch` is `header` as text."""

    job_id: str | None
    job: dict[str, Any] | None
    state: str | None
    is_running: bool
    measured_by: str | None
    enough_data: bool
    gpu_memory_peak_mib: int | None
    gpu_memory_total_mib: int | None
    header: tuple[Directive, ...]
    sbatch: str
    traits: frozenset[Trait]
    mpi: MpiWaits | None = None


def study_run(
    history: History,
    measured: Measured,
    is_it: pl.Expr,
    cluster: Cluster | None,
    limits: Thresholds,
    *,
    longest_read_s: float,
    goes_on: bool,
) -> JobStudy:
    """Studies the run that `is_it` selects, by `run` or `record`.

    One over `longest_read_s` is drawn from its minutes. With `goes_on`, a run without a record may still run.
    """
    own, raw = measured.only(is_it), RawSamples(history.stores)
    if pieces := pending_pieces(own.usage, own.periods):
        labels = own.usage.select(RUN_COLUMNS).head(1)
        own = replace(own, periods=pl.concat([own.periods, search_pieces(pieces, raw).join(labels, how="cross")]))
    by_record = "record" in is_it.meta.root_names()
    judged = run_facts(history.jobs, own, cluster, limits, is_it if by_record else pl.lit(False))
    facts = facts_of_one(judged)
    facts["is_running"] = facts["is_running"] if by_record else goes_on
    start_ms = round(facts["start"].timestamp() * 1000) if facts["start"] else 0
    seen_ms = own.usage.select(pl.max("end").dt.epoch("ms")).item() or 0
    span = start_ms, max(seen_ms, start_ms + round(1000 * (facts["run_s"] or 0)))
    raw = raw if (facts["run_s"] or 0) <= longest_read_s else RawSamples()
    profile = profile_of(facts, own, timeline_of(history, own), raw, span, limits)
    record = with_efficiency(history.jobs.with_row_index("record").filter(is_it), judged) if by_record else None
    return _as_study(profile, record, history.traits)


def study_watched(watched: Watched) -> JobStudy:
    profile = Profile(**{field.name: getattr(watched, field.name) for field in fields(Profile)})
    seen = {"job_id": watched.job_id, "nodes": len(watched.nodes), "cpu_cores": watched.cpu_cores}
    seen |= {"sure_cores": watched.cpu_cores, "step_tasks": watched.tasks}
    # A part of a run does not show what the whole needs.
    ending = "COMPLETED" if watched.exit_status == 0 else "UNKNOWN" if watched.is_attached else "FAILED"
    seen |= {"state": "RUNNING" if watched.is_running else ending, "is_running": watched.is_running}
    if len(watched.nodes) == 1:
        seen |= dict.fromkeys(("host_memory_peak_mib", "node_memory_mib"), watched.host_memory_peak_mib)
    return _as_study(replace(profile, facts=profile.facts | seen), None, frozenset())


def study_log(recordings: list[Recording], limits: Thresholds) -> JobStudy:
    span = pl.concat(recording.spans for recording in recordings).select(pl.min("start"), pl.max("end")).row(0)
    held = [held_by(_throughout(replace(recording, node=recording.node or "")), "0") for recording in recordings]
    profile, _ = profile_recordings([held], span, limits)
    note = Notice("note", "A log does not say whose its GPUs were, so all of it is taken to be one job's.")
    profile = replace(profile, facts=profile.facts | {"job_id": None}, notices=(*profile.notices, note))
    study = _as_study(profile, None, frozenset())
    # A log that is mostly gaps is several runs in one file, so its length is no guide to a time limit.
    header = tuple(line for line in study.header if line.option != "time" or (study.measured_pct or 0) >= 50)
    return replace(study, header=header, sbatch=header_text(header))


def _throughout(recording: Recording) -> Recording:
    """Marks every GPU as there from the log's start to its end, so that one without readings counts as unmeasured."""
    first, last = recording.spans.select(pl.min("start"), pl.max("end")).row(0)
    ends = [(device.uuid, at, at + 1) for device in recording.devices for at in (first, last - 1)] if first else []
    missing = without(pl.DataFrame(ends, recording.spans.schema, orient="row"), recording.spans)
    return replace(recording, spans=pl.concat([recording.spans, missing]).sort("gpu_uuid", "start"))


def timeline_of(history: History, own: Measured, span: SpanMs | None = None) -> pl.DataFrame:
    """The timeline rows behind the run's summaries, found through them so that both belong to the same job.

    With `span`, only its days are read.
    """
    first, last = own.usage.select(pl.min("start"), pl.max("end")).row(0)
    stores = history.stores if first else ()
    span = span or ((round(first.timestamp() * 1000), round(last.timestamp() * 1000)) if first else None)
    ids = pl.concat([own.usage["job_id_raw"], own.usage["job_id"], own.usage["sluid"]]).drop_nulls().unique()
    wanted = OWN_ID.is_in(ids.implode())
    rows = read_daily(stores, "timeline", span, set(own.usage["node"]), wanted)
    rows = rows.filter(c("end") > first, c("start") < last) if first else rows
    holding = ["node", "source", "gpu_uuid", "job_start"]
    return rows.join(own.usage, on=holding, how="semi", nulls_equal=True).with_columns(task="node")


def _as_study(profile: Profile, record: pl.DataFrame | None, traits: frozenset[Trait]) -> JobStudy:
    facts = profile.facts
    for_cause = profile.stalls.header if profile.stalls else ()
    header = corrected_header(facts, {finding.rule for finding in profile.findings}, for_cause)
    return JobStudy(
        **vars(profile),
        job_id=facts["job_id"],
        job=None if record is None else record.row(0, named=True),
        state=facts["state"],
        is_running=bool(facts["is_running"]),
        measured_by=facts["measured_by"],
        enough_data=profile.judged_gpus > 0,
        gpu_memory_peak_mib=facts["gpu_memory_peak_mib"],
        gpu_memory_total_mib=facts["gpu_memory_total_mib"],
        header=header,
        sbatch=header_text(header),
        traits=traits,
    )
