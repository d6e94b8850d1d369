"""The profile of one launch."""

import math
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from fallow.model.mpi import FORMAT_VERSION, Imbalance, MpiSummary
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.records import NS
from fallow.model.units import HOUR, counted
from fallow.mpi.imbalance import Stragglers, judge_imbalance
from fallow.mpi.launch import Facts
from fallow.mpi.places import name_places
from fallow.mpi.reclaimed import Reclaimed
from fallow.mpi.records import Ending, Nature, RankRecord
from fallow.mpi.split import EDGES_S, Split, split_time
from fallow.mpi.timeline import Timeline, waiting_over_time

# These follow native/rest.c and the benchmarks: the shortest wait that is slept through, what a guest loses at each
# sleep, and the share of the rest that it gets.
SHORTEST_RECLAIMED_S, _LOST_PER_SLEEP_S, _YIELD = 240e-6, 20e-6, 0.93
_NAP_SHARE, _NAPS_S = 0.04, (30e-6, 1e-3)
_CROWDED_PCT = 5
_MAP_BINS, _MAP_ROWS, _LISTED_SYNCS = 128, 256, 1000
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
class HeatMap:
    """A row of `wait_pct` holds the ranks from its `first_ranks` up to the next row's."""

    bin_s: float
    first_ranks: list[int]
    wait_pct: list[list[float | None]]


