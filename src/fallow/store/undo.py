"""The rows that an import read or changed in a table, and what the changed ones were before."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from fallow.model.errors import InputError
from fallow.model.jobs.table import OUTAGE_SCHEMA, SCHEMA, TIME
from fallow.store.damage import DamagedError
from fallow.store.folder import write_if_changed
from fallow.store.parquet import encoded, read_table

TABLES = {"jobs": SCHEMA, "outages": OUTAGE_SCHEMA}
# What stays the same in a row while later records of it arrive.
_KEYS = {"jobs": (pl.col("job_id"), pl.coalesce("submit", "start")), "outages": (pl.col("node"), pl.col("start"))}
_KEY_SCHEMA = pl.Schema({"id": pl.String(), "at": TIME, "changed": pl.Boolean()})


@dataclass(frozen=True)
class Undo:
    """`keys` are those of the rows that an import read or `changed`. `before` has the changed ones' earlier rows."""

    table: str
    keys: pl.DataFrame
    before: pl.DataFrame
    changed_rows: int = 0

    @staticmethod
    def of(table: str, stored: pl.DataFrame, read: pl.DataFrame, merged: pl.DataFrame) -> "Undo":
        new, gone = merged, stored
        if stored.height:
            new, gone = (
                a.join(b, on=stored.columns, how="anti", nulls_equal=True) for a, b in ((new, gone), (gone, new))
            )
        changed = pl.concat(_keys(table, rows) for rows in (new, gone)).unique(maintain_order=True)
        same = _keys(table, read).join(changed, on=changed.columns, how="anti", nulls_equal=True).unique()
        keys = pl.concat([changed.with_columns(changed=True), same.sort("at", "id").with_columns(changed=False)])
        return Undo(table, keys, with_keys(table, stored, changed), new.height)

    @staticmethod
    def joined(table: str, parts: list["Undo"]) -> "Undo":
        keys = pl.concat([pl.DataFrame(schema=_KEY_SCHEMA), *(part.keys for part in parts)])
        before = pl.concat([pl.DataFrame(schema=TABLES[table]), *(part.before for part in parts)])
        return Undo(table, keys, before, sum(part.changed_rows for part in parts))

    @property
    def changes(self) -> bool:
        return self.keys["changed"].any()


def _keys(table: str, rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select(id=_KEYS[table][0], at=_KEYS[table][1])


def with_keys(table: str, rows: pl.DataFrame, keys: pl.DataFrame, *, among: bool = True) -> pl.DataFrame:
    """The rows whose keys are `among` these, or else those whose keys are not."""
    found = _keys(table, rows).with_row_index("row")
    found = found.join(keys, on=["id", "at"], how="semi" if among else "anti", nulls_equal=True)
    return rows[found["row"].sort()]


def read_undo(folder: Path, import_id: str, table: str) -> Undo:
    keys, before = _undo_files(folder, import_id, table)
    try:
        return Undo(table, read_table(keys, _KEY_SCHEMA), read_table(before, TABLES[table]))
    except DamagedError as error:
        raise InputError(f"the record of import {import_id} in {keys.parent} is damaged. Restore it first.") from error


def write_undo(folder: Path, import_id: str, undo: Undo) -> None:
    keys, before = _undo_files(folder, import_id, undo.table)
    for path, rows in ((before, undo.before), (keys, undo.keys)):
        if rows.height or path.exists():
            write_if_changed(path, encoded(rows, 3))


def forget_undo(folder: Path, import_id: str) -> None:
    for table in TABLES:
        for path in _undo_files(folder, import_id, table):
            path.unlink(missing_ok=True)


def _undo_files(folder: Path, import_id: str, table: str) -> tuple[Path, Path]:
    return folder / f"imports/{import_id}.{table}.keys.parquet", folder / f"imports/{import_id}.{table}.before.parquet"
