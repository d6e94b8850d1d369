"""Each rank's waiting over time. A rank's time counts from the end of its own MPI_Init."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.model.samples.records import NS
from fallow.model.steps import Floats
from fallow.mpi.records import TIME_BINS, Nature, RankRecord
from fallow.mpi.split import Split

_MAP_BINS, _MAP_ROWS = 128, 256
c = pl.col


@dataclass(frozen=True)
class Timeline:
    """By rank and bin: the seconds of waiting, and the seconds that the rank was recorded."""

    bin_s: float
    wait_s: Floats
    time_s: Floats

    def merged(self, bins: int = 1, ranks: int = 1) -> "Timeline":
        def merge(values: Floats) -> Floats:
            across = np.add.reduceat(values, np.arange(0, values.shape[1], bins), axis=1)
            return np.add.reduceat(across, np.arange(0, values.shape[0], ranks), axis=0)

        return Timeline(self.bin_s * bins, merge(self.wait_s), merge(self.time_s))


@dataclass(frozen=True)
class HeatMap:
    """A row of `wait_pct` holds the ranks from its `first_ranks` up to the next row's."""

    bin_s: float
    first_ranks: list[int]
    wait_pct: list[list[float | None]]


def waiting_over_time(records: list[RankRecord], split: Split) -> Timeline:
    bin_s = 2 ** max(record["bin_shift"] for record in records) / NS
    edges = np.arange(int(np.ceil(split.ranks["run_s"].to_numpy().max() / bin_s)) + 1) * bin_s
    meetings = split.meetings.sort("at_s").partition_by("rank", as_dict=True)
    ended = split.sites.filter(c("nature") >= Nature.GATED_COLLECTIVE).group_by("rank")
    shares = dict(ended.agg((c("wait_s") - c("hung_s")).sum() / (c("time_s") - c("hung_s")).sum()).fill_nan(0).rows())
    hung = dict(split.sites.group_by("rank").agg(c("hung_s").sum()).rows())
    waits, times = [], []
    for record, (rank, run_s, threads) in zip(records, split.ranks["rank", "run_s", "threads"].rows(), strict=True):
        own = np.minimum(edges, run_s)
        share = _waiting_share(meetings.get((rank,)), own, shares.get(rank, 0))
        waited = _binned(record, "waited", own) + _binned(record, "in_collectives", own) * share
        times.append(np.diff(own) * threads)
        waits.append(np.minimum(waited + np.diff(np.maximum(own, run_s - hung.get(rank, 0))), times[-1]))
    return Timeline(bin_s, np.array(waits), np.array(times))


def heat_map(timeline: Timeline, ranks: list[int]) -> HeatMap:
    together = math.ceil(len(ranks) / _MAP_ROWS)
    shown = timeline.merged(math.ceil(timeline.wait_s.shape[1] / _MAP_BINS), together)
    rows = zip(shown.wait_s.tolist(), shown.time_s.tolist(), strict=True)
    cells = [[round(100 * wait / time, 1) if time else None for wait, time in zip(*row, strict=True)] for row in rows]
    return HeatMap(shown.bin_s, ranks[::together], cells)


def _binned(record: RankRecord, name: str, edges: Floats) -> Floats:
    own_edges = np.arange(TIME_BINS + 1) * 2.0 ** record["bin_shift"] / NS
    return _between(edges, own_edges, np.r_[0, np.cumsum(record.header[name])] / NS)


def _between(edges: Floats, moments: Floats, sums: Floats) -> Floats:
    return np.asarray(np.diff(np.interp(edges, moments, sums)))


def _waiting_share(meetings: pl.DataFrame | None, edges: Floats, overall: float) -> Floats:
    """The share of each bin's collective time that is waiting, from its sampled calls or else the whole run."""
    if meetings is None:
        return np.full(len(edges) - 1, overall)
    starts, weights = meetings["at_s"].to_numpy(), meetings["weight"].to_numpy()

    def within_bins(lengths: Floats) -> Floats:
        moments = np.maximum.accumulate(np.column_stack([starts, starts + lengths]).ravel())
        sums = np.cumsum(np.column_stack([np.zeros_like(lengths), lengths * weights]).ravel())
        return _between(edges, moments, sums)

    waits, times = (within_bins(meetings[name].to_numpy()) for name in ("wait_s", "time_s"))
    return np.where(times > 1e-12, np.minimum(waits / np.maximum(times, 1e-12), 1), overall)
