"""Whether the same ranks are always late, or the lateness moves."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.model.mpi import Imbalance
from fallow.mpi.split import Split
from fallow.mpi.timeline import Timeline

NONE_BELOW_PCT = 5
SIGNIFICANT = 0.01
# A shorter wait is the latency of a message, which no balancing removes.
_SHORTEST_S = 10e-6
_DRAWS, _MOST_PERIODS, _MOST_STALLS = 1999, 32, 3
c = pl.col
# The ranks that took part in a round, and the one that was last.
_Round = tuple[tuple[int, ...], int]


@dataclass(frozen=True)
class Stragglers:
    """The evidence for the kind of imbalance. `fixed_share_pct` is the part of the waiting that ranks' totals explain.

    `p_value` is the chance of lateness so uneven if every rank were as likely to be last. It is None if there are too
    few rounds for any outcome to be significant, and the totals then decide alone.
    """

    fixed_share_pct: float
    rounds: int
    rounds_are: Literal["collectives", "periods"]
    p_value: float | None
    ranks: tuple[int, ...]
    nodes: tuple[str, ...]


def judge_imbalance(split: Split, timeline: Timeline) -> tuple[Imbalance, Stragglers | None]:
    ranks = split.ranks.with_columns(share=c("wait_s") / c("time_s"))
    long_waits = split.lengths.filter(c("each_s") >= _SHORTEST_S)
    if ranks.height < 2 or 100 * long_waits["wait_s"].to_numpy().sum() < NONE_BELOW_PCT * ranks["time_s"].sum():
        return "none", None
    shares = ranks["share"].to_numpy()
    # If only totals differed, the busiest rank would never wait.
    fixed_share = 1 - shares.min() / shares.mean()
    met = split.meetings.filter("all_met", c("call") != "MPI_Finalize")
    by_collectives = met.select((c("wait_s") * c("weight")).sum()).item() >= ranks["wait_s"].to_numpy().sum() / 2
    rounds = _collectives(met) if by_collectives else _periods(timeline, ranks["rank"].to_list(), long_waits)
    p_value = _chance(rounds)
    is_fixed = fixed_share >= (0.5 if p_value is None or p_value <= SIGNIFICANT else 0.9)
    late = ranks.filter(c("share") < (shares.min() + shares.mean()) / 2) if is_fixed else ranks.clear()
    return "fixed" if is_fixed else "moving", Stragglers(
        float(100 * fixed_share),
        len(rounds),
        "collectives" if by_collectives else "periods",
        p_value,
        tuple(late["rank"]),
        _late_nodes(ranks, late),
    )


def _collectives(met: pl.DataFrame) -> list[_Round]:
    """The collectives that hold 90% of the waiting, as rounds. Who is last says nothing where nobody waits."""
    rounds = met.group_by("id").agg(
        members=c("rank").sort(), last=c("rank").filter("is_last").first(), wait=(c("wait_s") * c("weight")).sum()
    )
    rounds = rounds.sort("wait", "id", descending=True).filter(c("wait").cum_sum() - c("wait") < 0.9 * c("wait").sum())
    return [(tuple(members), last) for members, last in rounds["members", "last"].iter_rows()]


def _periods(timeline: Timeline, ranks: list[int], long_waits: pl.DataFrame) -> list[_Round]:
    """Splits the run into periods, and gives the rank that was last in each.

    One long stall would leave too few periods to test. So it also tries without each rank's longest waits, as few as
    could not be significant by themselves, and keeps the split with more periods.
    """
    stalls = min(_MOST_STALLS, int(np.ceil(np.log(2 / SIGNIFICANT) / np.log(len(ranks)))))
    return max((_periods_without(most, timeline, ranks, long_waits) for most in (0, stalls)), key=len)


def _periods_without(stalls: int, timeline: Timeline, ranks: list[int], long_waits: pl.DataFrame) -> list[_Round]:
    """A round for each period: the rank that waits least is last. Periods outlast the usual wait, to count it once."""
    longer = (c("waits").cum_sum() - c("waits")).over("rank")
    waits = long_waits.sort("each_s", descending=True).with_columns(rare=(stalls - longer).clip(0, c("waits")))
    rest_s = c("each_s") * (c("waits") - c("rare"))
    usual_s = waits.select(((c("each_s") * rest_s).sum() / rest_s.sum()).fill_nan(0)).item()
    bins = max(timeline.wait_s.shape[1] / _MOST_PERIODS, 2 * usual_s / timeline.bin_s)
    periods = timeline.merged(int(np.ceil(bins)))
    stalled = waits.filter(c("each_s") > periods.bin_s).group_by("rank").agg((c("each_s") * c("rare")).sum())
    stalled_s = dict(stalled.rows())
    shares = periods.wait_s / np.maximum(periods.time_s, 1e-12)
    is_telling = 100 * np.ptp(shares, axis=0) >= NONE_BELOW_PCT
    is_telling &= ~_holding(periods, [stalled_s.get(rank, 0) for rank in ranks])
    return [(tuple(ranks), ranks[nth]) for nth in shares[:, is_telling].argmin(axis=0)]


def _holding(periods: Timeline, stalled_s: list[float]) -> NDArray[np.bool_]:
    """Mark the periods with each rank's stalls. Single waits have no times, so its fullest periods are taken."""
    holds = np.zeros(periods.wait_s.shape[1], bool)
    for wait_s, needed_s in zip(periods.wait_s, stalled_s, strict=True):
        for period in np.argsort(-wait_s):
            if wait_s[holds].sum() >= 0.999 * needed_s:
                break
            holds[period] = True
    return holds


def _chance(rounds: list[_Round]) -> float | None:
    """The p-value of Pearson's chi-squared in each group of ranks, by seeded draws, which suit few rounds too."""
    groups: dict[tuple[int, ...], Counter[int]] = {}
    for members, last in rounds:
        groups.setdefault(members, Counter())[last] += 1
    random, drawn, seen, log_least = np.random.default_rng(0), np.zeros(_DRAWS), 0.0, 0.0
    for members, lasts in sorted(groups.items()):
        size, count = len(members), lasts.total()
        seen += sum(times**2 for times in lasts.values()) * size / count
        drawn += (random.multinomial(count, np.full(size, 1 / size), _DRAWS) ** 2).sum(axis=1) * size / count
        log_least -= (count - 1) * np.log(size)
    if log_least > np.log(SIGNIFICANT / 2):
        return None
    return float((1 + (drawn >= seen - 1e-6).sum()) / (1 + _DRAWS))


def _late_nodes(ranks: pl.DataFrame, late: pl.DataFrame) -> tuple[str, ...]:
    """The nodes to blame, if the late ranks are most of the ranks of some nodes, and those nodes have several."""
    theirs = ranks.filter(c("node").is_in(late["node"].implode()))
    nodes = theirs["node"].unique().sort()
    whole = late.height >= max(0.75 * theirs.height, 2 * len(nodes))
    return tuple(nodes) if whole and len(nodes) < ranks["node"].n_unique() else ()
