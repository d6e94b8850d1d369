"""Taking an import back out of a folder of a store. Each step can be repeated, and the entry goes last."""

import shutil
from pathlib import Path

import polars as pl
from msgspec import structs

from fallow.model.jobs.history import merge_outages
from fallow.model.jobs.runs import merge_runs
from fallow.model.jobs.table import OUTAGE_SCHEMA, by_submission
from fallow.store import imports
from fallow.store.folder import write_if_changed
from fallow.store.imports import Entry
from fallow.store.job_files import MONTH, OUTAGES, UNDATED, encoded_month, month_to_rewrite, write_month
from fallow.store.measurements import locked_node, remove_part
from fallow.store.parquet import encoded, read_to_rewrite
from fallow.store.site import rebuild_site
from fallow.store.undo import TABLES, Undo, read_undo, with_keys, write_undo


def remove_entry(folder: Path, entry: Entry) -> int:
    """Returns how many samples stay, because another import stored them too. The caller has the store's lock."""
    entries = imports.read_entries(folder)
    others = [other for other in entries if other.id != entry.id]
    later = [other for other in others if other.time > entry.time]
    jobs, outages = (_after_transfer(folder, entry, later, table) for table in TABLES)
    # First, so that the store never claims to cover a period whose jobs it lacks.
    rebuild_site(folder, folder / imports.SITE_BEFORE, (other.site for other in others))
    for month in sorted({UNDATED, *jobs.keys["at"].dt.strftime("%Y-%m").drop_nulls().unique()}):
        stored = month_to_rewrite(folder, month)
        rows = pl.concat([with_keys("jobs", stored, jobs.keys, among=False), jobs.before.filter(month == MONTH)])
        write_month(folder, month, encoded_month(by_submission(merge_runs(rows))))
    if outages.changes:
        kept = with_keys("outages", read_to_rewrite(folder / OUTAGES, OUTAGE_SCHEMA), outages.keys, among=False)
        write_if_changed(folder / OUTAGES, encoded(merge_outages(pl.concat([kept, outages.before]))))
    for taken in (folder / "slurm").glob("*/"):
        if taken.name in entry.snapshots and not any(taken.name in other.snapshots for other in others):
            shutil.rmtree(taken)
    own = set(entry.parts).difference(*(other.parts for other in others))
    for part in own:
        with locked_node(folder, part.node):
            remove_part(folder, part.node, part.source, part.name, (part.first_ms, part.last_ms))
    heir = None if own else next((other for other in others if set(other.parts) & set(entry.parts)), None)
    if heir:
        imports.record_import(folder, structs.replace(heir, samples=max(heir.samples, entry.samples)), {})
    imports.forget_import(folder, entry.id)
    return max(heir.samples, entry.samples) if heir else 0


def _after_transfer(folder: Path, entry: Entry, later: list[Entry], table: str) -> Undo:
    """What to undo. Rows that a later import has read too stay, and become that import's to take back."""
    own = read_undo(folder, entry.id, table)
    changed = own.keys.filter("changed")
    for other in later if changed.height else ():
        theirs = read_undo(folder, other.id, table)
        if (shared := changed.join(theirs.keys, on=["id", "at"], how="semi", nulls_equal=True)).height:
            keys = pl.concat([shared, theirs.keys]).unique(["id", "at"], keep="first", maintain_order=True)
            before = [with_keys(table, theirs.before, shared, among=False), with_keys(table, own.before, shared)]
            write_undo(folder, other.id, Undo(table, keys, pl.concat(before)))
            changed = changed.join(shared, on=["id", "at"], how="anti", nulls_equal=True)
    return Undo(table, changed, with_keys(table, own.before, changed))
