"""What a watched command did with its GPUs and its host."""

import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl

from fallow.analysis.digest import digest
from fallow.analysis.findings import Finding, find, judged
from fallow.config import Thresholds
from fallow.formats.recordings import Take
from fallow.model import usage
from fallow.model.devices import METRICS
from fallow.model.notices import Notice
from fallow.model.records import NS
from fallow.model.units import HOUR, counted, format_duration
from fallow.model.usage import merged, total

_MOST_POINTS = 1200
_GPU = ("node", "gpu_uuid")


@dataclass(frozen=True)
class Watched:
    """docs/output.md describes the fields. `curves` and `host_curve` have means over `grain_s`, by `after_s`."""

    command: tuple[str, ...]
    exit_status: int | None
    signal: str | None
    job_id: str | None
    tasks: int
    nodes: tuple[str, ...]
    start: datetime
    end: datetime
    run_s: float
    cpu_time_s: float | None
    cpu_cores: float | None
    host_memory_peak_mib: int | None
    gpus_in_sight: int
    gpu_hours: float
    sm_active_pct: float | None
    busy_pct: float | None
    energy_kwh: float | None
    gpus: pl.DataFrame
    judged_gpus: int
    findings: tuple[Finding, ...]
    gaps: pl.DataFrame
    notices: tuple[Notice, ...]
    grain_s: float
    curves: pl.DataFrame
    host_curve: pl.DataFrame


