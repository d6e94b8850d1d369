"""Cutting each GPU's time into stretches in which its holders stay the same."""

from collections import defaultdict
from itertools import pairwise

import polars as pl

from fallow.model.recording import Recording

_SCHEMA = {
    "gpu_uuid": pl.String(),
    "start": pl.Int64(),
    "end": pl.Int64(),
    "changed": pl.Int64(),
    "key": pl.List(pl.String),
    "attributed_by": pl.List(pl.String),
}


def stretches(recording: Recording) -> pl.DataFrame:
    """They cover the spans exactly. `key` lists the holders, and `changed` is when they last changed."""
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
    """Rows with `start` and `end`, repeated so that none crosses a multiple of the grain."""
    cell = pl.int_ranges(pl.col("start") // grain_ms, (pl.col("end") - 1) // grain_ms + 1)
    rows = rows.with_columns(cell=cell).explode("cell").drop_nulls("cell")
    return rows.with_columns(
        start=pl.max_horizontal("start", pl.col("cell") * grain_ms),
        end=pl.min_horizontal("end", (pl.col("cell") + 1) * grain_ms),
    ).drop("cell")


def placed(rows: pl.DataFrame, moment: pl.Expr, pieces: pl.DataFrame) -> pl.DataFrame:
    """`rows` with the columns of the piece of their GPU that holds `moment`. Rows in no piece are dropped."""
    rows = rows.with_columns(moment=moment).sort("gpu_uuid", "moment")
    pieces = pieces.sort("gpu_uuid", "start").rename({"start": "piece_start", "end": "piece_end"})
    found = rows.join_asof(pieces, left_on="moment", right_on="piece_start", by="gpu_uuid", check_sortedness=False)
    return found.filter(pl.col("moment") < pl.col("piece_end")).drop("moment", "piece_start", "piece_end")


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
