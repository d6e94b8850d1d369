"""Finding one job, in a history or in a file of samples."""

import math
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fallow.analysis.findings.facts import needed_to_judge
from fallow.analysis.job.against import JobComparison, compare_runs
from fallow.analysis.job.sbatch_advice import for_ranks, header_text
from fallow.analysis.job.study import JobStudy, study_log, study_run, study_watched
from fallow.analysis.job.watched import summarise_takes
from fallow.analysis.mpi.waits import measure_mpi_waits
from fallow.analysis.samples.measured import Measured
from fallow.api.inputs import read_histories
from fallow.api.measurements import about_disputed, measured_runs
from fallow.formats.samples.gpu_log import GpuLog
from fallow.formats.samples.takes import Take
from fallow.ingest.choosing import of_cluster
from fallow.ingest.clusters import needed_to_find_cluster, stated_cluster
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.live import ask_for_jobs
from fallow.ingest.sources import load_history
from fallow.model.cluster import Cluster
from fallow.model.errors import FallowError, InputError
from fallow.model.jobs.history import History, combine
from fallow.model.jobs.runs import merge_runs
from fallow.model.jobs.table import UNFINISHED, by_submission
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions
from fallow.model.units import HOUR, listed
from fallow.report.job.against import against_page
from fallow.report.job.profile import profile_record
from fallow.report.job.study import job_page, title
from fallow.report.render.figures import percent
from fallow.slurm.commands import installed
from fallow.slurm.ids import ONE_JOB
from fallow.store.damage import on_damage
from fallow.store.measurements import measured_days
from fallow.system.files import write_text

# A store hears of a running job at least this often, unless its monitors write less often than they do by default.
_HEARD_OF_S = 20 * 60
# Up to this length, raw samples are always read. For a longer job, the minute timeline is enough for a terminal.
_SHORT_S = 2 * HOUR
c = pl.col


def study_job(
    job: str | int | Path,
    sources: Sources = None,
    *,
    run: int | None = None,
    detail: bool = True,
    cluster: ClusterOptions | None = None,
    cluster_name: str | None = None,
    reading: ReadOptions | None = None,
    now: datetime | None = None,
) -> JobStudy:
    """Study one job of the sources, a recording of `watch`, or a GPU log. `run` counts a requeued job's runs
    from 1; the default is the last. Without `detail`, a long job's trace has minutes, not samples, and is quicker."""
    inputs = Inputs.of(sources, cluster=cluster, where=Filter(cluster_name=cluster_name), reading=reading, now=now)
    if isinstance(job, Path) or not re.fullmatch(ONE_JOB, job_id := str(job).strip()):
        if inputs.sources:
            raise InputError(f"{job} is not a job id such as 1234 or 1234_5. The id comes first: fallow job ID SOURCE")
        return _study_file(inputs, str(job))
    damage: list[Notice] = []
    with on_damage(damage.append):
        study = _study_run(inputs, job_id, _history_with(inputs, job_id), run, detail)
    return replace(study, notices=(*damage, *study.notices))


def _study_run(inputs: Inputs, job_id: str, history: History, run: int | None, detail: bool) -> JobStudy:
    records = _records(history.jobs, job_id)
    if records.height:
        measured = measured_runs(history, history.jobs, records)
        runs = [c("record") == record for record in records["record"]]
    else:
        measured = measured_runs(history, history.jobs, None, (c("job_id") == job_id) | (c("job_id_raw") == job_id))
        runs = [c("run") == name for name in measured.usage.sort("start")["run"].unique(maintain_order=True)]
    if not runs:
        raise InputError(_not_found(job_id, history))
    if run is not None and not 1 <= run <= len(runs):
        raise InputError(f"--run {run}: job {job_id} has run {len(runs)} time{'s' * (len(runs) > 1)}.")
    is_it, stated = runs[run - 1] if run else runs[-1], stated_cluster(inputs, history)
    study = study_chosen(inputs, history, measured, is_it, stated, math.inf if detail else _SHORT_S)
    notices = [notice for notice in history.notices if notice.level == "warning"]
    if len(runs) > 1:
        notices.append(Notice("note", f"This is run {run or len(runs)} of the job's {len(runs)}. Choose with --run N."))
    return replace(study, notices=(*notices, *study.notices))


