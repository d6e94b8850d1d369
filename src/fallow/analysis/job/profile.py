"""What one run did with its GPUs and its host, whether it was watched, logged or monitored."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import polars as pl

from fallow.analysis.findings.bounds import Verdict, verdict_of
from fallow.analysis.findings.facts import facts_of_one, run_facts
from fallow.analysis.findings.rules import Finding, findings_of
from fallow.analysis.job.trace import Trace, trace_of
from fallow.analysis.periods.phases import search_pieces
from fallow.analysis.periods.pieces import pending_pieces
from fallow.analysis.samples.digest import digest
from fallow.analysis.samples.measured import Measured
from fallow.analysis.stalls.phases import PHASES
from fallow.analysis.stalls.study import Stalls
from fallow.config import Thresholds
from fallow.model.jobs.history import History
from fallow.model.notices import Notice
from fallow.model.samples.devices import METRICS
from fallow.model.samples.recording import Recording
from fallow.model.samples.usage import GAPS, PERIODS, USAGE, merged, total
from fallow.model.units import counted
from fallow.store.raw import RawSamples, SpanMs

MOST_GPUS_SHOWN = 16
_GPU = ("node", "gpu_uuid")
_HOST_POINTS = 1200
_MOST_ROWS = 1200


@dataclass(frozen=True)
class Profile:
    """docs/output.md describes the fields. The last three are for views, and may change."""

    nodes: tuple[str, ...]
    start: datetime | None
    end: datetime | None
    run_s: float | None
    cpu_cores: float | None
    host_memory_peak_mib: int | None
    gpu_hours: float | None
    measured_pct: float | None
    wasted_gpu_hours: float | None
    sm_active_pct: float | None
    busy_pct: float | None
    energy_kwh: float | None
    gpus: pl.DataFrame
    judged_gpus: int
    periods: pl.DataFrame
    findings: tuple[Finding, ...]
    verdict: Verdict | None
    stalls: Stalls | None
    phases: pl.DataFrame
    notices: tuple[Notice, ...]
    facts: dict[str, Any]
    trace: Trace
    host_curve: pl.DataFrame


def profile_of(
    facts: dict[str, Any], measured: Measured, timeline: pl.DataFrame, raw: RawSamples, span: SpanMs, limits: Thresholds
) -> Profile:
    """`measured` and `timeline` have only this run's rows. Host rows of `timeline` add up over its column `task`."""
    gpus = merged(measured.usage.drop_nulls("gpu_uuid"), _GPU).sort("node", "gpu_index", "gpu_uuid")
    periods = measured.periods_of_runs(limits).drop("run")
    described, findings = _described(gpus), findings_of(facts)
    shown = _shown(described, periods["lagging_gpu_uuid"].drop_nulls())
    return Profile(
        nodes=tuple(measured.usage["node"].unique().sort()),
        start=datetime.fromtimestamp(span[0] / 1000, UTC) if span[0] else None,
        end=datetime.fromtimestamp(span[1] / 1000, UTC) if span[0] and not facts["is_running"] else None,
        run_s=facts["run_s"],
        cpu_cores=facts["cpu_cores"] and round(facts["cpu_cores"], 3),
        host_memory_peak_mib=facts["host_memory_peak_mib"],
        gpu_hours=facts["gpu_hours"],
        measured_pct=facts["measured_pct"],
        wasted_gpu_hours=facts["wasted_gpu_hours"],
        sm_active_pct=facts["sm_active_pct"],
        busy_pct=facts["gpu_busy_pct"],
        energy_kwh=facts["energy_kwh"],
        gpus=described,
        judged_gpus=facts["judged_gpus"] or 0,
        periods=periods,
        findings=findings,
        verdict=verdict_of(facts, [finding.rule for finding in findings]),
        stalls=None,
        phases=pl.DataFrame(schema=PHASES),
        notices=tuple(_notices(gpus)),
        facts=facts,
        trace=trace_of(shown, timeline, raw, span),
        host_curve=_host_curve(timeline.filter(pl.col("gpu_uuid").is_null(), pl.col("host_measured_s") > 0), span),
    )


