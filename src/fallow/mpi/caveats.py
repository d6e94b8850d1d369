"""The warnings and notes that go with a profile."""

import polars as pl

from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.samples.records import NS
from fallow.model.units import counted
from fallow.mpi.records import Ending, Nature, RankRecord
from fallow.mpi.split import Split

_CROWDED_PCT = 5
c = pl.col


def about_the_run(records: list[RankRecord], split: Split) -> list[Notice]:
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
            "stragglers of its own, and leaves guests little. Give each rank a core to itself."
        )
        notices.append(Notice("warning", text))
    hung = split.sites.filter(c("hung_s") >= 1).sort("hung_s", descending=True)["rank", "call", "hung_s"]
    if hung.height:
        examples = tuple(f"rank {rank} in {call} for {s:.0f} s" for rank, call, s in hung.head(MAX_EXAMPLES).rows())
        notices.append(Notice("note", "Calls that had not returned count as waiting.", examples))
    return notices


def about_the_method(split: Split, time_s: float, nodes: int, one_sided: bool) -> list[Notice]:
    unsplit_pct = 100 * split.sites["unsplit_s"].to_numpy().sum() / time_s
    unslept = split.sites.with_columns(c("wait_s") * (1 - c("sleepable_share")))
    polling_pct = 100 * unslept.filter(nature=Nature.POLL)["wait_s"].to_numpy().sum() / time_s
    awake = unslept.filter(nature=Nature.COLLECTIVE).group_by("call").agg(c("wait_s").sum()).sort("wait_s")
    awake_pct = 100 * awake["wait_s"].to_numpy().sum() / time_s
    threads = split.ranks["threads"].to_numpy().max()
    busy_pct = 100 * split.lengths.select((c("wait_s") * c("busy_share")).sum()).item() / time_s
    texts = {
        f"{busy_pct:.0f}% of the time is waiting in one thread while others of its rank compute. Those cores are not "
        "idle, so none of it can be reclaimed. If OpenMP's threads only spin there, set "
        "OMP_WAIT_POLICY=passive.": busy_pct >= 1,
        f"{unsplit_pct:.0f}% of the time is in collectives whose ranks could not be matched, as between "
        "two groups. It counts as transfer, though some may be waiting.": unsplit_pct >= 1,
        f"{polling_pct:.0f}% of the time is in loops of MPI_Test or MPI_Iprobe that may do more than test. It counts "
        "as waiting, but ranks cannot sleep there. They could in MPI_Wait or MPI_Probe.": polling_pct >= 1,
        f"{awake_pct:.0f}% of the time is waiting in collectives such as {''.join(awake['call'][-1:])}, where a rank "
        "may have to stay awake for others. An MPI_Barrier before one makes its wait reclaimable.": (awake_pct >= 1),
        "While several threads of a rank were in MPI, its time counts once for each of them.": threads > 1.01,
        "A message's time on the network between nodes counts as waiting, since the core is idle meanwhile.": nodes > 1,
        "The program uses one-sided communication, whose calls count as its own work. Its ranks must stay awake "
        "to serve them, so nothing can be reclaimed.": one_sided,
    }
    return [Notice("note", text) for text, holds in texts.items() if holds]