def study_chosen(
    inputs: Inputs, history: History, measured: Measured, is_it: pl.Expr, cluster: Cluster | None, longest_read_s: float
) -> JobStudy:
    """The study of the run that `is_it` selects, with its MPI launches and what must be said of its data."""
    seen = measured.usage.filter(is_it).select(pl.max("end")).item()
    is_recent = bool(seen) and (inputs.now() - seen).total_seconds() < _HEARD_OF_S
    limits = inputs.settings.findings
    study = study_run(history, measured, is_it, cluster, limits, longest_read_s=longest_read_s, goes_on=is_recent)
    ids = [study.job_id, study.facts["job_id_raw"]]
    notices = [*about_disputed(measured.disputed.filter(c("job_id").is_in(ids))), *_about_the_data(study, seen)]
    # A run that only a monitor has seen is known by its samples.
    this_run = (history.jobs.with_row_index("record") if study.job else measured.usage).filter(is_it)
    mpi, unreadable = measure_mpi_waits(history.stores, this_run)
    if mpi:
        header = for_ranks(study.header, mpi.launches.select(pl.max("ranks")).item(), study.facts["cpus"])
        study = replace(study, header=header, sbatch=header_text(header))
    return replace(study, mpi=mpi, notices=(*notices, *study.notices, *unreadable))


def compare_jobs(study: JobStudy, against: JobStudy) -> JobComparison:
    """What changed from the run `against` to the run `study`. Both come from `study_job`."""
    return compare_runs(profile_record(study), profile_record(against), (title(study), title(against)))


def write_job_page(study: JobStudy | JobComparison, out: Path | str) -> None:
    """Write the study or the comparison as one HTML file that opens offline."""
    write_text(out, job_page(study) if isinstance(study, JobStudy) else against_page(study))


def _study_file(inputs: Inputs, path: str) -> JobStudy:
    if path != "-" and not Path(path).exists():
        raise InputError(f"{path} is neither a job id, such as 1234 or 1234_5, nor a file.")
    history, limits = load_history(replace(inputs, sources=(path,))), inputs.settings.findings
    if not history.recordings:
        raise InputError(f"{path} holds jobs, not samples. Name one of them: fallow job ID {path}")
    takes = [found for found in history.recordings if isinstance(found, Take)]
    if any(take.headers[0].source == "monitor" for take in takes):
        raise InputError(f"{path} is from a monitor's spool, and holds all of a node's jobs. Import it into a store.")
    if takes:
        return study_watched(summarise_takes(takes, limits))
    study = study_log([recording for found in history.recordings for recording in found], limits)
    if any(isinstance(found, GpuLog) and not found.is_dated for found in history.recordings):
        study = replace(study, start=None, end=None)
    return replace(study, notices=(*history.notices, *study.notices))


def _history_with(inputs: Inputs, job_id: str) -> History:
    """A history with the job. Slurm is asked if the store has no finished record, but never if a source is named."""
    if inputs.sources:
        return _cluster_with(inputs, job_id, _needed_for(job_id))
    if not inputs.settings.store:
        if not installed("sacct"):
            raise InputError("sacct is not on this machine. Name a store or a job log: fallow job ID SOURCE")
        return replace(ask_for_jobs([job_id]), sources=("Slurm's accounting",))
    history = _cluster_with(inputs, job_id, _needed_for(job_id))
    records = _records(history.jobs, job_id)
    if not installed("sacct") or (records.height and records.filter(UNFINISHED).is_empty()):
        return history
    try:
        news = ask_for_jobs([job_id]).jobs.filter(of_cluster(history))
        # Slurm may know of runs that the store does not. Other jobs ran beside those, so read the whole history.
        if records.height and not set(news["start"].drop_nulls()) <= set(records["start"]):
            history = _cluster_with(inputs, job_id, None)
        return replace(history, jobs=merge_runs(pl.concat([history.jobs, news])))
    except FallowError as error:
        notice = Notice("warning", "Slurm could not be asked about this job.", (str(error),))
        return replace(history, notices=(*history.notices, notice))


