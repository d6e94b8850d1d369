"""Rules that say what a job did with its GPUs that could be better. docs/watch.md gives their thresholds."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from fallow.config import Thresholds
from fallow.model.units import HOUR, counted, format_duration, format_mib


@dataclass(frozen=True)
class Finding:
    """`gpu_hours` are at stake: the most that the remedy could free. Findings can overlap, so they do not add."""

    rule: str
    title: str
    evidence: str
    remedy: str
    gpu_hours: float


# A rule gets a row of USAGE for each GPU that can be judged.
Rule = Callable[[pl.DataFrame, Thresholds], Finding | None]
_UNUSED = pl.col("first_active").is_null()
_HOURS = pl.col("measured_s") * pl.col("card_share") / HOUR


def judged(gpus: pl.DataFrame, limits: Thresholds) -> pl.DataFrame:
    """A shared card's figures are not the job's own, and what was mostly unmeasured could have been anything."""
    measured = pl.col("measured_s")
    return gpus.filter(
        measured >= limits.least_measured_s,
        measured >= 0.8 * pl.col("held_s"),
        pl.col("shared_s") <= 0.1 * pl.col("held_s"),
    )


def find(gpus: pl.DataFrame, limits: Thresholds) -> tuple[Finding, ...]:
    """Most hours first."""
    known = judged(gpus, limits)
    rules = (*_RULES_FOR_ANY_GPU, *(_RULES_FOR_ALL_GPUS if known.height == gpus.height else ()))
    found = (rule(known, limits) for rule in rules if known.height)
    return tuple(sorted((finding for finding in found if finding), key=lambda finding: -finding.gpu_hours))


def _never_used(gpus: pl.DataFrame, limits: Thresholds) -> Finding | None:
    if not gpus.select((_UNUSED & ~_holds_memory(limits)).all()).item():
        return None
    evidence = f"{counted(gpus.height, 'GPU')} did nothing in {format_duration(_mean(gpus, 'measured_s'))}."
    remedy = "Check that the program was built for the GPU and finds it, or ask for none."
    return Finding("never_used", "Never used the GPU", evidence, remedy, _sum(gpus, _HOURS))


def _unused_gpus(gpus: pl.DataFrame, _: Thresholds) -> Finding | None:
    unused = gpus.filter(_UNUSED)
    if not 0 < unused.height < gpus.height:
        return None
    evidence = f"{unused.height} of its {gpus.height} GPUs did nothing."
    remedy = f"Ask for {counted(gpus.height - unused.height, 'GPU')}, or start a process on each."
    return Finding("unused_gpus", "Uses only some of its GPUs", evidence, remedy, _sum(unused, _HOURS))


def _idle_memory(gpus: pl.DataFrame, limits: Thresholds) -> Finding | None:
    idle = gpus.filter(_mostly_idle(limits), _holds_memory(limits))
    if idle.is_empty():
        return None
    share = _sum(idle, pl.col("idle_s")) / _sum(idle, pl.col("measured_s"))
    held = format_mib(_mean(idle, "memory_used_mib"))
    evidence = f"{counted(idle.height, 'GPU')} held {held} on average, and did nothing for {share:.0%} of the time."
    remedy = "End the job when its work is done, and do steps that need no GPU in a job without one."
    hours = _sum(idle, pl.col("idle_s") * pl.col("card_share") / HOUR)
    return Finding("idle_memory", "Holds memory while idle", evidence, remedy, hours)


def _idle_head(gpus: pl.DataFrame, limits: Thresholds) -> Finding | None:
    idle_s = _idle_edge(gpus, pl.min("first_active") - pl.min("start"), limits)
    remedy = "Download, unpack and compile beforehand, in a job without GPUs."
    return _edge_finding(gpus, idle_s, "idle_head", "Idle at the start", "first", remedy)


def _idle_tail(gpus: pl.DataFrame, limits: Thresholds) -> Finding | None:
    idle_s = _idle_edge(gpus, pl.max("end") - pl.max("last_active"), limits)
    remedy = "End the job when the GPUs are done, and process the results in a job without them."
    return _edge_finding(gpus, idle_s, "idle_tail", "Idle at the end", "last", remedy)


def _few_sms(gpus: pl.DataFrame, limits: Thresholds) -> Finding | None:
    busy, active = pl.col("busy_pct"), pl.col("sm_active_pct")
    thin = gpus.filter(busy >= limits.few_sms_busy_pct, 100 * active / busy < limits.few_sms_pct)
    if thin.is_empty():
        return None
    evidence = (
        f"{counted(thin.height, 'GPU')} read {_mean(thin, 'busy_pct'):.0f}% busy, "
        f"with {_mean(thin, 'sm_active_pct'):.1f}% of the SMs active."
    )
    remedy = (
        "Give each kernel more to do, with larger batches or grids. A GPU that spins waiting for others looks the same."
    )
    return Finding(
        "few_sms", "Busy, but almost no SMs work", evidence, remedy, _sum(thin, _HOURS * (busy - active) / 100)
    )


def _would_share(gpus: pl.DataFrame, limits: Thresholds) -> Finding | None:
    """Busy time decides, because a card switches between processes for every kernel, however small."""
    memory_pct = 100 * pl.col("memory_peak_mib") / pl.col("gpu_memory_total_mib")
    used = gpus.filter(~_UNUSED)
    active_s = (pl.col("last_active") - pl.col("first_active")).dt.total_milliseconds() / 1000
    busy_pct = (pl.col("busy_pct") * pl.col("measured_s") / active_s).clip(upper_bound=100)
    light = used.filter(busy_pct <= limits.light_busy_pct, memory_pct <= limits.light_memory_pct)
    if used.height != 1 or light.is_empty():
        return None
    busy, memory = light.select(busy_pct, memory_pct).row(0)
    evidence = (
        f"While at work it was {busy:.0f}% busy, and it needed at most {max(1, memory):.0f}% of the card's memory."
    )
    remedy = "Run several such commands on one GPU at once, or ask for a shard or a MIG slice."
    return Finding(
        "would_share", "Would fit a shared GPU", evidence, remedy, _sum(light, _HOURS) * (1 - max(busy, memory) / 100)
    )


_RULES_FOR_ANY_GPU: tuple[Rule, ...] = (_idle_memory, _few_sms)
# These speak of the whole job, and a GPU that cannot be judged may have done the work.
_RULES_FOR_ALL_GPUS: tuple[Rule, ...] = (_never_used, _unused_gpus, _idle_head, _idle_tail, _would_share)


def _mostly_idle(limits: Thresholds) -> pl.Expr:
    return 100 * pl.col("idle_s") / pl.col("measured_s") >= limits.mostly_idle_pct


def _holds_memory(limits: Thresholds) -> pl.Expr:
    return (pl.col("memory_used_mib") >= limits.held_memory_mib).fill_null(False)


def _idle_edge(gpus: pl.DataFrame, span: pl.Expr, limits: Thresholds) -> float:
    """Seconds in which no GPU was active, less all that went unmeasured. 0 if that is too little to matter."""
    unmeasured_s = (pl.col("held_s") - pl.col("measured_s")).max()
    idle_s: float = gpus.select(span.dt.total_milliseconds() / 1000 - unmeasured_s).item() or 0
    return idle_s if idle_s >= max(limits.idle_edge_s, limits.idle_edge_pct / 100 * _mean(gpus, "held_s")) else 0


def _edge_finding(gpus: pl.DataFrame, idle_s: float, rule: str, title: str, which: str, remedy: str) -> Finding | None:
    evidence = f"No GPU did anything in the {which} {format_duration(idle_s)}."
    return Finding(rule, title, evidence, remedy, _sum(gpus, pl.col("card_share")) * idle_s / HOUR) if idle_s else None


def _sum(gpus: pl.DataFrame, values: pl.Expr) -> float:
    return float(gpus.select(values.sum()).item())


def _mean(gpus: pl.DataFrame, column: str) -> float:
    return float(gpus.select(pl.mean(column)).item())