@dataclass(frozen=True)
class MpiProfile:
    """Percentages are of all ranks' time between MPI_Init and MPI_Finalize. docs/output.md describes the fields."""

    command: tuple[str, ...]
    start: datetime
    job_id: str | None
    exit_status: int | None
    library: str
    complete: bool
    ranks: int
    nodes: int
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
    split = split_time(records)
    ranks, timeline = split.ranks, waiting_over_time(records, split)
    time_s, wait_s, mpi_s = ranks.select(c("time_s", "wait_s", "mpi_s").sum()).row(0)
    nodes, one_sided = ranks["node"].n_unique(), any(record["one_sided"] for record in records)
    reclaimable_s, gain_s = (0.0, 0.0) if one_sided else _reclaimable(split.lengths, nodes)
    imbalance, stragglers = judge_imbalance(split, timeline)
    sites = split.sites.join(name_places(split.sites), on=["module", "offset"])
    return MpiProfile(
        command=tuple(facts.command),
        start=facts.start,
        job_id=facts.job_id,
        exit_status=facts.exit_status,
        library=records[0].text("library").replace(" Version:", ""),
        complete=len(records) == records[0]["size"] and all(r["ending"] == Ending.FINISHED for r in records),
        ranks=len(records),
        nodes=nodes,
        run_s=float(ranks["run_s"].to_numpy().max()),
        core_hours=time_s / HOUR,
        calls=int(ranks["calls"].sum()),
        wait_pct=100 * (wait_s / time_s),
        transfer_pct=100 * (max(0, mpi_s - wait_s) / time_s),
        reclaimable_pct=100 * (min(reclaimable_s, wait_s) / time_s),
        expected_gain_pct=100 * gain_s / time_s,
        expected_gain_core_hours=gain_s / HOUR,
        imbalance=imbalance,
        stragglers=stragglers,
        pop=_pop(ranks),
        by_rank=_by_rank(split),
        by_call=_summed(sites, ["call"], time_s),
        by_site=_by_site(sites, split.meetings, time_s),
        wait_lengths=_wait_lengths(split.lengths, time_s),
        synchronisations=_synchronisations(split.meetings),
        heat_map=_heat_map(timeline, ranks["rank"].to_list()),
        reclaimed=None,
        notices=(*_about_the_run(records, split), *_about_the_method(split, time_s, nodes, one_sided)),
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
    """The waits that are long enough and in calls that can sleep, and the guest work expected of them."""
    can_sleep = c("nature").is_in([Nature.WAIT, Nature.GATED_COLLECTIVE])
    sleep_s = c("each_s")
    if nodes > 1:
        # These have no gate between nodes, and every sleep may be a short timed one.
        can_sleep &= ~c("call").is_in(["MPI_Bcast", "MPI_Scatter", "MPI_Finalize"])
        sleep_s = (c("each_s") * _NAP_SHARE).clip(*_NAPS_S)
    long = lengths.filter(can_sleep, c("each_s") >= SHORTEST_RECLAIMED_S)
    gain = c("wait_s") * _YIELD * (1 - _LOST_PER_SLEEP_S / sleep_s)
    reclaimable_s, gain_s = long.select(c("wait_s").sum(), gain=gain.sum()).row(0)
    return reclaimable_s, gain_s


def _pop(ranks: pl.DataFrame) -> PopEfficiencies:
    useful = ranks.select(((c("time_s") - c("mpi_s")) / c("threads")).clip(1e-12)).to_series().to_numpy()
    run_s, transfer_s = ranks.select(c("run_s").max(), ((c("mpi_s") - c("wait_s")) / c("threads")).mean()).row(0)
    mean, most = float(useful.mean()), float(useful.max())
    ideal = max(most, run_s - transfer_s)
    return PopEfficiencies(
        *(100 * part for part in (mean / run_s, mean / most, most / run_s, most / ideal, ideal / run_s))
    )


def _by_rank(split: Split) -> pl.DataFrame:
    """Who is last at collectives would mislead where the waiting is elsewhere."""
    met = split.meetings.filter("all_met")
    met = met.filter((c("wait_s") * c("weight")).sum() >= 0.1 * split.ranks["wait_s"].to_numpy().sum())
    lasts = met.group_by("rank").agg(last_pct=100 * (c("is_last") * c("weight")).sum() / c("weight").sum())
    return split.ranks.join(lasts, on="rank", how="left", maintain_order="left").select(
        "rank",
        "node",
        "calls",
        "run_s",
        "wait_s",
        transfer_s=(c("mpi_s") - c("wait_s")).clip(0),
        wait_pct=100 * c("wait_s") / c("time_s"),
        last_pct="last_pct",
    )


def _summed(sites: pl.DataFrame, keys: list[str], time_s: float) -> pl.DataFrame:
    sums = sites.group_by(keys).agg(
        c("calls", "wait_s").sum(),
        transfer_s=(c("time_s") - c("wait_s")).sum().clip(0),
        wait_pct=100 * c("wait_s").sum() / time_s,
    )
    return sums.sort("wait_s", "transfer_s", *keys, descending=[True, True, *[False] * len(keys)])


def _by_site(sites: pl.DataFrame, meetings: pl.DataFrame, time_s: float) -> pl.DataFrame:
    """The compiler may make several sites of one line."""
    address = c("offset").map_elements(lambda offset: f"+{offset:#x}", pl.String)
    short = c("module").str.split("/").list.last()
    sites = sites.with_columns(
        site=pl.when(c("line").is_not_null())
        .then(pl.format("{}:{}", c("file").str.split("/").list.last(), "line"))
        .when(c("module").str.contains("/mpi4py/", literal=True))
        .then(pl.lit("mpi4py"))
        .when(c("module") == "")
        .then(pl.lit("other places"))
        .otherwise(short + address),
        number="site",
    )
    in_python = c("site") == "mpi4py"
    sites = sites.with_columns(pl.when(~in_python).then(c("function")))
    keys = ["call", "site", "function", "file", "line"]
    # Counted by the waiting that each last arriver caused at the site.
    lasts = meetings.filter("all_met").with_columns(last_rank=c("rank").filter("is_last").first().over("id"))
    lasts = lasts.join(
        sites.select("rank", "number", place="site"), left_on=["rank", "site"], right_on=["rank", "number"]
    )
    caused = lasts.group_by("call", "place", "last_rank").agg(caused=(c("wait_s") * c("weight")).sum())
    worst = (
        caused.sort("caused", "last_rank")
        .group_by("call", site="place")
        .agg(c("last_rank").last(), last_rank_pct=(100 * c("caused").last() / c("caused").sum()).fill_nan(None))
    )
    return _summed(sites, keys, time_s).join(worst, on=["call", "site"], how="left", maintain_order="left")


def _wait_lengths(lengths: pl.DataFrame, time_s: float) -> pl.DataFrame:
    classes = np.searchsorted(EDGES_S, lengths["each_s"].to_numpy(), side="right") - 1
    waits, wait_s = (np.bincount(classes, lengths[name].to_numpy(), len(EDGES_S)) for name in ("waits", "wait_s"))
    edges = [float(f"{edge:.1g}") for edge in EDGES_S]
    columns = {
        "from_s": edges,
        "to_s": [*edges[1:], None],
        "waits": waits.astype(np.int64),
        "wait_s": wait_s.astype(float),
    }
    return pl.DataFrame(columns).with_columns(wait_pct=100 * c("wait_s") / time_s)


def _synchronisations(meetings: pl.DataFrame) -> pl.DataFrame:
    """The sampled ones with the most waiting, in the order of time."""
    last = c("call", "at_s", "rank").filter("is_last").first()
    each = meetings.filter("all_met").group_by("id").agg(last, ranks=pl.len(), wait_s=c("wait_s").sum())
    each = each.top_k(_LISTED_SYNCS, by="wait_s").sort("at_s", "rank")
    return each.select("at_s", "call", "ranks", last_rank="rank", wait_s="wait_s")


def _heat_map(timeline: Timeline, ranks: list[int]) -> HeatMap:
    together = math.ceil(len(ranks) / _MAP_ROWS)
    shown = timeline.merged(math.ceil(timeline.wait_s.shape[1] / _MAP_BINS), together)
    rows = zip(shown.wait_s.tolist(), shown.time_s.tolist(), strict=True)
    cells = [[round(100 * wait / time, 1) if time else None for wait, time in zip(*row, strict=True)] for row in rows]
    return HeatMap(shown.bin_s, ranks[::together], cells)


def _about_the_run(records: list[RankRecord], split: Split) -> list[Notice]:
    notices, size = [], records[0]["size"]
    if len(records) < size:
        text = (
            f"Only {len(records):,} of {counted(size, 'rank')} left a record, so waits in the collectives that they "
            "share with the others are not counted. A rank needs to see Fallow's cache folder, which "
            "FALLOW_MPI_CACHE can move, and to get the variables LD_PRELOAD and FALLOW_MPI_RUN."
        )
        notices.append(Notice("warning", text))
    endings = {
        Ending.ABORTED: "called MPI_Abort",
        Ending.EXITED: "left without MPI_Finalize",
        Ending.RUNNING: "did not reach the end, and are shown up to their last write",
    }
    counts = {text: sum(record["ending"] == ending for record in records) for ending, text in endings.items()}
    if told := [f"{count:,} {text}" for text, count in counts.items() if count]:
        notices.append(Notice("warning", f"This profile is partial. Of {counted(size, 'rank')}, {'; '.join(told)}."))
    off_core_pct = 100 * sum(record["off_core"] for record in records) / NS / split.ranks["run_s"].to_numpy().sum()
    if off_core_pct >= _CROWDED_PCT:
        text = (
            f"For {min(off_core_pct, 100):.0f}% of their time the ranks had to queue for a core. That makes waits and "
            "stragglers of its own, and leaves guests little. Give each rank a core to itself, and bind it there."
        )
        notices.append(Notice("warning", text))
    hung = split.sites.filter(c("hung_s") >= 1).sort("hung_s", descending=True)["rank", "call", "hung_s"]
    if hung.height:
        examples = tuple(f"rank {rank} in {call} for {s:.0f} s" for rank, call, s in hung.head(MAX_EXAMPLES).rows())
        notices.append(Notice("note", "Calls that had not returned count as waiting.", examples))
    return notices


def _about_the_method(split: Split, time_s: float, nodes: int, one_sided: bool) -> list[Notice]:
    unsplit_pct = 100 * split.sites["unsplit_s"].to_numpy().sum() / time_s
    polling_pct = 100 * split.lengths.filter(nature=Nature.POLL)["wait_s"].to_numpy().sum() / time_s
    awake = split.sites.filter(nature=Nature.COLLECTIVE).group_by("call").agg(c("wait_s").sum()).sort("wait_s")
    awake_pct = 100 * awake["wait_s"].to_numpy().sum() / time_s
    threads = split.ranks["threads"].to_numpy().max()
    texts = {
        f"{unsplit_pct:.0f}% of the time is in collectives whose ranks could not be matched, as between "
        "two groups. It counts as transfer, though some may be waiting.": unsplit_pct >= 1,
        f"{polling_pct:.0f}% of the time is in loops of MPI_Test or MPI_Iprobe. It counts as waiting, "
        "but can be reclaimed only if the program calls MPI_Wait or MPI_Probe there.": polling_pct >= 1,
        f"{awake_pct:.0f}% of the time is waiting in collectives such as {''.join(awake['call'][-1:])}, in which ranks "
        "cannot sleep, because some may leave early. An MPI_Barrier before one makes its wait reclaimable.": (
            awake_pct >= 1
        ),
        "While several threads of a rank were in MPI, its time counts once for each of them.": threads > 1.01,
        "A message's time on the network between nodes counts as waiting, since the core is idle meanwhile.": nodes > 1,
        "The program uses one-sided communication, whose calls count as its own work. Its ranks must stay awake "
        "to serve them, so nothing can be reclaimed.": one_sided,
    }
    return [Notice("note", text) for text, holds in texts.items() if holds]