def _cluster_with(inputs: Inputs, job_id: str, wanted: pl.Expr | None) -> History:
    """The history of the one cluster that has the job. If none has, all of them, whose monitors may know it."""
    histories = read_histories(inputs, wanted)
    if len(histories) == 1:
        return histories[0]
    having = [(history, found) for history in histories if (found := _records(history.jobs, job_id)).height]
    if len(having) > 1:
        owners = listed(
            [f"{history.cluster_name} (of {found['user'][-1] or 'an unknown user'})" for history, found in having]
        )
        raise InputError(f"several clusters have a job {job_id}: {owners}. Choose with --cluster-name.")
    return having[0][0] if having else replace(combine(histories), other_jobs=None)


def _needed_for(job_id: str) -> pl.Expr:
    """The jobs needed to study this one. If it has no record, all of them, so the error can say what is covered."""
    is_part = c("job_id").str.starts_with(f"{job_id}_") | c("job_id").str.starts_with(f"{job_id}+")
    is_it = (c("job_id") == job_id) | (c("job_id_raw") == job_id) | is_part
    return needed_to_find_cluster(needed_to_judge(is_it)) | ~is_it.any()


def _records(jobs: pl.DataFrame, job_id: str) -> pl.DataFrame:
    """The job's runs in order. An array's own number is also the raw id of one of its tasks."""
    jobs = jobs.with_row_index("record")
    found = jobs.filter(job_id=job_id)
    parts = by_submission(jobs.filter(c("job_id").str.contains(f"^{re.escape(job_id)}[_+]")))["job_id"].unique(
        maintain_order=True
    )
    if found.is_empty() and len(parts) > 1:
        some = ", ".join(parts[:MAX_EXAMPLES]) + ", ..." * (len(parts) > MAX_EXAMPLES)
        raise InputError(f"job {job_id} has several parts. Name one: {some}")
    found = found if found.height else jobs.filter((c("job_id_raw") == job_id) | c("job_id").is_in(parts.implode()))
    # A requeued job that waits again has nothing to show yet.
    started = found.drop_nulls("run_s")
    return by_submission(started if started.height else found)


def _not_found(job_id: str, history: History) -> str:
    first, last = history.jobs.select(
        first=pl.coalesce("submit", "start").min(), last=pl.max_horizontal("end", "start", "submit").max()
    ).row(0)
    has = [f"jobs from {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M}"] if first and last else []
    has += [f"samples from {days[0]} to {days[1]}" for store in history.stores if (days := measured_days(store))]
    covers = f" It covers {', and '.join(has)} (UTC)." if has else " It is empty." if history.stores else ""
    late = " A job reaches a store with the monitor's next write, within 15 minutes." if history.stores else ""
    lost = "".join(f"\n{notice}" for notice in history.notices if "damaged" in notice.text)
    return f"there is no job {job_id} in {', '.join(history.sources)}.{covers}{late}{lost}"


def _about_the_data(study: JobStudy, seen: datetime | None) -> list[Notice]:
    notices = []
    if seen and study.is_running:
        notices.append(
            Notice("note", f"The store has this job's samples up to {seen.astimezone(UTC):%d %b %H:%M} UTC.")
        )
    if study.job is None:
        text = "The job history lacks this job, so what it asked for is unknown. Add it with: fallow import --since 2d"
        notices.append(Notice("note", text))
    if study.measured_by and (study.measured_pct or 0) < 80:
        text = f"Only {percent(study.measured_pct)} of the job's GPU time was measured. The means are of that part."
        notices.append(Notice("warning", text))
    return notices
