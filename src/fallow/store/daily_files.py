"""Reading a table of day files in batches of days, so that years of summaries are never in memory together."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import polars as pl

from fallow.model.progress import report_progress
from fallow.model.samples import usage
from fallow.model.samples.usage import merged
from fallow.model.timeline import ALWAYS
from fallow.model.units import DAY_MS
from fallow.store.clusters import cluster_of
from fallow.store.measurements import DAILY, day_of, files_of, read_daily
from fallow.store.parquet import read_sound
from fallow.store.raw import SpanMs

BATCH_ROWS = 150_000
ALL_TIME = 1000 * ALWAYS[0], 1000 * ALWAYS[1]
# Later moments have no date.
_LAST_MS = 2**47


class DailyFiles:
    """Rows get the column `cluster`, which is null unless they lie in a cluster's own folder."""

    def __init__(
        self,
        stores: Iterable[Path],
        table: str,
        schema: pl.Schema | None = None,
        span_ms: SpanMs = ALL_TIME,
        nodes: Collection[str] | None = None,
    ) -> None:
        self._schema = schema or DAILY[table]
        self._empty = pl.DataFrame(schema={**self._schema, "cluster": pl.String()})
        # Paths are kept as text, which takes a third of the memory.
        self._days = defaultdict[int, dict[Path, list[str]]](lambda: defaultdict(list))
        days = day_of(max(0, span_ms[0])), day_of(min(span_ms[1], _LAST_MS))
        for store in stores:
            for path in files_of(store, table, nodes, days):
                if (start := _start_ms(path.name[:10])) is not None:
                    self._days[start][store].append(str(path))

    @property
    def days_ms(self) -> list[int]:
        """The start of each day that has a file."""
        return sorted(self._days)

    def read(self, span_ms: SpanMs = ALL_TIME, wanted: pl.Expr | None = None) -> pl.DataFrame:
        """The `wanted` rows of the days that a span touches."""
        by_store = defaultdict[Path, list[str]](list)
        for day in self._within(span_ms):
            for store, paths in self._days[day].items():
                by_store[store] += paths
        return pl.concat([self._empty, *(self._rows(store, paths, wanted) for store, paths in by_store.items())])

    def batches(self, span_ms: SpanMs, edges_s: Sequence[int] = ()) -> Iterator[tuple[pl.DataFrame, int]]:
        """Jobs' rows of a few days at a time, and when the last of those ends. Summaries are split at `edges_s`."""
        days, rows = self._within(span_ms), [self._empty]
        for nth, day in enumerate(days, 1):
            for store, paths in self._days[day].items():
                found = self._rows(store, paths, pl.col("holder") == "job")
                rows.append(self._split(store, found, day, [1000 * edge for edge in edges_s]))
            if nth == len(days) or sum(map(len, rows)) >= BATCH_ROWS:
                report_progress("Reading measurements", nth / len(days))
                batch, rows = pl.concat(rows, rechunk=True), [self._empty]
                yield batch, day + DAY_MS

    def _within(self, span_ms: SpanMs) -> list[int]:
        return sorted(day for day in self._days if span_ms[0] - DAY_MS < day <= span_ms[1])

    def _rows(self, store: Path, paths: list[str], wanted: pl.Expr | None) -> pl.DataFrame:
        rows = read_sound(map(Path, paths), self._schema, wanted)
        return rows.with_columns(cluster=pl.lit(cluster_of(store), pl.String))

    def _split(self, store: Path, rows: pl.DataFrame, day: int, edges: list[int]) -> pl.DataFrame:
        """Where a job crosses an edge, sums that node's day again from its timeline, separately on each side."""
        if not (edges := [edge for edge in edges if day < edge < day + DAY_MS]):
            return rows
        start, end = pl.col("start").dt.epoch("ms"), pl.col("end").dt.epoch("ms")
        nodes = rows.filter(pl.any_horizontal((start < edge) & (end > edge) for edge in edges))["node"].unique().sort()
        side = pl.sum_horizontal((start >= edge).cast(pl.Int32) + (end > edge) for edge in edges)
        again = [self._empty]
        for node in nodes:
            timeline = read_daily([store], "timeline", (day, day), [node], pl.col("holder") == "job")
            found = merged(timeline, [*usage.SAME_HOLDING, side]).select(self._schema.names())
            again.append(found.with_columns(cluster=pl.lit(cluster_of(store), pl.String)))
        split = pl.concat(again)
        return pl.concat([rows.join(split, on="node", how="anti", maintain_order="left"), split])


@cache
def _start_ms(day: str) -> int | None:
    try:
        return int(datetime.strptime(day, "%Y-%m-%d").replace(tzinfo=UTC).timestamp()) * 1000
    except ValueError:
        return None