def summarise_takes(takes: Sequence[Take], limits: Thresholds) -> Watched:
    spans = [(take.headers[0].clock_ns, *take.span_ns()) for take in takes]
    start_ns = min(clock + first for clock, first, _ in spans)
    run_s = (max(clock + last for clock, _, last in spans) - start_ns) / NS
    interval_ms = takes[0].headers[0].interval_ms
    grain_ms = interval_ms * max(1, math.ceil(run_s * 1000 / interval_ms / _MOST_POINTS))
    timeline, gaps = _digested(takes, grain_ms)
    own = timeline.filter(pl.col("holder").is_in(("job", "outside")))
    rows, host = own.drop_nulls("gpu_uuid"), own.filter(pl.col("gpu_uuid").is_null())
    gpus = merged(rows, _GPU).sort("node", "gpu_index", "gpu_uuid")
    whole = merged(rows, ["source"]).select(pl.col("gpu_s", "sm_active_pct", "busy_pct", "energy_j").first()).row(0)
    after_s = ((pl.col("start").dt.epoch("ms") - start_ns // 1_000_000) / 1000).clip(lower_bound=0)
    host_curve = _host_curve(host, after_s, grain_ms)
    ends = [take.ended for take in takes if take.ended]
    finished = len(ends) == len(takes)
    status = max((ended.status for ended in ends), key=abs) if finished else None
    cpu_s = max(sum(ended.cpu_s for ended in ends), float(host["cpu_s"].sum())) if ends or host.height else None
    peaks = [*(ended.memory_peak_mib for ended in ends), host_curve.select(pl.max("memory_mib")).item()]
    return Watched(
        command=next((take.began.command for take in takes if take.began), ()),
        exit_status=128 - status if status and status < 0 else status,
        signal=_signal_name(-status) if status and status < 0 else None,
        job_id=next((holder.job_id for take in takes for holder in take.holders.values() if holder.job_id), None),
        tasks=len(takes),
        nodes=tuple(sorted({take.headers[0].node for take in takes})),
        start=datetime.fromtimestamp(start_ns / NS, UTC),
        end=datetime.fromtimestamp(start_ns / NS + run_s, UTC),
        run_s=round(run_s, 3),
        cpu_time_s=None if cpu_s is None else round(cpu_s, 3),
        cpu_cores=round(cpu_s / run_s, 3) if cpu_s is not None and run_s else None,
        host_memory_peak_mib=max((round(peak) for peak in peaks if peak), default=None),
        gpus_in_sight=len({(h.node, device.uuid) for take in takes for h in take.headers for device in h.devices}),
        gpu_hours=(whole[0] or 0) / HOUR,
        sm_active_pct=whole[1] and round(whole[1], 2),
        busy_pct=whole[2] and round(whole[2], 2),
        energy_kwh=whole[3] and whole[3] / 3.6e6,
        gpus=_described(gpus),
        judged_gpus=judged(gpus, limits).height,
        findings=find(gpus, limits),
        gaps=gaps,
        notices=(*(notice for take in takes for notice in take.notices), *_notices(takes, gpus, gaps)),
        grain_s=grain_ms / 1000,
        curves=_curves(rows, after_s),
        host_curve=host_curve,
    )


def _digested(takes: Sequence[Take], grain_ms: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    timelines, gaps = [pl.DataFrame(schema={**usage.USAGE, "task": pl.Int32})], [pl.DataFrame(schema=usage.GAPS)]
    for task, take in enumerate(takes):
        for recording in take:
            if recording.spans.height or recording.host_use.height:
                found = digest(recording, grain_ms)
                timelines.append(found.timeline.with_columns(task=pl.lit(task, pl.Int32)))
                gaps.append(found.gaps.drop_nulls("gpu_uuid"))
    return pl.concat(timelines), pl.concat(gaps).drop("source").sort("start")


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


def _curves(rows: pl.DataFrame, after_s: pl.Expr) -> pl.DataFrame:
    """A lone empty point is only a sample that fell just across an edge, and would break the line."""
    empty = pl.col("measured_s") == 0
    lone = empty & ~empty.shift(1).over(_GPU).fill_null(False) & ~empty.shift(-1).over(_GPU).fill_null(False)
    rows = rows.sort(*_GPU, "start").filter(~lone)
    return rows.select(*_GPU, after_s.alias("after_s"), *METRICS, "memory_peak_mib")


def _host_curve(host: pl.DataFrame, after_s: pl.Expr, grain_ms: int) -> pl.DataFrame:
    """All tasks together. Each looks at its own moments, about once a second."""
    step_s = 2 * max(1, grain_ms / 1000) if host["task"].n_unique() > 1 else grain_ms / 1000
    by_task = (
        host.filter(pl.col("host_measured_s") > 0)
        .group_by("task", after_s=after_s // step_s * step_s)
        .agg(cpu_cores=pl.sum("cpu_s") / pl.sum("host_measured_s"), memory_mib=pl.max("host_memory_peak_mib"))
    )
    return by_task.group_by("after_s").agg(total(pl.col("cpu_cores")), total(pl.col("memory_mib"))).sort("after_s")


def _notices(takes: Sequence[Take], gpus: pl.DataFrame, gaps: pl.DataFrame) -> list[Notice]:
    notices = []
    if takes[0].began and len(takes) < takes[0].began.tasks:
        notices.append(Notice("warning", f"This covers {len(takes)} of the step's {takes[0].began.tasks} tasks."))
    if gaps.height:
        lost_s = gaps.group_by(_GPU).agg(s=(pl.col("end") - pl.col("start")).sum().dt.total_milliseconds() / 1000)
        text = f"Up to {format_duration(lost_s.select(pl.max('s')).item())} of a GPU's time is missing, and in no mean."
        notices.append(Notice("warning", text, tuple(gaps["reason"].unique(maintain_order=True)[:3])))
    if shared := gpus.filter(pl.col("shared_s") > 0).height:
        text = f"Others also used {counted(shared, 'GPU')}. There, all but peak memory is the whole card's."
        notices.append(Notice("warning", text))
    if throttled := gpus.filter(pl.col("throttled_s") > 0.1 * pl.col("held_s")).height:
        reasons = sorted({name for names in gpus["throttled_by"].drop_nulls() for name in names.split(",")})
        notices.append(Notice("note", f"The clocks of {counted(throttled, 'GPU')} were held down.", tuple(reasons)))
    if gpus.filter(pl.col("sm_measured_s") == 0, pl.col("measured_s") > 1).height:
        text = "SM activity is not measured here, and busy time can read 100% with one SM at work. See: fallow doctor"
        notices.append(Notice("note", text))
    return notices


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
