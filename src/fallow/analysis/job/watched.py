"""What a watched command did with its GPUs and its host."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from fallow.analysis.findings.rules import OVERRULED, Finding
from fallow.analysis.findings.rules.idle_cores import IdleCores
from fallow.analysis.job.profile import Profile, profile_recordings
from fallow.analysis.job.sbatch_advice import NEED_THE_HOST
from fallow.analysis.stalls.phases import PhaseTimes
from fallow.analysis.stalls.study import GpuSamples, explain_stalls
from fallow.config import Thresholds
from fallow.formats.samples.takes import Take
from fallow.model.notices import Notice
from fallow.model.units import format_duration

_MOST_SHARED_PCT = 10


@dataclass(frozen=True)
class Watched(Profile):
    command: tuple[str, ...]
    exit_status: int | None
    signal: str | None
    job_id: str | None
    tasks: int
    cpu_time_s: float | None
    gpus_in_sight: int
    gaps: pl.DataFrame
    is_attached: bool
    is_running: bool


def summarise_takes(takes: Sequence[Take], limits: Thresholds) -> Watched:
    moments = [(take.headers[0].clock_ns + ns + 500_000) // 1_000_000 for take in takes for ns in take.span_ns()]
    seen, begun = GpuSamples(PhaseTimes(takes)), [take.began for take in takes if take.began]
    profile, gaps = profile_recordings(list(map(seen.passing, takes)), (min(moments), max(moments)), limits)
    is_attached, is_running = any(began.is_attached for began in begun), any(take.is_growing for take in takes)
    ends = [take.ended for take in takes if take.ended]
    status = max((ended.status for ended in ends), key=abs) if len(ends) == len(takes) and not is_attached else None
    sampled_s = profile.facts["cpu_time_s"]
    cpu_s = max(sum(ended.cpu_s for ended in ends), sampled_s or 0) if ends else sampled_s
    peaks = [*(ended.memory_peak_mib for ended in ends), profile.host_curve.select(pl.max("memory_mib")).item()]
    profile = replace(
        profile,
        end=None if is_running else profile.end,
        nodes=tuple(sorted({take.headers[0].node for take in takes})),
        gpu_hours=profile.gpu_hours or 0.0,
        cpu_cores=round(cpu_s / profile.run_s, 3) if cpu_s is not None and profile.run_s else None,
        host_memory_peak_mib=max((round(peak) for peak in peaks if peak), default=None),
        notices=(*(notice for take in takes for notice in take.notices), *_notices(takes, gaps), *profile.notices),
    )
    profile = _with_stalls(profile, takes, seen, limits)
    if begun and begun[0].tasks == len(takes) and (cpus := sum(began.cpus or 0 for began in begun)):
        # A run that failed, or a part of one, does not show how many CPUs the work needs.
        profile = _with_cpus(profile, cpus, len(takes), limits, shows_needs=status == 0)
    return Watched(
        **vars(profile),
        command=next((take.began.command for take in takes if take.began), ()),
        exit_status=128 - status if status and status < 0 else status,
        signal=_signal_name(-status) if status and status < 0 else None,
        job_id=next((holder.job_id for take in takes for holder in take.holders.values() if holder.job_id), None),
        tasks=len(takes),
        cpu_time_s=None if cpu_s is None else round(cpu_s, 3),
        gpus_in_sight=len({(h.node, device.uuid) for take in takes for h in take.headers for device in h.devices}),
        gaps=gaps,
        is_attached=is_attached,
        is_running=is_running,
    )


def _with_cpus(profile: Profile, cpus: int, tasks: int, limits: Thresholds, *, shows_needs: bool) -> Profile:
    """Judges the command by the CPUs that its job has."""
    known = {"cpus": cpus, "sure_cores": profile.cpu_cores, "run_s": profile.run_s, "nodes": len(profile.nodes)}
    row = pl.DataFrame(
        [known | {"gpus": profile.gpus.height, "step_nodes": len(profile.nodes), "step_tasks": tasks}]
    ).cast(pl.Float64)
    hours, rules = row.select(IdleCores.hours(limits)).item(), {finding.rule for finding in profile.findings}
    stalls, profile = profile.stalls, replace(profile, facts=profile.facts | {"cpus": cpus})
    # Once the causes of the waiting are known, only some of them call for the CPUs.
    contrary = NEED_THE_HOST if stalls and stalls.header else IdleCores.silenced_by
    if not (hours and shows_needs) or rules & {*contrary}:
        return profile
    evidence = IdleCores(profile.cpu_cores or 0, cpus, None).evidence()
    finding = Finding(IdleCores.name, IdleCores.title, evidence, IdleCores.remedy, 0.0, hours)
    if stalls:
        stalls = replace(stalls, header=tuple(line for line in stalls.header if line.option == "switches"))
    return replace(profile, findings=(*profile.findings, finding), stalls=stalls)


def _with_stalls(profile: Profile, takes: Sequence[Take], seen: GpuSamples, limits: Thresholds) -> Profile:
    """Puts the causes first, and takes out what they contradict."""
    own = profile.gpus.filter(pl.col("shared_pct").fill_null(0) <= _MOST_SHARED_PCT)
    found = explain_stalls(takes, seen, own, limits)
    causes = found.findings if profile.judged_gpus else ()
    overrules = bool(causes) and found.overrules
    # These show that the GPU waits, and only guess at why. With several causes, a pause may be due to any.
    symptoms = ("starved", "periodic_pause") if len(causes) == 1 else ("starved",) if causes else ()
    others = [
        replace(finding, remedy=causes[0].remedy) if finding.rule in symptoms else finding
        for finding in profile.findings
        if not (overrules and finding.rule in OVERRULED)
    ]
    return replace(
        profile,
        findings=(*causes, *others),
        verdict=None if overrules else profile.verdict,
        stalls=found.stalls if overrules or not found.stalls else replace(found.stalls, header=()),
        phases=seen.phases.table(),
        notices=(*profile.notices, *found.notices),
    )


def _notices(takes: Sequence[Take], gaps: pl.DataFrame) -> Iterator[Notice]:
    if takes[0].began and len(takes) < takes[0].began.tasks:
        yield Notice("warning", f"This covers {len(takes)} of the step's {takes[0].began.tasks} tasks.")
    if gaps.height:
        lost_ms = gaps.group_by("node", "gpu_uuid").agg((pl.col("end") - pl.col("start")).sum().dt.total_milliseconds())
        most = format_duration(lost_ms.select(pl.max("end")).item() / 1000)
        reasons = tuple(gaps["reason"].unique(maintain_order=True)[:3])
        yield Notice("warning", f"Up to {most} of a GPU's time is missing, and in no mean.", reasons)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
