"""Storing jobs' periods as their samples arrive, so that they outlast the samples and no report has to read those."""

import secrets
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import polars as pl

from fallow.analysis.periods.pieces import pending_pieces
from fallow.model.samples.recording import Recording
from fallow.model.units import DAY_MS
from fallow.store.measurements import add_daily, locked_node, read_daily
from fallow.store.raw import RawSamples


class Stored(NamedTuple):
    node: str
    source: str
    first_ms: int
    last_ms: int


def stored_span(node: str, recording: Recording) -> list[Stored]:
    first, last = recording.spans.select(pl.min("start"), pl.max("end")).row(0)
    return [] if first is None else [Stored(node, recording.source, first, last)]


def search_periods(store: Path, stored: Iterable[Stored], *, jobs_go_on: bool) -> None:
    """Finds and stores periods. With `jobs_go_on`, a job that still holds a GPU waits until it has hours of data."""
    times: dict[tuple[str, str], list[int]] = defaultdict(list)
    for node, source, *span in stored:
        times[node, source] += span
    for (node, source), moments in times.items():
        with locked_node(store, node):
            _search(store, Stored(node, source, min(moments), max(moments)), jobs_go_on=jobs_go_on)


def _search(store: Path, stored: Stored, *, jobs_go_on: bool) -> None:
    node, source, first, last = stored
    own = pl.col("source") == source
    # Unsearched samples are under a day old, and the last piece searched before them is under two days old.
    usage = read_daily([store], "summaries", (first - DAY_MS, last), [node], own).filter(holder="job")
    searched = read_daily([store], "periods", (first - 2 * DAY_MS, last), [node], own)
    if pieces := pending_pieces(usage, searched, open_after_ms=last - 1 if jobs_go_on else None):
        # Imported late, because most deliveries end no job, and importing NumPy is a sixth of a delivery's cost.
        from fallow.analysis.periods.phases import search_pieces

        add_daily(store, node, "periods", source, secrets.token_hex(6), search_pieces(pieces, RawSamples([store])))
