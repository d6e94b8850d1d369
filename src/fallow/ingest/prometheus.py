"""Asking a Prometheus server for dcgm-exporter's series."""

import base64
import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Generic, TypeVar
from urllib.parse import unquote, urlencode, urlsplit

import msgspec
import polars as pl

from fallow.formats.samples.dcgm_exporter import BUSY_RATIO, SERIES, Series, read_series
from fallow.ingest.live import DEFAULT_SPAN
from fallow.model.errors import FallowError, InputError
from fallow.model.input_guards import decode_json
from fallow.model.jobs.history import History
from fallow.model.notices import Notice
from fallow.model.options import Filter
from fallow.model.samples.recording import Recording

TOKEN_VARIABLE = "FALLOW_PROMETHEUS_TOKEN"
_NAMES = f'__name__=~"{"|".join(SERIES)}"'
_SLICE_S, _TIMEOUT_S = 86_400, 120
T = TypeVar("T")


class _Reply(msgspec.Struct, Generic[T]):
    data: T
    warnings: list[str] = []


class _Matrix(msgspec.Struct):
    result: list[Series]


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def prometheus_history(url: str, where: Filter, *, now: datetime) -> History:
    """A history whose recordings fetch the server's series on demand, one day of one target at a time."""
    server = _Server(url)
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
    server: "_Server"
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
        in_pct = bool(self.server.ask("query", _Matrix, {"query": query, "time": self.until}).result)
        for start, end in zip([self.since, *ends], ends, strict=False):
            query = f"{{{_NAMES},{target}}}[{max(1, end - start)}s]"
            found = self.server.ask("query", _Matrix, {"query": query, "time": end}).result
            # The previous slice's last scrape is carried over, to give the length of this slice's first sample.
            done_ms = round(carried[0].values[0][0] * 1000) if carried else 0
            for recording in read_series([*carried, *found], ratio_in_pct=in_pct) if found else ():
                spans = recording.spans.filter(pl.col("end") > done_ms)
                yield replace(recording, spans=spans.with_columns(pl.col("start").clip(lower_bound=done_ms)))
            last = max((series.values[-1][0] for series in found if series.values), default=None)
            carried = [Series(s.metric, s.values[-1:]) for s in found if s.values and s.values[-1][0] == last]


class _Server:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            parts.port  # noqa: B018
        except ValueError as error:
            raise InputError("the Prometheus server's address is not a URL such as http://monitor:9090.") from error
        path = parts.path.partition("/api/v1")[0].rstrip("/").removesuffix("/graph").removesuffix("/query")
        # The password stays out of messages and the store.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        self._authorization: str | None = f"Bearer {token}" if token else None
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._authorization = f"Basic {base64.b64encode(login.encode()).decode()}"

    def ask(self, endpoint: str, kind: type[T], parameters: dict[str, Any]) -> T:
        request = urllib.request.Request(f"{self.name}/api/v1/{endpoint}?{urlencode(parameters)}")
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
                reply: _Reply[T] = decode_json(response.read(), _Reply[kind])  # type: ignore[valid-type]
        except urllib.error.HTTPError as error:
            raise self._refusal(error) from error
        except msgspec.DecodeError as error:
            raise InputError(f"{self.name} does not answer as Prometheus does ({error}).") from error
        except (OSError, http.client.HTTPException, ValueError) as error:
            reason = getattr(error, "reason", None) or type(error).__name__
            raise FallowError(f"cannot reach {self.name}: {reason}. What was imported so far is kept.") from error
        if reply.warnings:
            raise FallowError(f"{self.name} gave only a part of its data: {reply.warnings[0]}. Try again later.")
        return reply.data

    def _refusal(self, error: urllib.error.HTTPError) -> FallowError:
        if error.code in (401, 403):
            return InputError(f"{self.name} wants a login. Put it in the URL, or a token in {TOKEN_VARIABLE}.")
        if error.code == 404:
            return InputError(f"{self.name} has no Prometheus API. Name the server, not an exporter or Grafana.")
        return FallowError(f"{self.name} answered {error.code}: {error.read(300).decode(errors='replace').strip()}")
