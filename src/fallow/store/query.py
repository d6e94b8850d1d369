"""SQL over a store."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import polars as pl

from fallow.model.errors import InputError
from fallow.store.clusters import cluster_of, store_folders
from fallow.store.daily_files import DailyFiles
from fallow.store.measurements import DAILY, RAW, files_of
from fallow.store.parquet import UNREADABLE, is_sound, scan

# These tables are too large to check before each query. Their files are checked only if the query fails.
_STREAMED = {**RAW, "timeline": DAILY["timeline"]}
# Files expire, and are replaced, while a query runs.
_TRIES = 2
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|--.*|\w+|\S""")
_NOW = re.compile(r"""('[^']*'|"[^"]*")|\bnow\s*\(\s*\)|\bcurrent_timestamp\b""", re.IGNORECASE)
_BEFORE_A_VALUE = re.compile(r"case|when|then|else|and|or|not|between|[^\w)'\"]")


def run_query(store: Path, query: str, derived: Mapping[str, Callable[[], pl.DataFrame]]) -> pl.DataFrame:
    """Runs the query. `derived` builds the tables that are not measurements. Only named tables are opened."""
    words, folders = words_of(query), store_folders(store)
    tables = {name: make().lazy() for name, make in derived.items() if name in words}
    tables |= {name: DailyFiles(folders, name).read().lazy() for name in (DAILY.keys() - _STREAMED) & words}
    files = {(name, folder): files_of(folder, name) for name in _STREAMED.keys() & words for folder in folders}

    def planned() -> pl.LazyFrame:
        for name in _STREAMED.keys() & words:
            tables[name] = pl.concat(
                scan(files[name, folder], _STREAMED[name]).with_columns(cluster=pl.lit(cluster_of(folder), pl.String))
                for folder in folders
            )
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
        named = {name: table for name, table in tables.items() if name in words} or {"jobs": derived["jobs"]().lazy()}
        columns = "; ".join(f"{name} ({', '.join(table.collect_schema())})" for name, table in named.items())
        others = ", ".join(name for name in (*derived, *RAW, *DAILY) if name not in named)
        raise InputError(f"the query failed: {problem}\nThe tables are: {columns}; {others}.") from error


def words_of(query: str) -> set[str]:
    """The query's words in lower case. `*` is one only where it stands for all columns."""
    tokens = [token.strip('"').lower() for token in _TOKEN.findall(query)]
    return {
        word for before, word in pairwise(["", *tokens]) if word != "*" or before in ("select", "distinct", ".", ",")
    }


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
