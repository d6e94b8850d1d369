"""What a watched command did with its GPUs and its host."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from fallow.analysis.findings.rules import OVERRULED, Finding
from fallow.analysis.findings.rules.idle_cores import IdleCores
from fallow.analysis.job.profile import Profile, profile_recordings
from fallow.analysis.stalls.study import GpuSamples, explain_stalls
from fallow.config import Thresholds
from fallow.formats.samples.takes import Take
from fallow.model.notices import Notice
from fallow.model.units import format_duration

_MOST_SHARED_PCT = 10
# These show that the GPU waits. Their own remedies are guesses at why.
_SYMPTOMS = ("starved", "periodic_pause")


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
    seen, begun = GpuSamples(), [take.began for take in takes if take.began]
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
    if begun and begun[0].tasks == len(takes) and (cpus := sum(began.cpus or 0 for began in begun)):
        # A run that failed, or a part of one, does not show how many CPUs the work needs.
        profile = _with_cpus(profile, cpus, limits, shows_needs=status == 0)
    profile = _with_stalls(profile, takes, seen, limits)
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


def _with_cpus(profile: Profile, cpus: int, limits: Thresholds, *, shows_needs: bool) -> Profile:
    """Judges the command by the CPUs that its job has."""
    known = {"cpus": cpus, "sure_cores": profile.cpu_cores, "run_s": profile.run_s, "nodes": len(profile.nodes)}
    row = pl.DataFrame([known | {"gpus": profile.gpus.height, "step_nodes": len(profile.nodes)}]).cast(pl.Float64)
    hours, findings = row.select(IdleCores.hours(limits)).item(), profile.findings
    if hours and shows_needs and not any(finding.rule in IdleCores.silenced_by for finding in findings):
        evidence = IdleCores(profile.cpu_cores or 0, cpus).evidence()
        findings += (Finding(IdleCores.name, IdleCores.title, evidence, IdleCores.remedy, 0.0, hours),)
    return replace(profile, facts=profile.facts | {"cpus": cpus}, findings=findings)


def _with_stalls(profile: Profile, takes: Sequence[Take], seen: GpuSamples, limits: Thresholds) -> Profile:
    """Puts the causes first, and takes out what they contradict."""
    own = profile.gpus.filter(pl.col("shared_pct").fill_null(0) <= _MOST_SHARED_PCT)
    found, phases = explain_stalls(takes, seen, own, limits)
    causes = found.findings if profile.judged_gpus else ()
    overrules = bool(causes) and found.overrules
    others = [
        replace(finding, remedy=causes[0].remedy) if causes and finding.rule in _SYMPTOMS else finding
        for finding in profile.findings
        if not (overrules and finding.rule in OVERRULED)
    ]
    return replace(
        profile,
        findings=(*causes, *others),
        verdict=None if overrules else profile.verdict,
        stalls=found.stalls if overrules or not found.stalls else replace(found.stalls, header=()),
        phases=phases,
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
