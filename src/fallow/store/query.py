"""SQL over a store."""

from pathlib import Path

import polars as pl

from fallow.model.errors import InputError
from fallow.model.jobs import with_derived
from fallow.store.history import read_store


def run_query(folder: Path, query: str) -> pl.DataFrame:
    history = read_store(folder)
    tables = {"jobs": with_derived(history.jobs.lazy()), "outages": history.outages.lazy()}
    try:
        return pl.SQLContext(tables).execute(query).collect()
    except pl.exceptions.PolarsError as error:
        problem = str(error).split("\n")[0]
        listed = "; ".join(f"{name} ({', '.join(table.collect_schema())})" for name, table in tables.items())
        raise InputError(f"the query failed: {problem}\nThe tables are: {listed}.") from error