def profile_recordings(
    tasks: Sequence[Iterable[Recording]], span: SpanMs, limits: Thresholds
) -> tuple[Profile, pl.DataFrame]:
    """The profile and GPU gaps of a run whose samples are in a file, and not in a store.

    All use by jobs or by users outside Slurm counts as this run's.
    """
    grain_ms = 1000 * max(1, math.ceil((span[1] - span[0]) / 1000 / _MOST_ROWS))
    timelines, gaps = [pl.DataFrame(schema={**USAGE, "task": pl.Int32})], [pl.DataFrame(schema=GAPS)]
    raw = RawSamples()
    for task, recordings in enumerate(tasks):
        for recording in recordings:
            if recording.spans.height or recording.host_use.height:
                found = digest(recording, grain_ms)
                raw.keep(found)
                timelines.append(found.timeline.with_columns(task=pl.lit(task, pl.Int32)))
                gaps.append(found.gaps.drop_nulls("gpu_uuid"))
    own = pl.concat(timelines).filter(pl.col("holder").is_in(("job", "outside")))
    rows = own.drop("task").with_columns(job_start=pl.lit(None, USAGE["job_start"]))
    periods = search_pieces(pending_pieces(rows, pl.DataFrame(schema=PERIODS)), raw)
    measured = Measured.of_one_run(rows, periods)
    facts = facts_of_one(run_facts(History().jobs, measured, None, limits)) | {"run_s": (span[1] - span[0]) / 1000}
    return profile_of(facts, measured, own, raw, span, limits), pl.concat(gaps).drop("source").sort("start")


def _described(gpus: pl.DataFrame) -> pl.DataFrame:
    def share(part: str, whole: str) -> pl.Expr:
        return pl.when(pl.col(whole) > 0).then(100 * pl.col(part) / pl.col(whole)).round(1)

    return gpus.select(
        *("node", "gpu_index", "gpu_uuid", "gpu_model", "probe"),
        share("measured_s", "held_s").alias("measured_pct"),
        share("shared_s", "held_s").alias("shared_pct"),
        share("idle_s", "measured_s").alias("idle_pct"),
        pl.col(METRICS).cast(pl.Float64).round(2),
        *("memory_peak_mib", "gpu_memory_total_mib", "temperature_peak_c", "throttled_by", "uncorrected_errors"),
    )


def _shown(gpus: pl.DataFrame, lagging: pl.Series) -> list[tuple[str, str]]:
    """The GPUs to plot: the least and the most active, and any that lags."""
    rank = pl.coalesce("sm_active_pct", "busy_pct", 0).rank("ordinal")
    lags = pl.col("gpu_uuid").is_in(lagging.implode())
    nearness = pl.when(lags).then(0).otherwise(pl.min_horizontal(rank, pl.len() + 1 - rank))
    return gpus.filter(nearness.rank("ordinal") <= MOST_GPUS_SHOWN).select(_GPU).rows()


def _host_curve(host: pl.DataFrame, span: SpanMs) -> pl.DataFrame:
    """CPU and memory of all tasks by `after_s`. Tasks are read at different moments, so a step spans two readings."""
    reading_s = host.select(pl.median("host_measured_s")).item() or 1
    step_s = max(reading_s * min(2, host["task"].n_unique()), (span[1] - span[0]) / 1000 / _HOST_POINTS)
    after_s = ((pl.col("start").dt.epoch("ms") - span[0]) / 1000).clip(lower_bound=0)
    by_task = host.group_by("task", after_s=after_s // step_s * step_s).agg(
        cpu_cores=pl.sum("cpu_s") / pl.sum("host_measured_s"), memory_mib=pl.max("host_memory_peak_mib")
    )
    return by_task.group_by("after_s").agg(total(pl.col("cpu_cores")), total(pl.col("memory_mib"))).sort("after_s")


def _notices(gpus: pl.DataFrame) -> Iterable[Notice]:
    if shared := gpus.filter(pl.col("shared_s") > 0.001 * pl.col("held_s")).height:
        text = f"Others also used {counted(shared, 'GPU')}. There, all but peak memory is the whole card's."
        yield Notice("warning", text)
    if gpus.filter(pl.col("sm_measured_s") == 0, pl.col("measured_s") > 1).height:
        text = "SM activity is not measured here, and busy time can read 100% with one SM at work. See: fallow doctor"
        yield Notice("note", text)
