"""The profile of one launch."""

from dataclasses import dataclass
from datetime import datetime

import polars as pl

from fallow.model.mpi import FORMAT_VERSION, Imbalance, MpiSummary
from fallow.model.notices import Notice
from fallow.model.units import HOUR
from fallow.mpi import tables
from fallow.mpi.call_sites import name_places, with_callers
from fallow.mpi.caveats import about_the_method, about_the_run
from fallow.mpi.imbalance import Stragglers, judge_imbalance
from fallow.mpi.launch import Facts
from fallow.mpi.reclaimed import Reclaimed
from fallow.mpi.records import Ending, RankRecord
from fallow.mpi.split import split_time
from fallow.mpi.stuck import without_deadlock
from fallow.mpi.timeline import HeatMap, heat_map, waiting_over_time

# From native/rest.c and the benchmarks: the shortest wait that is slept through, what a guest loses at each sleep, and
# the share of the remaining time that it gets.
SHORTEST_RECLAIMED_S, _LOST_PER_SLEEP_S, _YIELD = 240e-6, 20e-6, 0.93
_NAP_SHARE, _NAPS_S = 0.04, (30e-6, 1e-3)
c = pl.col


@dataclass(frozen=True)
class PopEfficiencies:
    """The POP Centre of Excellence's model. The last two assume that a perfect network would save the mean transfer."""

    parallel_pct: float
    load_balance_pct: float
    communication_pct: float
    serialisation_pct: float
    transfer_pct: float


@dataclass(frozen=True)
class MpiProfile:
    """Percentages are of all ranks' time between MPI_Init and MPI_Finalize. docs/output.md describes the fields."""

    command: tuple[str, ...]
    start: datetime
    job_id: str | None
    exit_status: int | None
    library: str
    complete: bool
    stuck: pl.DataFrame
    ranks: int
    nodes: int
    cores: int
    run_s: float
    core_hours: float
    calls: int
    wait_pct: float
    transfer_pct: float
    reclaimable_pct: float
    expected_gain_pct: float
    expected_gain_core_hours: float
    imbalance: Imbalance
    stragglers: Stragglers | None
    pop: PopEfficiencies
    by_rank: pl.DataFrame
    by_call: pl.DataFrame
    by_site: pl.DataFrame
    wait_lengths: pl.DataFrame
    synchronisations: pl.DataFrame
    heat_map: HeatMap
    reclaimed: Reclaimed | None
    notices: tuple[Notice, ...]


def profile_of(records: list[RankRecord], facts: Facts) -> MpiProfile:
    records, stuck = without_deadlock(records)
    split = split_time(records)
    ranks, timeline = split.ranks, waiting_over_time(records, split)
    time_s, wait_s, mpi_s = ranks.select(c("time_s", "wait_s", "mpi_s").sum()).row(0)
    nodes, one_sided = ranks["node"].n_unique(), any(record["one_sided"] for record in records)
    reclaimable_s, gain_s = (0.0, 0.0) if one_sided else _reclaimable(split.lengths, nodes)
    cores = sum(record["cores"] for record in records)
    imbalance, stragglers = judge_imbalance(split, timeline)
    sites = with_callers(split.sites.join(name_places(split.sites), on=["module", "offset"]), records)
    return MpiProfile(
        command=tuple(facts.command),
        start=facts.start,
        job_id=facts.job_id,
        exit_status=facts.exit_status,
        library=records[0].text("library").replace(" Version:", ""),
        complete=len(records) == records[0]["size"] and all(r["ending"] == Ending.FINISHED for r in records),
        stuck=tables.stuck_ranks(stuck, sites),
        ranks=len(records),
        nodes=nodes,
        cores=cores,
        run_s=float(ranks["run_s"].to_numpy().max()),
        core_hours=time_s / HOUR,
        calls=int(ranks["calls"].sum()),
        wait_pct=100 * (wait_s / time_s),
        transfer_pct=100 * (max(0, mpi_s - wait_s) / time_s),
        reclaimable_pct=100 * (min(reclaimable_s, wait_s) / time_s),
        expected_gain_pct=100 * gain_s / time_s,
        expected_gain_core_hours=gain_s / HOUR * cores / len(records),
        imbalance=imbalance,
        stragglers=stragglers,
        pop=_pop(ranks),
        by_rank=tables.by_rank(split),
        by_call=tables.by_call(sites, time_s),
        by_site=tables.by_site(sites, split.meetings, time_s),
        wait_lengths=tables.wait_lengths(split.lengths, time_s),
        synchronisations=tables.synchronisations(split.meetings),
        heat_map=heat_map(timeline, ranks["rank"].to_list()),
        reclaimed=None,
        notices=(*about_the_run(records, split), *about_the_method(split, time_s, nodes, one_sided)),
    )


def summary_of(profile: MpiProfile) -> MpiSummary:
    shared = "job_id start ranks nodes run_s core_hours complete wait_pct transfer_pct reclaimable_pct imbalance"
    longest = profile.by_site.filter(c("wait_s") > 0).head(1)["call", "site"].rows()
    guest_s = profile.reclaimed.guest_cpu_s if profile.reclaimed else None
    return MpiSummary(
        format_version=FORMAT_VERSION,
        worst_site=" at ".join(longest[0])[:300] if longest else None,
        guest_core_hours=None if guest_s is None else guest_s / HOUR,
        **{name: getattr(profile, name) for name in shared.split()},
    )


def _reclaimable(lengths: pl.DataFrame, nodes: int) -> tuple[float, float]:
    """The seconds in waits that are long enough and in calls that can sleep, and the guest work expected in them."""
    long, sleep_s = lengths.filter(c("each_s") >= SHORTEST_RECLAIMED_S), c("each_s")
    if nodes > 1:
        # Ranks cannot sleep in these calls across nodes, and every sleep may be a short timed one.
        long = long.filter(~c("call").is_in(["MPI_Bcast", "MPI_Scatter", "MPI_Scatterv", "MPI_Finalize"]))
        sleep_s = (c("each_s") * _NAP_SHARE).clip(*_NAPS_S)
    long = long.with_columns(c("wait_s") * c("sleepable_share") * (1 - c("busy_share")))
    gain = c("wait_s") * _YIELD * (1 - _LOST_PER_SLEEP_S / sleep_s)
    reclaimable_s, gain_s = long.select(c("wait_s").sum(), gain=gain.sum()).row(0)
    return reclaimable_s, gain_s


def _pop(ranks: pl.DataFrame) -> PopEfficiencies:
    useful = ranks.select(((c("time_s") - c("mpi_s")) / c("threads")).clip(1e-12)).to_series().to_numpy()
    run_s, transfer_s = ranks.select(c("run_s").max(), ((c("mpi_s") - c("wait_s")) / c("threads")).mean()).row(0)
    mean, most = float(useful.mean()), float(useful.max())
    ideal = max(most, run_s - transfer_s)
    shares = mean / run_s, mean / most, most / run_s, most / ideal, ideal / run_s
    return PopEfficiencies(*(100 * share for share in shares))
