"""From a recording to what a store keeps: samples with their jobs, a timeline, processes and gaps."""

import polars as pl

from fallow.analysis.samples.stretches import SPAN_MIDDLE, cut, placed, stretches, without
from fallow.model.jobs.table import shaped
from fallow.model.samples import usage
from fallow.model.samples.devices import IDLE_BUSY_PCT, IDLE_SM_PCT, METRICS, MIB
from fallow.model.samples.recording import NETWORK, Recording
from fallow.model.samples.usage import OWN_ID, Digest, all_reasons, total, weighted_mean, with_few_sms
from fallow.model.units import MINUTE_MS

_SHORTEST_GAP_MS = 500
MIDDLE = pl.col("time") - pl.col("interval_ms") // 2
_SECONDS = pl.col("interval_ms") / 1000
_LENGTH_S = (pl.col("end") - pl.col("start")) / 1000
_MEASURED = pl.col("busy_pct").is_not_null() | pl.col("sm_active_pct").is_not_null()
_ACTIVE = ((pl.col("busy_pct") >= IDLE_BUSY_PCT) | (pl.col("sm_active_pct") >= IDLE_SM_PCT)).fill_null(False)


def digest(recording: Recording, grain_ms: int = MINUTE_MS) -> Digest:
    held = stretches(recording)
    pieces = cut(_labelled(recording, held), grain_ms).sort("gpu_uuid", "start").with_row_index("piece")
    samples = _attributed(recording, pieces)
    parts = [_gpu_timeline(recording, pieces, samples, grain_ms), *_host_timeline(recording, grain_ms)]
    timeline = pl.concat(parts, how="diagonal_relaxed")

    def finished(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
        if frame.is_empty():
            return pl.DataFrame(schema=schema)
        return shaped(frame.with_columns(node=pl.lit(recording.node), source=pl.lit(recording.source)), schema)

    return Digest(
        samples=finished(samples, usage.SAMPLES),
        host_samples=finished(_host_samples(recording), usage.HOST_SAMPLES),
        timeline=finished(timeline.sort("gpu_uuid", "start", "key"), usage.USAGE),
        processes=finished(_processes(recording), usage.PROCESSES),
        gaps=finished(_gaps(recording, samples), usage.GAPS),
    )


def _labelled(recording: Recording, held: pl.DataFrame) -> pl.DataFrame:
    jobs = recording.holders.filter(holder="job")
    ids = dict(jobs.select("key", OWN_ID).iter_rows())
    listed = [",".join(ids[key] for key in keys if key in ids) or None for keys in held["key"].to_list()]
    count = pl.col("key").list.len().cast(pl.Int64)
    return held.with_columns(
        job_ids_raw=pl.Series(listed, dtype=pl.String),
        holders=count if recording.unheld == "none" else pl.when(count > 0).then(count),
    )


def _attributed(recording: Recording, pieces: pl.DataFrame) -> pl.DataFrame:
    """Each sample once, with its piece and its jobs."""
    # A slow metric's reading covers the seconds before it, so just after a change of holder it is dropped.
    straddles = pl.col("time") - pl.col("changed") < recording.slow_interval_ms
    slow = {name: [d.uuid for d in recording.devices if name in d.slow_metrics] for name in METRICS}
    labels = pieces.select("piece", "gpu_uuid", "start", "end", "changed", "job_ids_raw", "holders")
    return placed(recording.samples, MIDDLE, labels).with_columns(
        pl.when(straddles & pl.col("gpu_uuid").is_in(gpus)).then(None).otherwise(name).alias(name)
        for name, gpus in slow.items()
        if gpus
    )


def _gpu_timeline(recording: Recording, pieces: pl.DataFrame, samples: pl.DataFrame, grain_ms: int) -> pl.DataFrame:
    index = pieces.select("piece", "gpu_uuid", "start", "end")
    figures = pieces.join(_activity(samples, index, grain_ms), on="piece", how="left")
    figures = figures.join(_health(recording, index), on="piece", how="left")
    sharers = pl.col("key").list.len().clip(lower_bound=1)
    rows = figures.with_columns(sharers=sharers, held_s=_LENGTH_S).explode("key", "attributed_by", empty_as_null=True)
    clients = placed(recording.clients, pl.col("time"), index)
    memory = clients.group_by("piece", "key", "time").agg(total(pl.col("memory_mib")))
    rows = rows.join(memory.group_by("piece", "key").agg(own_mib=pl.max("memory_mib")), on=["piece", "key"], how="left")
    rows = rows.join(recording.holders, on="key", how="left").join(_devices(recording), on="gpu_uuid", how="left")
    shared = pl.col("sharers") > 1
    return with_few_sms(rows).with_columns(
        pl.col("holder").fill_null(recording.unheld),
        pl.col("measured_s", "sm_measured_s").fill_null(0),
        gpu_s=pl.col("held_s") * pl.col("card_share") / pl.col("sharers"),
        shared_s=pl.when(shared).then("held_s").otherwise(0),
        throttled_s=pl.col("throttled") * pl.col("held_s"),
        **{name: (pl.col(name) / pl.col("sharers")).round(1) for name in ("energy_j", "idle_energy_j")},
        memory_peak_mib=pl.when(shared).then("own_mib").otherwise(pl.col("memory_peak_mib").round()),
    )


def _activity(samples: pl.DataFrame, index: pl.DataFrame, grain_ms: int) -> pl.DataFrame:
    shortest, longest = samples.select(pl.min("interval_ms"), longest=pl.max("interval_ms")).row(0)
    if longest and longest > 100:
        # A long sample is shared out among the pieces that it covers.
        start = pl.col("time") - pl.col("interval_ms")
        spans = samples.select("gpu_uuid", *METRICS, start=start, end="time", whole_ms="interval_ms")
        parts = cut(spans, grain_ms).with_columns(time="end", interval_ms=pl.col("end") - pl.col("start"))
        samples = placed(parts.drop("start", "end"), MIDDLE, index)
    is_even = shortest == longest and (longest or 0) <= 100
    readings = (pl.col("interval_ms") / pl.col("whole_ms")).sum() if "whole_ms" in samples.columns else pl.len()
    ms, is_idle = pl.col("interval_ms"), _MEASURED & ~_ACTIVE
    # Whole columns first, since arithmetic inside each group is several times slower.
    rows = samples.lazy().with_columns(
        pl.col("piece").set_sorted(),
        measured_s=ms * _MEASURED,
        sm_measured_s=ms * pl.col("sm_active_pct").is_not_null(),
        idle_s=ms * is_idle,
        energy_j=pl.col("power_w") * _SECONDS,
        idle_energy_j=pl.when(is_idle).then(pl.col("power_w") * _SECONDS),
        first_active=pl.when(_ACTIVE).then(pl.col("time") - ms),
        last_active=pl.when(_ACTIVE).then("time"),
    )
    means = {name: pl.mean(name) if is_even else weighted_mean(pl.col(name), ms) for name in METRICS}
    sums = rows.group_by("piece").agg(
        pl.sum("measured_s", "sm_measured_s", "idle_s"),
        pl.min("first_active"),
        pl.max("last_active"),
        *(total(pl.col(name)) for name in ("energy_j", "idle_energy_j")),
        memory_peak_mib=pl.max("memory_used_mib"),
        readings=readings,
        **means,
    )
    return sums.with_columns(
        pl.col(METRICS).cast(pl.Float64).round(3),
        pl.col("measured_s", "sm_measured_s") / 1000,
        idle_s=pl.when(pl.col("measured_s") > 0).then(pl.col("idle_s") / 1000),
    ).collect()


def _health(recording: Recording, index: pl.DataFrame) -> pl.DataFrame:
    readings = placed(recording.health, pl.col("time") - 1, index)
    return readings.group_by("piece").agg(
        pl.mean("sm_clock_mhz").round(),
        pl.max("corrected_errors", "uncorrected_errors"),
        temperature_peak_c=pl.max("temperature_c"),
        throttled=(pl.col("throttled_by") != "").mean(),
        throttled_by=all_reasons(pl.col("throttled_by")),
    )


def _devices(recording: Recording) -> pl.DataFrame:
    names = ("gpu_uuid", "gpu_index", "gpu_model", "gpu_memory_total_mib", "card_share", "probe")
    rows = [(d.uuid, d.index, d.model, d.memory_total_mib, d.card_share, d.probe) for d in recording.devices]
    return pl.DataFrame(rows, {name: usage.USAGE[name] for name in names}, orient="row")


def _host_timeline(recording: Recording, grain_ms: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each job's CPU time and memory, and the node's traffic. A reading counts where its middle falls."""
    cell = (SPAN_MIDDLE // grain_ms).alias("cell")
    span = (pl.min("start"), pl.max("end"), _LENGTH_S.sum().alias("host_measured_s"))
    jobs = recording.host_use.group_by("key", cell).agg(
        *span, pl.sum("cpu_s").round(2), host_memory_peak_mib=pl.max("memory_mib").round()
    )
    traffic = recording.traffic.group_by(cell).agg(
        *span, *((total(pl.col(name)) / MIB).round(1).alias(f"{name}_mib") for name in NETWORK)
    )
    return jobs.join(recording.holders, on="key"), traffic.with_columns(holder=pl.lit("node"))


def _host_samples(recording: Recording) -> pl.DataFrame:
    jobs = recording.host_use.join(recording.holders, on="key")
    jobs = jobs.with_columns(cpu_cores=pl.col("cpu_s") / _LENGTH_S, host_memory_mib="memory_mib")
    traffic = recording.traffic.with_columns((pl.col(NETWORK) / MIB / _LENGTH_S).name.suffix("_mib_s"))
    rows = pl.concat([jobs, traffic], how="diagonal").filter(pl.col("end") > pl.col("start"))
    return rows.with_columns(time="end", interval_ms=pl.col("end") - pl.col("start")).sort("key", "time")


def _processes(recording: Recording) -> pl.DataFrame:
    seen = recording.clients.group_by("gpu_uuid", "pid", "key", maintain_order=True).agg(
        pl.last("command"), start=pl.min("time"), end=pl.max("time"), memory_peak_mib=pl.max("memory_mib")
    )
    return seen.join(recording.holders, on="key", how="left", maintain_order="left")


def _gaps(recording: Recording, samples: pl.DataFrame) -> pl.DataFrame:
    """Each GPU's stretches without a sample, with the last trouble that was noted in them."""
    # Samples are grouped by GPU, and the GPU can change only where the piece does.
    may_break = (pl.col("time").diff() - pl.col("interval_ms") >= _SHORTEST_GAP_MS) | (pl.col("piece").diff() != 0)
    firsts = samples.select(may_break.fill_null(True).arg_true()).to_series()
    lasts = firsts.shift(-1, fill_value=samples.height) - 1
    starts = samples["time"][firsts] - samples["interval_ms"][firsts]
    sampled = pl.DataFrame({"gpu_uuid": samples["gpu_uuid"][firsts], "start": starts, "end": samples["time"][lasts]})
    indexes = {device.uuid: device.index for device in recording.devices}
    troubles = recording.troubles.rows()[::-1]
    holes = without(recording.spans, sampled).filter(pl.col("end") - pl.col("start") >= _SHORTEST_GAP_MS)
    reasons = []
    for gpu, first, last in holes.iter_rows():
        noted = (why for time, why, index in troubles if index in (None, indexes[gpu]) and first - 1000 <= time <= last)
        reasons.append(next(noted, "the GPU gave no reading"))
    return pl.concat([holes.with_columns(reason=pl.Series(reasons, dtype=pl.String)), recording.gaps], how="diagonal")
