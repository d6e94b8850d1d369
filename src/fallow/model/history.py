"""Everything that one or more sources say about a cluster's past."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.jobs import OUTAGE_SCHEMA, SCHEMA
from fallow.model.notices import Notice
from fallow.model.runs import merge_runs
from fallow.model.units import counted

# Ways in which a log is not a plain record. They follow it into a store and onto every page.
Trait = Literal["generated", "simulated_waits"]


@dataclass(frozen=True)
class History:
    """`covers` is the period that Slurm was asked for, where known. `slurm_files` holds its other output by name."""

    jobs: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=SCHEMA))
    outages: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=OUTAGE_SCHEMA))
    cluster: Cluster | None = None
    covers: tuple[datetime, datetime] | None = None
    traits: frozenset[Trait] = frozenset()
    slurm_files: Mapping[str, str] = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    notices: tuple[Notice, ...] = ()


def combine(parts: Sequence[History]) -> History:
    """One history with each run once. For the cluster and Slurm's files, the last part that has them wins."""
    if len(parts) == 1:
        return parts[0]
    rows = pl.concat(part.jobs for part in parts)
    jobs = merge_runs(rows)
    notices = [notice for part in parts for notice in part.notices]
    if jobs.height < rows.height:
        repeats = counted(rows.height - jobs.height, "row")
        notices.append(Notice("note", f"{repeats} repeated a run from another source; each run counts once."))
    outages = pl.concat(part.outages for part in parts).sort("node", "start", "end", nulls_last=True)
    periods = [part.covers for part in parts if part.covers]
    all_dated = periods and all(part.covers or part.jobs.is_empty() for part in parts)
    return History(
        jobs=jobs,
        outages=outages.unique(["node", "start"], keep="first", maintain_order=True),
        cluster=next((part.cluster for part in reversed(parts) if part.cluster), None),
        covers=(min(since for since, _ in periods), max(until for _, until in periods)) if all_dated else None,
        traits=frozenset(trait for part in parts for trait in part.traits),
        slurm_files={name: text for part in parts for name, text in part.slurm_files.items()},
        sources=tuple(source for part in parts for source in part.sources),
        notices=tuple(notices),
    )
