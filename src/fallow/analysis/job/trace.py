"""A job's GPUs over time, small enough for a page: all of it thinned, and every sample around its stalls."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from fallow.analysis.samples.stretches import cut
from fallow.model.samples.usage import SERIES
from fallow.model.units import MINUTE_MS
from fallow.store.raw import RawSamples, SpanMs

# Limits over all GPUs together. On a page, each series takes one byte for a sample and three for a bucket.
_MOST_BUCKETS, _MOST_SAMPLES = 110_000, 640_000
_WINDOW_MS, _MOST_MARKS, _LEAST_DROP_PCT = 120_000, 60, 10
_CLOSE_UP_NODE_MS = 240 * MINUTE_MS
_COLUMNS = ("gpu_uuid", "interval_ms", *(name for made in SERIES.values() for name in made.meta.root_names()))
_FIGURES = {"least": pl.min, "mean": pl.mean, "most": pl.max}
c = pl.col


@dataclass(frozen=True)
class Trace:
    """Times count from `start_ms`, and GPUs by their place in `gpus`, which has each one's node and UUID.

    `buckets` has `gpu`, `at` in steps of `bucket_ms`, and each series' least, mean and most. `samples` has `gpu`, `at`
    in steps of `sample_ms`, and the series, inside the `windows`. `marks_ms` are moments at which activity drops.
    """

    gpus: tuple[tuple[str, str], ...]
    start_ms: int
    length_ms: int
    bucket_ms: int
    buckets: pl.DataFrame
    sample_ms: int
    samples: pl.DataFrame
    windows: tuple[SpanMs, ...]
    marks_ms: tuple[int, ...]
    has_expired: bool


def trace_of(gpus: Sequence[tuple[str, str]], timeline: pl.DataFrame, raw: RawSamples, span: SpanMs) -> Trace:
    """Builds the trace. The timeline says when each GPU was the job's, and its means replace expired raw samples."""
    start_ms, length_ms = span[0], max(1, span[1] - span[0])
    timeline = _placed(gpus, timeline, start_ms)
    reader = _Reader(_held(timeline), raw, start_ms)
    first = next(reader.read([(0, length_ms)]), None)
    sample_ms = max(100, round(first.select(pl.median("interval_ms")).item())) if first is not None else MINUTE_MS
    count = max(1, len(gpus))
    fits = length_ms / sample_ms * count <= _MOST_SAMPLES
    bucket_ms = sample_ms * math.ceil(length_ms / sample_ms / (2000 if fits else min(20_000, _MOST_BUCKETS // count)))
    partial = [_thinned(rows, bucket_ms) for rows in reader.read([(0, length_ms)])]
    coarse = _from_timeline(timeline, bucket_ms)
    if partial:
        sampled = _joined(pl.concat(partial))
        edges = sampled.group_by("gpu").agg(first=pl.min("at"))
        coarse = coarse.join(edges, on="gpu", how="left").filter((c("at") < c("first")).fill_null(True)).drop("first")
        buckets = pl.concat([coarse, sampled], how="vertical_relaxed").sort("gpu", "at")
    else:
        sampled, buckets = coarse.clear(), coarse.sort("gpu", "at")
    window_ms = bucket_ms * max(3, math.ceil(_WINDOW_MS / bucket_ms))
    marks = _drops(sampled, _MOST_MARKS if fits else max(1, _MOST_SAMPLES // count * sample_ms // window_ms))
    marks_ms = [at * bucket_ms for at in marks["at"]]
    windows = [(0, length_ms)] if fits else _around(marks_ms, window_ms, bucket_ms, length_ms)
    in_windows = reader.read(windows if partial else [])
    samples = [rows.select("gpu", *SERIES, at=c("middle") // sample_ms) for rows in in_windows]
    return Trace(
        gpus=tuple(gpus),
        start_ms=start_ms,
        length_ms=length_ms,
        bucket_ms=bucket_ms,
        buckets=buckets,
        sample_ms=sample_ms,
        samples=pl.concat(samples) if samples else pl.DataFrame(),
        windows=tuple(windows) if samples else (),
        marks_ms=tuple(ms for ms, drop in zip(marks_ms, marks["drop"], strict=True) if drop >= _LEAST_DROP_PCT),
        has_expired=coarse.height * bucket_ms > MINUTE_MS * count or not partial,
    )


def longest_close_up_ms(gpus: Sequence[tuple[str, str]]) -> int:
    """A file holds all of a node's GPUs, so the cost of reading grows with the nodes."""
    return _CLOSE_UP_NODE_MS // max(1, len({node for node, _ in gpus}))


def close_up(
    gpus: Sequence[tuple[str, str]], timeline: pl.DataFrame, raw: RawSamples, start_ms: int, window: SpanMs, steps: int
) -> tuple[int, int, pl.DataFrame]:
    """The lengths of a sample and a bucket, and the buckets as in `Trace`, for a window of about `steps`."""
    parts = list(_Reader(_held(_placed(gpus, timeline, start_ms)), raw, start_ms).read([window]))
    if not parts:
        return MINUTE_MS, MINUTE_MS, pl.DataFrame()
    sample_ms = max(100, round(parts[0].select(pl.median("interval_ms")).item()))
    bucket_ms = sample_ms * math.ceil((window[1] - window[0]) / sample_ms / steps)
    return sample_ms, bucket_ms, _joined(_thinned(pl.concat(parts), bucket_ms))


def _placed(gpus: Sequence[tuple[str, str]], timeline: pl.DataFrame, start_ms: int) -> pl.DataFrame:
    places = pl.DataFrame(list(gpus), {"node": pl.String, "gpu_uuid": pl.String}, orient="row").with_row_index("gpu")
    return timeline.join(places, on=["node", "gpu_uuid"]).with_columns(c("start", "end").dt.epoch("ms") - start_ms)


def _held(timeline: pl.DataFrame) -> pl.DataFrame:
    """The stretches in which each GPU was the job's. Between two of them it may have been someone else's."""
    follows_break = (c("start") > c("end").cum_max().shift().over("gpu")).fill_null(True)
    rows = timeline.sort("gpu", "start").with_columns(stretch=follows_break.cum_sum())
    return rows.group_by("node", "gpu_uuid", "gpu", "stretch").agg(since=pl.min("start"), until=pl.max("end"))


@dataclass(frozen=True)
class _Reader:
    held: pl.DataFrame
    raw: RawSamples
    start_ms: int

    def read(self, windows: Sequence[SpanMs]) -> Iterator[pl.DataFrame]:
        """The job's samples whose `middle` is in a window."""
        spans = [(self.start_ms + since, self.start_ms + until) for since, until in windows]
        for (node,), held in self.held.sort("gpu").partition_by("node", as_dict=True).items():
            for _, rows in self.raw.chunks("samples", str(node), spans, _COLUMNS):
                middle = c("time") - c("interval_ms") // 2 - self.start_ms
                rows = rows.select("gpu_uuid", "interval_ms", middle=middle, **SERIES)
                first, last = rows.select(a=pl.min("middle"), b=pl.max("middle")).row(0)
                near = (c("middle").is_between(a, b, "left") for a, b in windows if a <= last and b > first)
                stretches = held.filter(c("since") <= last, c("until") > first).drop("stretch")
                rows = rows.filter(pl.any_horizontal(False, *near)).join(stretches, on="gpu_uuid")
                if (rows := rows.filter(c("middle").is_between("since", "until", "left"))).height:
                    yield rows


def _thinned(rows: pl.DataFrame, bucket_ms: int) -> pl.DataFrame:
    series = c(*SERIES)
    return rows.group_by("gpu", at=c("middle") // bucket_ms).agg(
        series.min().name.suffix(" least"),
        series.sum().name.suffix(" sum"),
        series.count().name.suffix(" count"),
        series.max().name.suffix(" most"),
    )


def _joined(partial: pl.DataFrame) -> pl.DataFrame:
    """Merges the partial buckets from `_thinned`, since one bucket can span two files."""
    figures = []
    for name in SERIES:
        mean = (pl.sum(f"{name} sum") / pl.sum(f"{name} count")).fill_nan(None)
        figures += [pl.min(f"{name} least"), mean.alias(f"{name} mean"), pl.max(f"{name} most")]
    return partial.group_by("gpu", "at").agg(figures)


def _from_timeline(timeline: pl.DataFrame, bucket_ms: int) -> pl.DataFrame:
    rows = timeline.filter(c("end") > c("start"), c("start") >= 0, c("measured_s") > 0)
    rows = cut(rows.select("gpu", "start", "end", peak=c("memory_peak_mib"), **SERIES), bucket_ms)
    figures = (figure(name).alias(f"{name} {which}") for name in SERIES for which, figure in _FIGURES.items())
    buckets = rows.group_by("gpu", at=c("start") // bucket_ms).agg(pl.max("peak"), *figures)
    return buckets.with_columns(pl.max_horizontal("memory most", "peak")).drop("peak")


def _drops(buckets: pl.DataFrame, count: int) -> pl.DataFrame:
    """In each of `count` equal stretches, the bucket at which the GPUs' mean activity falls most."""
    mean, least, most = (pl.coalesce(f"sm {which}", f"busy {which}").mean() for which in ("mean", "least", "most"))
    levels = buckets.group_by("at").agg(level=mean, swing=most - least).sort("at")
    # Where the stalls are shorter than a bucket, they show only in its swing.
    drop = pl.max_horizontal(-c("level").diff(), c("swing") / 4).fill_null(0)
    stretch = (c("at") - pl.min("at")) * count // (pl.max("at") - pl.min("at") + 1)
    deepest = levels.select("at", drop=drop, stretch=stretch).sort("drop", "at", descending=[True, False])
    return deepest.unique("stretch", keep="first").sort("at")


def _around(marks_ms: list[int], window_ms: int, bucket_ms: int, length_ms: int) -> list[SpanMs]:
    windows: list[SpanMs] = []
    for mark in marks_ms:
        since = max(0, mark - window_ms // 3 // bucket_ms * bucket_ms)
        until = min(length_ms, since + window_ms)
        since = windows.pop()[0] if windows and since <= windows[-1][1] else since
        windows.append((since, until))
    return windows
