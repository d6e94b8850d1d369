"""SQL over a store."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.jobs.table import with_derived
from fallow.store.history import read_store
from fallow.store.measurements import DAILY, RAW, files_of, read_daily
from fallow.store.parquet import UNREADABLE, is_sound, scan

# These tables are too large to check before each query. Their files are checked only if the query fails.
_STREAMED = {**RAW, "timeline": DAILY["timeline"]}
# Files expire, and are replaced, while a query runs.
_TRIES = 2
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|--.*|\w+|\S""")
_NOW = re.compile(r"""('[^']*'|"[^"]*")|\bnow\s*\(\s*\)|\bcurrent_timestamp\b""", re.IGNORECASE)
_BEFORE_A_VALUE = re.compile(r"case|when|then|else|and|or|not|between|[^\w)'\"]")


def run_query(store: Path, query: str, derived: Mapping[str, Callable[[History], pl.DataFrame]]) -> pl.DataFrame:
    """Runs the query. `derived` builds extra tables. Only named tables are opened, since some have many files."""
    history = read_store(store)
    words = {word.strip('"').lower() for word in _TOKEN.findall(query)}
    tables = {"jobs": with_derived(history.jobs.lazy()), "outages": history.outages.lazy()}
    tables |= {name: read_daily([store], name).lazy() for name in (DAILY.keys() - _STREAMED) & words}
    tables |= {name: make(history).lazy() for name, make in derived.items() if name in words}
    files = {name: files_of(store, name) for name in _STREAMED.keys() & words}

    def planned() -> pl.LazyFrame:
        tables.update({name: scan(paths, _STREAMED[name]) for name, paths in files.items()})
        plan = pl.SQLContext(tables).execute(_quoting_columns(_with_now(query)))
        plan.collect_schema()
        return plan

    try:
        plan = planned()
        for _ in range(_TRIES if files else 0):
            with suppress(*UNREADABLE):
                return plan.collect()
            files = {name: [path for path in paths if is_sound(path)] for name, paths in files.items()}
            plan = planned()
        return plan.collect()
    except UNREADABLE as error:
        problem = str(error).split("\n")[0]
        named = {name: table for name, table in tables.items() if name in words} or {"jobs": tables["jobs"]}
        columns = "; ".join(f"{name} ({', '.join(table.collect_schema())})" for name, table in named.items())
        others = ", ".join(name for name in ("jobs", "outages", *derived, *RAW, *DAILY) if name not in named)
        raise InputError(f"the query failed: {problem}\nThe tables are: {columns}; {others}.") from error


def _with_now(query: str) -> str:
    """Replaces now() with a UTC literal. Polars' own now() has no zone, so no column can be compared with it."""
    moment = f"CAST('{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}Z' AS timestamptz)"
    return _NOW.sub(lambda found: found[1] or moment, query)


def _quoting_columns(query: str) -> str:
    """Quotes the columns `user`, `cluster` and `end`, which are SQL keywords that nobody expects to quote."""
    open_cases, previous = 0, ""

    def quoted(token: re.Match[str]) -> str:
        nonlocal open_cases, previous
        word = token[0].lower()
        closes_case = word == "end" and open_cases > 0 and not _BEFORE_A_VALUE.fullmatch(previous)
        open_cases += (word == "case") - closes_case
        previous = word
        return f'"{word}"' if word in ("user", "cluster", "end") and not closes_case else token[0]

    return _TOKEN.sub(quoted, query)
