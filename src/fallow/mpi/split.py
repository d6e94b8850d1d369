"""Splitting the ranks' time in MPI into waiting and transferring. Times are seconds."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.model.samples.records import NS
from fallow.mpi.records import LENGTH_CLASSES, Nature, RankRecord

# The lower edge of each class of wait lengths.
EDGES_S = np.array([0, *(step * 10.0**power for power in range(-6, 2) for step in (1, 3))][:LENGTH_CLASSES])
_HUNG_S = 0.01
c = pl.col


@dataclass(frozen=True)
class Split:
    """`sites` has a row for each site of each rank, `meetings` for each rank's part in a sampled collective, and
    `lengths` for each site's waits of about one length. A meeting's `weight` is the number of calls it stands for.

    A site's `busy_share` is the part of its time in which the rank's other threads computed, and its
    `sleepable_share` the part in calls that can sleep.
    """

    ranks: pl.DataFrame
    sites: pl.DataFrame
    meetings: pl.DataFrame
    lengths: pl.DataFrame


def split_time(records: list[RankRecord]) -> Split:
    meetings = _meetings(records)
    sampled = meetings.group_by("rank", "site").agg(
        sampled=pl.len(), sampled_s=c("time_s").sum(), sampled_wait_s=c("wait_s").sum()
    )
    # The transfer varies little from call to call, so a sample gives its mean. The calls' whole time is exact.
    each_transfer = (c("sampled_s") - c("sampled_wait_s")) / c("sampled")
    unsampled_wait = c("time_s") - c("sampled_s") - (c("calls") - c("sampled")) * each_transfer
    is_collective = c("nature") >= Nature.GATED_COLLECTIVE
    estimate = (c("sampled_wait_s") + unsampled_wait.clip(0)).fill_null(0)
    sites = (
        _sites(records)
        .join(sampled, on=["rank", "site"], how="left", maintain_order="left")
        .with_columns(
            wait_s=pl.min_horizontal(pl.when(is_collective).then(estimate).otherwise("wait_s"), "time_s"),
            each_transfer_s=each_transfer.fill_null(0),
            unsplit_s=(is_collective & c("sampled").is_null()) * c("time_s"),
        )
    )
    lengths = _lengths(records, sites)
    # MPI's own shutdown is no more part of the run than its start is.
    shutdown = (c("call") == "MPI_Finalize") * (c("time_s") - c("wait_s"))
    sites = sites.with_columns(
        shutdown_s=shutdown,
        time_s=c("time_s") - shutdown + c("hung_s"),
        wait_s=c("wait_s") + c("hung_s"),
        calls=c("calls") + (c("hung_s") > 0),
        unsplit_s=(c("call") != "MPI_Finalize") * c("unsplit_s"),
    )
    weights = sites.select("rank", "site", "call", weight=c("calls") / c("sampled"))
    return Split(_ranks(records, sites), sites, meetings.join(weights, on=["rank", "site"]), lengths)


def _sites(records: list[RankRecord]) -> pl.DataFrame:
    sites = np.concatenate([record.sites for record in records])
    counts = [len(record.sites) for record in records]
    numbers = np.concatenate([np.arange(count) for count in counts])

    def each(name: str) -> NDArray[np.int64]:
        return np.repeat([record[name] for record in records], counts)

    is_waiting = (numbers == each("open_site")) * (sites["nature"] != Nature.TRANSFER)
    open_s = is_waiting * (each("end") - each("open_since")) / NS
    busy_ns = sites["busy"] + NS * open_s * each("open_is_busy")
    modules = [record.modules[nth] if nth >= 0 else "" for record in records for nth in record.sites["module"]]
    return pl.DataFrame(
        {
            "rank": each("rank"),
            "site": numbers,
            "call": pl.Series([name.decode() for name in sites["call"]], dtype=pl.String),
            "module": pl.Series([path.encode(errors="replace").decode() for path in modules], dtype=pl.String),
            **{name: sites[name].copy() for name in ("offset", "nature", "calls")},
            "time_s": sites["time"] / NS,
            "wait_s": sites["waited"] / NS,
            "busy_share": (busy_ns / np.maximum(sites["time"] + NS * open_s, 1)).clip(0, 1),
            "sleepable_share": np.where(
                np.isin(sites["nature"], [Nature.WAIT, Nature.GATED_COLLECTIVE]),
                1.0,
                (sites["sleepable"] / np.maximum(sites["time"], 1)).clip(0, 1),
            ),
            "hung_s": np.where(open_s > _HUNG_S, open_s, 0),
        }
    )


def _meetings(records: list[RankRecord]) -> pl.DataFrame:
    """Each rank's wait in each sampled collective: until the last arrival among those that came before it left.

    Ranks on a node share a clock. Nodes are aligned anew at each collective, by the moment when their last rank left
    it, so neither an offset nor a drift between their clocks matters.
    """
    rows = np.concatenate([record.meetings for record in records])
    counts = [len(record.meetings) for record in records]
    each = {name: np.repeat([record[name] for record in records], counts) for name in ("rank", "clock")}
    origin = np.repeat([record["start"] for record in records], counts)
    meetings = (
        pl.DataFrame({**{name: rows[name].copy() for name in rows.dtype.names or ()}, **each, "origin": origin})
        .filter(pl.len().over("id") == c("size"))
        .with_columns(
            c("site").cast(pl.Int64),
            came=c("start") - c("end").max().over("id", "clock"),
            left=c("end") - c("end").max().over("id", "clock"),
        )
    )
    arrivals = meetings.select("id", last_came="came", last_rank="rank").sort("last_came")
    return (
        meetings.sort("left")
        .join_asof(arrivals, left_on="left", right_on="last_came", by="id", check_sortedness=False)
        .select(
            "id",
            "rank",
            "site",
            "size",
            all_met=c("all_met") > 0,
            is_last=c("came").rank("ordinal", descending=True).over("id") == 1,
            at_s=(c("start") - c("origin")) / NS,
            time_s=(c("end") - c("start")) / NS,
            wait_s=(c("last_came") - c("came")).clip(0) / NS,
        )
    )


def _lengths(records: list[RankRecord], sites: pl.DataFrame) -> pl.DataFrame:
    """Waits by class of length. A collective's classes hold whole calls, so its mean transfer is subtracted."""
    counts = np.concatenate([record.sites["counts"] for record in records])
    times = np.concatenate([record.sites["lengths"] for record in records]) / NS
    waits = np.maximum(times - counts * sites["each_transfer_s"].to_numpy()[:, None], 0)
    waits *= (sites["wait_s"].to_numpy() / np.maximum(waits.sum(axis=1), 1e-12))[:, None]
    row, column = np.nonzero(waits)
    ended = sites[row].select(
        "rank", "call", "nature", "busy_share", "sleepable_share", waits=counts[row, column], wait_s=waits[row, column]
    )
    hung = sites.filter(c("hung_s") > 0).select(
        "rank", "call", "nature", "busy_share", "sleepable_share", waits=pl.lit(1, pl.Int64), wait_s="hung_s"
    )
    return pl.concat([ended, hung]).with_columns(each_s=c("wait_s") / c("waits"))


def _ranks(records: list[RankRecord], sites: pl.DataFrame) -> pl.DataFrame:
    """Each rank's totals. Threads in MPI at once each hold a core and add to its time. `threads` is their mean."""
    ranks = pl.DataFrame(
        [(r["rank"], r.text("node"), r["overlap"] / NS, (r["end"] - r["start"]) / NS) for r in records],
        schema={"rank": pl.Int64, "node": pl.String, "overlap_s": pl.Float64, "run_s": pl.Float64},
        orient="row",
    )
    sums = sites.group_by("rank").agg(c("calls", "shutdown_s", "wait_s").sum(), mpi_s=c("time_s").sum())
    ranks = ranks.join(sums, on="rank", how="left", maintain_order="left").fill_null(0)
    ranks = ranks.with_columns(run_s=(c("run_s") - c("shutdown_s")).clip(1e-9))
    time_s = pl.max_horizontal(c("run_s") + c("overlap_s"), "mpi_s")
    return ranks.with_columns(time_s=time_s, threads=time_s / c("run_s")).drop("shutdown_s", "overlap_s")
