"""Everything that one or more sources say about a cluster's past."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import Span, union
from fallow.model.jobs.runs import merge_runs, shifted_twins
from fallow.model.jobs.table import OUTAGE_SCHEMA, SCHEMA, is_dated
from fallow.model.notices import Notice
from fallow.model.samples.recording import SampleSource
from fallow.model.units import counted

# Ways in which a log is not a plain record of real jobs. They are kept in a store and shown on every page.
Trait = Literal["generated", "simulated_waits"]
# The name of the snapshot file that marks a collection as anonymised. A store keeps it with the snapshot.
ANONYMIZED = "fallow-anonymized.txt"
MIXED_ALIASES = "an anonymised collection cannot be joined with other history, because its aliases hold for it alone."
SHIFTED = "{runs} would count twice, some hours apart. One source seems to be in another time zone: check --timezone."


@dataclass(frozen=True)
class History:
    """Jobs, outages and hardware. No job is missing in the `covers` spans, nor seems to be in `estimated_covers`.

    `covers` are the periods that Slurm was asked for. `snapshots` has Slurm's other output, by time and file name.
    Each of `recordings` reads one source's samples on demand, and `stores` may hold measurements.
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

    @property
    def is_anonymized(self) -> bool:
        """Whether its names are aliases, which must not go into anything that is written for Slurm."""
        return any(ANONYMIZED in list(files) for files in self.snapshots.values())


def combine(parts: Sequence[History]) -> History:
    """Merges histories, counting each run once. The cluster comes from the newest snapshot, else the last part."""
    if len(parts) == 1:
        return parts[0]
    with_jobs = [part for part in parts if part.jobs.height]
    origins = {(part.is_anonymized, *part.snapshots) for part in with_jobs}
    if len(origins) > 1 and any(part.is_anonymized for part in with_jobs):
        raise InputError(f"{MIXED_ALIASES} Collect the whole period at once.")
    rows = pl.concat(part.jobs for part in parts)
    jobs = merge_runs(rows)
    notices = [notice for part in parts for notice in part.notices]
    if jobs.height < rows.height:
        repeats = counted(rows.height - jobs.height, "row")
        notices.append(Notice("note", f"{repeats} repeated a run from another source; each run counts once."))
    outages = pl.concat(part.outages for part in parts).sort("node", "start", "end", nulls_last=True)
    if len({is_dated(part.jobs) for part in with_jobs}) > 1:
        notices.append(Notice("warning", "A source has no times, so its jobs may also be counted from the others."))
    described = sorted((part for part in parts if part.cluster), key=lambda part: max(part.snapshots, default=""))
    if len(with_jobs) > 1 and (twins := shifted_twins(jobs)):
        notices.append(Notice("warning", SHIFTED.format(runs=counted(twins, "run"))))
    return History(
        jobs=jobs,
        outages=outages.unique(["node", "start"], keep="first", maintain_order=True),
        cluster=described[-1].cluster if described else None,
        covers=union((span for part in parts for span in part.covers), estimated=False),
        estimated_covers=union((span for part in parts for span in part.estimated_covers), estimated=True),
        traits=frozenset(trait for part in parts for trait in part.traits),
        snapshots={taken: files for part in parts for taken, files in part.snapshots.items()},
        sources=tuple(source for part in parts for source in part.sources),
        stores=tuple(dict.fromkeys(store for part in parts for store in part.stores)),
        notices=tuple(notices),
        recordings=tuple(found for part in parts for found in part.recordings),
    )
