"""Cutting each GPU's time into stretches in which its holders stay the same."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import polars as pl

from fallow.model.samples.recording import Recording

# A host reading is assigned to the time of its midpoint.
SPAN_MIDDLE = (pl.col("start") + pl.col("end")) // 2
_ERA_MS = 2**50
_SCHEMA = {
    "gpu_uuid": pl.String(),
    "start": pl.Int64(),
    "end": pl.Int64(),
    "changed": pl.Int64(),
    "key": pl.List(pl.String),
    "attributed_by": pl.List(pl.String),
}


def stretches(recording: Recording) -> pl.DataFrame:
    """Cuts the spans wherever the holders change. `key` lists the holders, and `changed` is when they last changed."""
    edges: dict[str, dict[int, list[tuple[str | None, str, int]]]] = defaultdict(lambda: defaultdict(list))
    spans = [(gpu, None, "", start, end) for gpu, start, end in recording.spans.iter_rows()]
    for gpu, key, evidence, start, end in (*spans, *recording.holdings.iter_rows()):
        if start < end:
            edges[gpu][start].append((key, evidence, 1))
            edges[gpu][end].append((key, evidence, -1))
    rows = []
    for gpu, by_time in edges.items():
        depth: dict[str | None, int] = defaultdict(int)
        evidence_of: dict[str | None, str] = {}
        changed = None
        for start, end in pairwise(sorted(by_time)):
            for key, evidence, step in by_time[start]:
                depth[key] += step
                evidence_of[key] = evidence if step > 0 else evidence_of[key]
                changed = changed if key is None else start
                if not depth[key]:
                    del depth[key]
            if None in depth:
                keys = sorted(key for key in depth if key is not None)
                rows.append((gpu, start, end, changed, keys, [evidence_of[key] for key in keys]))
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def cut(rows: pl.DataFrame, grain_ms: int) -> pl.DataFrame:
    """Splits rows with `start` and `end`, so that none crosses a multiple of `grain_ms`."""
    cell = pl.int_ranges(pl.col("start") // grain_ms, (pl.col("end") - 1) // grain_ms + 1)
    rows = rows.with_columns(cell=cell).explode("cell").drop_nulls("cell")
    return rows.with_columns(
        start=pl.max_horizontal("start", pl.col("cell") * grain_ms),
        end=pl.min_horizontal("end", (pl.col("cell") + 1) * grain_ms),
    ).drop("cell")


def placed(rows: pl.DataFrame, moment: pl.Expr, pieces: pl.DataFrame) -> pl.DataFrame:
    """Sorts `rows`, and joins each to the piece of its GPU that contains `moment`. Rows in no piece are dropped.

    A piece's rows lie together, so only its edges are searched for, and samples that come in order are not copied.
    """
    labels = pieces.drop("gpu_uuid", "start", "end")
    runs = sorted(_runs(rows["gpu_uuid"]))
    if not runs or pieces.is_empty():
        return rows.clear().hstack(labels.clear())
    if len({gpu for gpu, _, _ in runs}) < len(runs):
        return placed(rows.sort("gpu_uuid", moment), moment, pieces)
    # Put all GPUs on one time axis, each shifted into an era of its own.
    eras = {gpu: nth * _ERA_MS for nth, (gpu, _, _) in enumerate(runs)}
    moments = rows.select(moment).to_series()
    axis = pl.concat((moments.slice(first, count) + eras[gpu] for gpu, first, count in runs), rechunk=True)
    rows = pl.concat((rows.slice(first, count) for _, first, count in runs), rechunk=False)
    if not axis.is_sorted():
        rows, axis = rows[axis.arg_sort()], axis.sort()
    spans = enumerate(pieces.select("gpu_uuid", "start", "end").iter_rows())
    edges = sorted((eras[gpu] + start, eras[gpu] + end, nth) for nth, (gpu, start, end) in spans if gpu in eras)
    found = axis.search_sorted(pl.Series([ms for edge in edges for ms in edge[:2]], dtype=pl.Int64), "left").to_list()
    firsts, ends = found[::2], found[1::2]
    index = _repeated([nth for _, _, nth in edges], [end - first for first, end in zip(firsts, ends, strict=True)])
    kept = (rows.slice(first, end - first) for first, end in _joined(firsts, ends))
    return pl.concat([rows.clear(), *kept], rechunk=False).hstack(labels[index])


def _runs(names: pl.Series) -> Iterator[tuple[str, int, int]]:
    """Run-length encoding: each name, the index of its first row, and its number of rows."""
    first = 0
    for run in names.rle().to_list():
        yield run["value"], first, run["len"]
        first += run["len"]


def _repeated(values: list[int], counts: list[int]) -> pl.Series:
    """Each value repeated by its count. A running sum of steps is faster for this than `repeat_by`."""
    pairs = [(value, count) for value, count in zip(values, counts, strict=True) if count]
    *firsts, length = accumulate((count for _, count in pairs), initial=0)
    steps = [after - before for before, after in pairwise([0, *(value for value, _ in pairs)])]
    zeros = pl.zeros(length, pl.Int32, eager=True)
    return zeros.scatter(firsts, steps).cum_sum() if length else zeros


def _joined(firsts: list[int], ends: list[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for first, end in zip(firsts, ends, strict=True):
        spans.append((spans.pop()[0] if spans and spans[-1][1] == first else first, end))
    return spans


def without(spans: pl.DataFrame, taken: pl.DataFrame) -> pl.DataFrame:
    """What is left of each GPU's spans outside those that are `taken`."""
    by_gpu: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for gpu, start, end in taken.sort("start").iter_rows():
        if by_gpu[gpu] and start <= by_gpu[gpu][-1][1]:
            by_gpu[gpu][-1] = by_gpu[gpu][-1][0], max(end, by_gpu[gpu][-1][1])
        else:
            by_gpu[gpu].append((start, end))
    rows = []
    for gpu, start, end in spans.iter_rows():
        for first, last in by_gpu[gpu]:
            if first < end and last > start:
                rows.append((gpu, start, first))
                start = last
        rows.append((gpu, start, end))
    return pl.DataFrame([row for row in rows if row[1] < row[2]], spans.schema, orient="row")


def narrowed(recording: Recording, spans: pl.DataFrame) -> Recording:
    """The recording cut to `spans`. Host readings are dropped too, for the times at which no GPU is left."""
    if (lost := without(recording.spans, spans)).is_empty():
        return recording
    # Find the times lost on all GPUs, by treating the node as if it had one GPU.
    reach = lost.select(gpu_uuid=pl.lit(""), start=pl.min("start"), end=pl.max("end"))
    some_lost, some_left = (rows.with_columns(gpu_uuid=pl.lit("")) for rows in (lost, spans))
    of_all = without(reach, pl.concat([without(reach, some_lost), some_left]))

    def outside(rows: pl.DataFrame, moment: pl.Expr, gone: pl.DataFrame, gpu: pl.Expr) -> pl.DataFrame:
        inside = placed(rows.with_row_index().select("index", gpu_uuid=gpu, at=moment), pl.col("at"), gone)
        return rows.with_row_index().join(inside, on="index", how="anti", maintain_order="left").drop("index")

    host = pl.lit("")
    return replace(
        recording,
        spans=spans,
        clients=outside(recording.clients, pl.col("time"), lost, pl.col("gpu_uuid")),
        host_use=outside(recording.host_use, SPAN_MIDDLE, of_all, host),
        traffic=outside(recording.traffic, SPAN_MIDDLE, of_all, host),
        gaps=outside(recording.gaps, pl.col("end"), of_all, host),
    )
