"""Asking a Prometheus server for dcgm-exporter's series."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime

import polars as pl

from fallow.formats.samples.dcgm_exporter import BUSY_RATIO, SERIES, Series, read_series
from fallow.formats.samples.prometheus_api import Matrix, Prometheus
from fallow.ingest.live import DEFAULT_SPAN
from fallow.model.jobs.history import History
from fallow.model.notices import Notice
from fallow.model.options import Filter
from fallow.model.samples.recording import Recording

_NAMES = f'__name__=~"{"|".join(SERIES)}"'
_SLICE_S = 86_400


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def prometheus_history(url: str, where: Filter, *, now: datetime) -> History:
    """A history whose recordings fetch the server's series on demand, one day of one target at a time."""
    server = Prometheus(url, advice="What was imported so far is kept.")
    until = int(min(where.until or now, now).timestamp())
    since = int(where.since.timestamp()) if where.since else until - int(DEFAULT_SPAN.total_seconds())
    chosen = {"match[]": f"{{{_NAMES}}}", "start": since, "end": until}
    # The empty target matches the series that have no `instance` label.
    targets = [*server.ask("label/instance/values", list[str], chosen), ""]
    notices = []
    if not server.ask("label/__name__/values", list[str], chosen):
        text = (
            "It has no dcgm-exporter series, such as DCGM_FI_DEV_GPU_UTIL, in this period. Check --since and --until."
        )
        notices.append(Notice("warning", text, source=server.name))
    recordings = tuple(_Target(server, name, since, until) for name in targets)
    return History(recordings=recordings, sources=(server.name,), notices=tuple(notices))


@dataclass(frozen=True)
class _Target:
    server: Prometheus
    name: str
    since: int
    until: int

    @property
    def nodes(self) -> frozenset[str | None]:
        return frozenset([self.name.rpartition(":")[0] or self.name])

    def __iter__(self) -> Iterator[Recording]:
        """Fetches raw scrapes with a range selector. A range query would fill gaps with the last value."""
        ends = [*range(self.since + _SLICE_S, self.until, _SLICE_S), self.until]
        carried: list[Series] = []
        target = f"instance={json.dumps(self.name, ensure_ascii=False)}"
        # The whole period decides, since on an idle day 1% would pass for a ratio of 1.
        query = f"max_over_time({BUSY_RATIO}{{{target}}}[{max(1, self.until - self.since)}s]) > 1"
        in_pct = bool(self.server.ask("query", Matrix, {"query": query, "time": self.until}).result)
        for start, end in zip([self.since, *ends], ends, strict=False):
            query = f"{{{_NAMES},{target}}}[{max(1, end - start)}s]"
            found = self.server.ask("query", Matrix, {"query": query, "time": end}).result
            # The previous slice's last scrape is carried over, to give the length of this slice's first sample.
            done_ms = round(carried[0].values[0][0] * 1000) if carried else 0
            for recording in read_series([*carried, *found], ratio_in_pct=in_pct) if found else ():
                spans = recording.spans.filter(pl.col("end") > done_ms)
                yield replace(recording, spans=spans.with_columns(pl.col("start").clip(lower_bound=done_ms)))
            last = max((series.values[-1][0] for series in found if series.values), default=None)
            carried = [Series(s.metric, s.values[-1:]) for s in found if s.values and s.values[-1][0] == last]
