"""Everything that one or more sources say about a cluster's past."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.jobs.coverage import Span, union
from fallow.model.jobs.runs import merge_runs
from fallow.model.jobs.table import OUTAGE_SCHEMA, SCHEMA, is_dated
from fallow.model.notices import Notice
from fallow.model.samples.recording import SampleSource
from fallow.model.timeline import Timeline
from fallow.model.units import counted

# Ways in which a log is not a plain record of real jobs. They are kept in a store and shown on every page.
Trait = Literal["generated", "simulated_waits"]
# The name of the snapshot file that marks a collection as anonymised. A store keeps it with the snapshot.
ANONYMIZED = "fallow-anonymized.txt"
MIXED_ALIASES = "an anonymised collection cannot be joined with other history, because its aliases hold for it alone."
SHIFTED = (
    "{runs} stand twice, some hours apart. Some of the history seems to be in another time zone: check --timezone."
)


@dataclass(frozen=True)
class History:
    """Jobs, outages and hardware. No job is missing in the `covers` spans, nor seems to be in `estimated_covers`.

    `covers` are the periods that Slurm was asked for. `snapshots` has Slurm's other output, by time and file name.
    Each of `recordings` reads one source's samples on demand, and `stores` may hold measurements.

    `cluster` is the latest hardware. `described` is what imports have said of it over time, and None where they left
    that to the snapshots. `other_jobs` are those of a store's other clusters, which may own some of its measurements.
    """

    jobs: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=SCHEMA))
    outages: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=OUTAGE_SCHEMA))
    cluster: Cluster | None = None
    covers: tuple[Span, ...] = ()
    estimated_covers: tuple[Span, ...] = ()
    traits: frozenset[Trait] = frozenset()
    snapshots: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    stores: tuple[Path, ...] = ()
    notices: tuple[Notice, ...] = ()
    recordings: tuple[SampleSource, ...] = ()
    described: Timeline[Cluster | None] = field(default_factory=lambda: Timeline(None))
    cluster_name: str | None = None
    other_jobs: pl.DataFrame | None = None

    @property
    def is_anonymized(self) -> bool:
        """Whether its names are aliases, which must not go into anything that is written for Slurm."""
        return any(ANONYMIZED in list(files) for files in self.snapshots.values())


def combine(parts: Sequence[History]) -> History:
    """Merges histories, counting each run once. The cluster comes from the newest snapshot, else the last part."""
    if len(parts) == 1:
        return parts[0]
    rows = pl.concat(part.jobs for part in parts)
    jobs = merge_runs(rows)
    notices = [notice for part in parts for notice in part.notices]
    if jobs.height < rows.height:
        repeats = counted(rows.height - jobs.height, "row")
        notices.append(Notice("note", f"{repeats} repeated a run from another source; each run counts once."))
    if len({is_dated(part.jobs) for part in parts if part.jobs.height}) > 1:
        notices.append(Notice("warning", "A source has no times, so its jobs may also be counted from the others."))
    described = sorted((part for part in parts if part.cluster), key=lambda part: max(part.snapshots, default=""))
    return History(
        jobs=jobs,
        outages=merge_outages(pl.concat(part.outages for part in parts)),
        cluster=described[-1].cluster if described else None,
        covers=union((span for part in parts for span in part.covers), estimated=False),
        estimated_covers=union((span for part in parts for span in part.estimated_covers), estimated=True),
        traits=frozenset(trait for part in parts for trait in part.traits),
        snapshots={taken: files for part in parts for taken, files in part.snapshots.items()},
        sources=tuple(dict.fromkeys(source for part in parts for source in part.sources)),
        stores=tuple(dict.fromkeys(store for part in parts for store in part.stores)),
        notices=tuple(notices),
        recordings=tuple(found for part in parts for found in part.recordings),
        described=described[-1].described if described else Timeline(None),
        other_jobs=next((part.other_jobs for part in reversed(parts) if part.other_jobs is not None), None),
    )


def merge_outages(outages: pl.DataFrame) -> pl.DataFrame:
    """One row for each outage. A record of its end wins, and else the latest sight of it."""
    outages = outages.sort("node", "start", "end", "seen", descending=[False, False, False, True], nulls_last=True)
    cluster = pl.col("cluster").fill_null(pl.col("cluster").drop_nulls().first().over("node", "start"))
    return outages.filter(pl.struct("node", "start", cluster).is_first_distinct())
