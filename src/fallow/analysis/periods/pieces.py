"""Which stretches of which jobs have yet to be searched for periods."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from fallow.analysis.samples.stretches import without
from fallow.model.samples.recording import table
from fallow.model.samples.usage import JOB_NAMES, OWN_ID
from fallow.model.units import HOUR

# A piece is cut off only if enough is left for six cycles of the longest period.
_PIECE_MS, _LEAST_LEFT_MS = 6 * HOUR * 1000, 3 * HOUR * 1000
_SHORTEST_MS = 2500
_JOB = OWN_ID.alias("job")
# Each task of a watched step has a start of its own.
_RUN_START = pl.when(source="monitor").then("job_start")
_IN_MS = pl.col("start", "end").dt.epoch("ms")


@dataclass(frozen=True)
class Piece:
    """Up to nine hours of one job on one node. `job` is its id as samples have it, and `names` are for its rows."""

    node: str
    source: str
    job: str | None
    gpus: tuple[str, ...]
    start_ms: int
    end_ms: int
    has_node_alone: bool
    names: dict[str, Any]


def pending_pieces(usage: pl.DataFrame, searched: pl.DataFrame, *, open_after_ms: int | None = None) -> list[Piece]:
    """The pieces of `usage` (rows of USAGE) that `searched` (rows of PERIODS) does not cover yet. A job that lasts
    past `open_after_ms` may still be running, so its last hours are left for later."""
    rows = usage.drop_nulls("gpu_uuid").with_columns(_JOB, _IN_MS)
    held = rows.group_by("node", "source", "job", run_start=_RUN_START, maintain_order=True).agg(
        pl.min("start"), pl.max("end"), pl.col("gpu_uuid").unique(), pl.col(JOB_NAMES).drop_nulls().last()
    )
    done: dict[tuple[object, ...], list[tuple[int, int]]] = defaultdict(list)
    for *key, start, end in searched.select("node", "source", _JOB, "gpu_uuid", _IN_MS).unique().sort("start").rows():
        done[tuple(key)].append((start, end))
    by_node, pieces = held.partition_by("node", as_dict=True), list[Piece]()
    for job in held.to_dicts():
        # A GPU whose samples came later than the others' has more left to search.
        alike: dict[tuple[tuple[int, int], ...], list[str]] = defaultdict(list)
        for gpu in job["gpu_uuid"]:
            alike[tuple(done[job["node"], job["source"], job["job"], gpu])].append(gpu)
        for spans, gpus in alike.items():
            pieces += _pieces(job | {"gpu_uuid": tuple(gpus), "done": spans}, by_node[job["node"],], open_after_ms)
    return pieces


def _pieces(job: dict[str, Any], on_node: pl.DataFrame, open_after_ms: int | None) -> Iterator[Piece]:
    done = job["done"]
    if any(start <= job["start"] and end >= job["end"] for start, end in done):
        return
    left = without(table("spans", [("", job["start"], job["end"])]), table("spans", (("", *span) for span in done)))
    for _, start, end in left.iter_rows():
        is_open = open_after_ms is not None and end > open_after_ms
        while end - start >= _SHORTEST_MS:
            if end - start < _PIECE_MS + _LEAST_LEFT_MS and is_open:
                break
            until = start + _PIECE_MS if end - start >= _PIECE_MS + _LEAST_LEFT_MS else end
            # Consecutive jobs on a node seem to overlap for a moment, which does not count as sharing the node.
            beside = ((on_node["start"] < until - _SHORTEST_MS) & (on_node["end"] > start + _SHORTEST_MS)).sum()
            names = {name: job[name] for name in JOB_NAMES}
            yield Piece(job["node"], job["source"], job["job"], job["gpu_uuid"], start, until, beside <= 1, names)
            start = until
