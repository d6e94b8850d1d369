"""SQL over a store."""

import re
from pathlib import Path

import polars as pl

from fallow.model.errors import InputError
from fallow.model.jobs import with_derived
from fallow.store.history import read_store

_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|--.*|\w+|\S""")
_BEFORE_A_VALUE = re.compile(r"case|when|then|else|and|or|not|between|[^\w)'\"]")


def run_query(folder: Path, query: str) -> pl.DataFrame:
    history = read_store(folder)
    tables = {"jobs": with_derived(history.jobs.lazy()), "outages": history.outages.lazy()}
    try:
        return pl.SQLContext(tables).execute(_quoting_columns(query)).collect()
    except pl.exceptions.PolarsError as error:
        problem = str(error).split("\n")[0]
        listed = "; ".join(f"{name} ({', '.join(table.collect_schema())})" for name, table in tables.items())
        raise InputError(f"the query failed: {problem}\nThe tables are: {listed}.") from error


def _quoting_columns(query: str) -> str:
    """Three of the job table's columns are words of SQL, which nobody expects to have to quote."""
    open_cases, previous = 0, ""

    def quoted(token: re.Match[str]) -> str:
        nonlocal open_cases, previous
        word = token[0].lower()
        closes_case = word == "end" and open_cases > 0 and not _BEFORE_A_VALUE.fullmatch(previous)
        open_cases += (word == "case") - closes_case
        previous = word
        return f'"{word}"' if word in ("user", "cluster", "end") and not closes_case else token[0]

    return _TOKEN.sub(quoted, query)
