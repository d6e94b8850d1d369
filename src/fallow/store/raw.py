"""Raw samples, a file at a time, so that a week's are never in memory together."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fallow.model.samples.usage import Digest
from fallow.store.damage import skip
from fallow.store.measurements import RAW, day_of, node_folder, rounded
from fallow.store.parquet import UNREADABLE, reading, scan, sound_content

# Start and end, in Unix milliseconds.
SpanMs = tuple[int, int]


@dataclass(frozen=True)
class _File:
    table: str
    node: str
    first_ms: int
    last_ms: int
    content: Path | bytes


@dataclass
class RawSamples:
    """Reads raw samples from `stores`, and from recordings that `keep` holds compressed in memory."""

    stores: Sequence[Path] = ()
    _kept: list[_File] = field(default_factory=list)

    def keep(self, digest: Digest) -> None:
        for table, rows in (("samples", digest.samples), ("host_samples", digest.host_samples)):
            if rows.height:
                times = pl.col("time").dt.epoch("ms")
                first, last = rows.select(first=times.min(), last=times.max()).row(0)
                rounded(rows).write_parquet(buffer := io.BytesIO(), compression_level=1, statistics=False)
                self._kept.append(_File(table, rows["node"][0], first, last, buffer.getvalue()))

    def chunks(
        self, table: str, node: str, spans: Sequence[SpanMs], columns: Iterable[str]
    ) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yields (first time, rows) for each file that touches a span, in order. Times are Unix milliseconds."""
        columns = list(dict.fromkeys(["time", *columns]))
        files = [file for file in self._kept if (file.table, file.node) == (table, node)]
        files += [file for store in self.stores for file in _stored(store, table, node, spans)]
        for file in sorted(files, key=lambda file: file.first_ms):
            if any(file.first_ms <= until and file.last_ms >= since for since, until in spans):
                content = sound_content(file.content) if isinstance(file.content, Path) else file.content
                if not content:
                    continue
                try:
                    rows = scan([content], RAW[table]).select(columns).collect()
                except UNREADABLE:
                    assert isinstance(file.content, Path)
                    skip(file.content)
                else:
                    yield file.first_ms, rows.with_columns(pl.col("time").dt.epoch("ms"))


def _stored(store: Path, table: str, node: str, spans: Sequence[SpanMs]) -> Iterator[_File]:
    folder = node_folder(store, node) / table
    with reading():
        days = sorted(folder.iterdir()) if spans and folder.exists() else []
        for day in days:
            if any(day_of(since) <= day.name <= day_of(until) for since, until in spans):
                for path in day.glob("[0-9]" * 6 + "-" + "[0-9]" * 6 + ".*.parquet"):
                    first, last = (_moment_ms(day.name, clock) for clock in (path.name[:6], path.name[7:13]))
                    yield _File(table, node, first, last + 999, path)


def _moment_ms(day: str, clock: str) -> int:
    return int(datetime.fromisoformat(f"{day}T{clock}").replace(tzinfo=UTC).timestamp()) * 1000
