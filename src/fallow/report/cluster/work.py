"""The sentences and stacked bars that show what a cluster's GPUs did."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from fallow.analysis.cluster.cores import Cores
from fallow.analysis.cluster.distributions import STUDY as STUDY
from fallow.analysis.cluster.distributions import Distribution
from fallow.analysis.cluster.efficiency import HELD_PARTS, Efficiency
from fallow.analysis.findings.rules import WASTE
from fallow.model.units import counted
from fallow.report.cluster.study import Study
from fallow.report.render.figures import Answer, Slice, number, percent

_PARTS = {
    "down": "Down",
    "maintenance": "Maintenance",
    "reserved": "Reserved, but unused",
    "unallocated": "Unallocated",
    "others": "Other jobs",
    "unmeasured": "Allocated, not measured",
    "idle": "Allocated, but idle",
    "few_sms": "Busy, with few SMs working",
    "busy": "Busy, SMs not measured",
    "working": "Working",
}
_SOURCES = {
    "monitor": "the monitor",
    "watch": "fallow watch",
    "prometheus": "dcgm-exporter",
    "nvidia-smi": "nvidia-smi",
    "dcgmi": "dcgmi",
    "jobstats": "Jobstats",
    "slurm": "Slurm's counters",
    "generated": "generated samples",
}
# Each figure's heading, the phrase for a job below its threshold, and the phrase for the published study's share.
SPREADS = {
    "gpu_memory_peak_pct": ("Peak GPU memory", "held under {}% of a GPU's memory", "over {}%"),
    "sm_active_pct": ("Mean SM activity", "averaged under {}%", "{}%"),
    "limit_used_pct": (
        "Actual over requested duration",
        "used under {}% of the time limit",
        "{}% far off, by its own measure",
    ),
    "gpu_busy_pct": ("Mean busy time", "were busy for under {}% of the time", ""),
    "gpu_busy_peak_pct": ("Highest busy time", "never read as much as {}%", ""),
}


def source_names(sources: str) -> str:
    return " and ".join(_SOURCES.get(source, source) for source in sources.split(","))


def part_slices(work: Efficiency) -> list[Slice]:
    return _slices(dict(work.parts.select("part", "gpu_hours").rows()))


def group_slices(group: Mapping[str, Any]) -> list[Slice]:
    return _slices({part: group[f"{part}_gpu_hours"] for part in HELD_PARTS})


def coverage(work: Efficiency) -> str:
    """Says how many hours each source measured. Slurm's counters give only peaks, so they are named separately."""
    rows = work.sources.to_dicts()
    shares = [f"{percent(row['hours_pct'])} by {source_names(row['source'])}" for row in rows if row["gpu_hours"]]
    text = f"{percent(work.measured_pct)} of the {number(work.gpu_hours)} GPU-hours that jobs held were measured"
    text += (
        f": {', '.join(shares)}." if len(shares) > 1 else f", by {source_names(rows[0]['source'])}." if shares else "."
    )
    for row in work.sources.filter(source="slurm").to_dicts():
        text += f" For {counted(row['jobs'], 'job')}, Slurm's counters give only the highest readings."
    return text


def spread_sentence(spread: Distribution) -> str:
    _, did, found = SPREADS[spread.of]
    jobs = f"{percent(spread.jobs_below_pct)} of {counted(spread.jobs, 'job')}"
    text = f"{jobs}, with {percent(spread.hours_below_pct)} of their hours,"
    study = f" The study found {found.format(spread.study_jobs_pct)}." if spread.study_jobs_pct else ""
    return f"{text} {did.format(spread.below_pct)}.{study}"


def how_idle(study: Study) -> Answer | None:
    question = "How idle were the held GPUs?"
    if not (work := study.efficiency):
        return None
    if not work.measured_gpu_hours:
        text = "A job log shows what jobs held, not how hard they worked it. `fallow monitor` measures that."
        return Answer(question, "Not measured", text, None)
    idle, few = (percent(work.share_of_measured_pct(part)) for part in ("idle", "few_sms"))
    text = f"Inside jobs, GPUs did nothing for {idle} of the time, or {number(work.hours_of('idle'))} GPU-hours."
    text += f" For another {few}, they used only a few of their processors." if work.hours_of("few_sms") else ""
    more = coverage(work)
    for first in work.findings.filter(pl.col("rule").is_in(WASTE)).head(1).to_dicts():
        hours = number(first["gpu_hours"])
        more += f' Time-outs apart, the largest finding is "{first["title"]}", with up to {hours} GPU-hours.'
    caveat = f"Only {percent(work.measured_pct)} of their hours were measured." if work.measured_pct < 80 else None
    return Answer(question, idle, text, study.basis, caveat, more)


def idle_cores(cores: Cores) -> str:
    spare, known = number(cores.spare_core_hours), number(cores.known_core_hours)
    share = percent(100 * cores.known_core_hours / cores.core_hours)
    return (
        f"CPU use is known for {share} of the core-hours that jobs held. Of those {known}, jobs could have given up "
        f"{spare} and still had twice what they used."
    )


def how_idle_cores(study: Study) -> Answer | None:
    if not (cores := study.cores):
        return None
    figure = percent(100 * cores.spare_core_hours / cores.known_core_hours)
    return Answer("How many of their CPUs could jobs give up?", figure, idle_cores(cores), study.basis)


def _slices(hours: Mapping[str, float]) -> list[Slice]:
    whole = sum(hours.values())
    return [
        Slice("held_idle" if part == "idle" else part, label, hours[part], 100 * hours[part] / whole)
        for part, label in _PARTS.items()
        if hours.get(part, 0) > whole * 1e-9
    ]
