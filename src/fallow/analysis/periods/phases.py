"""What repeats in each piece of a job: stalls of its GPUs, what moves in them, and traffic that stalls nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from fallow.analysis.periods.grids import LINKS, Grid, grids
from fallow.analysis.periods.pieces import Piece
from fallow.analysis.periods.search import shortest_repeat
from fallow.analysis.periods.series import Series, binned, bridged
from fallow.analysis.periods.stalls import Rhythm, Stalls, averaged_out, find_rhythms, follow_stalls
from fallow.model.jobs.table import shaped
from fallow.model.samples.usage import PERIODS, SAME_PERIOD
from fallow.model.units import MINUTE
from fallow.store.raw import RawSamples

# Stored with each row, so that a reader can tell rows of different searches apart.
_VERSION = 1
# The longest period searched for: 30 minutes, with room for drift.
_LONGEST_MS = 36 * MINUTE * 1000
_LEAST_DIP_PCT, _LEAST_TRAFFIC_MIB_S = 5, 50
# A stall has transfers in it if a link then carries this many times what it does between stalls.
_TRAFFIC_RATIO = 2
Row = dict[str, Any]


def search_pieces(pieces: Sequence[Piece], raw: RawSamples) -> pl.DataFrame:
    """Searches each piece for periods, and returns rows of PERIODS."""
    rows = [row for piece, grid in grids(pieces, raw) for row in _rows(piece, grid)]
    schema = {name: pl.Int64() if name in ("start", "end") else dtype for name, dtype in PERIODS.items()}
    return shaped(pl.DataFrame(rows, schema), PERIODS)


def _rows(piece: Piece, grid: Grid) -> Iterator[Row]:
    """The piece's rows of PERIODS. A GPU without a period still gets a row, which records that it was searched."""
    found = list(find_phases(grid))
    place = {"node": piece.node, "source": piece.source, **piece.names, "start": piece.start_ms, "end": piece.end_ms}
    search = {"search_version": _VERSION, "interval_ms": grid.step_ms}
    for gpu in sorted(piece.gpus):
        known = np.count_nonzero(~np.isnan(grid.gpus[gpu]["activity"])) if gpu in grid.gpus else 0
        own = place | search | {"gpu_uuid": gpu, "searched_s": known * grid.step_ms / 1000}
        yield from [own | row for row in found if row["gpu_uuid"] == gpu] or [own]


def find_phases(grid: Grid) -> Iterator[Row]:
    """Searches the GPU whose activity has the median spread, or else the largest, and compares the others with it."""
    spread = {gpu: _spread(series["activity"]) for gpu, series in grid.gpus.items()}
    ranked = sorted((gpu for gpu in spread if spread[gpu] >= 0), key=lambda gpu: spread[gpu])
    if not ranked:
        return
    leader, longest = ranked[len(ranked) // 2], _LONGEST_MS / grid.step_ms
    rhythms, periods = list(find_rhythms(grid.gpus[leader]["activity"], longest, _LEAST_DIP_PCT)), []
    if not rhythms and spread[ranked[-1]] > 2 * spread[leader]:
        leader = ranked[-1]
        rhythms = list(find_rhythms(grid.gpus[leader]["activity"], longest, _LEAST_DIP_PCT))
    for rhythm in rhythms:
        periods.append(rhythm.stalls.period)
        for gpu in ranked:
            row = _stall_row(grid, gpu, rhythm.stalls) if gpu == leader else _follower_row(grid, gpu, leader, rhythm)
            in_step = {"in_step": True} if gpu == leader and len(ranked) > 1 else {}
            yield {"gpu_uuid": gpu, "series": grid.activity, "confidence_pct": 100 * rhythm.likeness} | row | in_step
    for link, values, step in _links(grid, leader):
        # Negating the series turns a burst of traffic into a stall, so the same search finds it.
        for rhythm in find_rhythms(-binned(values, step), longest / step, _LEAST_TRAFFIC_MIB_S):
            bursts, period = rhythm.stalls, rhythm.stalls.period * step
            is_new = all(max(period / other, other / period) > SAME_PERIOD for other in periods)
            if is_new and bursts.low < _TRAFFIC_RATIO * bursts.high:
                periods.append(period)
                row = {"series": link, "confidence_pct": 100 * rhythm.likeness, "transfer_pct": 100 * bursts.share}
                row |= _timing(bursts, step * grid.step_ms) | {"transfer": link, "transfer_mib_s": -bursts.low}
                yield from ({"gpu_uuid": gpu} | row for gpu in ranked)


def _spread(values: Series) -> float:
    """The standard deviation of a GPU's activity, or -1 for a GPU that did next to nothing."""
    known = values[~np.isnan(values)]
    return float(known.std()) if len(known) and known.max() >= _LEAST_DIP_PCT / 5 else -1


def _follower_row(grid: Grid, gpu: str, leading: str, rhythm: Rhythm) -> Row:
    """The row for another GPU, which stalls with the leader, at the same period but other moments, or not at all."""
    leader = rhythm.stalls
    values = averaged_out(bridged(grid.gpus[gpu]["activity"], 2), rhythm.faster)
    low, high = leader.levels(values)
    if low is None or high is None:
        return {"series": None, "confidence_pct": None}
    in_step = high - low >= _LEAST_DIP_PCT
    repeats = in_step or shortest_repeat(values, leader.period / SAME_PERIOD, leader.period * SAME_PERIOD)
    if repeats and (own := follow_stalls(values, leader.period, _LEAST_DIP_PCT)):
        # A short stall at the edge of the leader's long one is missed above, so check the leader during it too.
        meanwhile, _ = own.levels(averaged_out(bridged(grid.gpus[leading]["activity"], 2), rhythm.faster))
        is_inside = meanwhile is not None and meanwhile < (leader.high + leader.low) / 2
        return _stall_row(grid, gpu, own) | {"in_step": in_step or is_inside}
    row = _timing(leader, grid.step_ms) | {"between_stalls_pct": high, "stall_pct": 0.0, "lost_s": 0.0}
    if in_step:
        lost_s = row["periodic_s"] * leader.share * (1 - low / high)
        row |= {"in_stall_pct": low, "stall_pct": 100 * leader.share, "lost_s": lost_s, "in_step": True}
    return row


def _stall_row(grid: Grid, gpu: str, stalls: Stalls) -> Row:
    row = _timing(stalls, grid.step_ms)
    row |= {"stall_pct": 100 * stalls.share, "between_stalls_pct": stalls.high, "in_stall_pct": stalls.low}
    row["lost_s"] = row["periodic_s"] * stalls.share * (1 - stalls.low / stalls.high)
    moving = []
    for link, values, _ in _links(grid, gpu):
        inside, outside = stalls.levels(values)
        if inside and outside is not None and inside >= max(_LEAST_TRAFFIC_MIB_S, _TRAFFIC_RATIO * outside):
            moving.append((inside - outside, link, inside))
    return row | ({"transfer": max(moving)[1], "transfer_mib_s": max(moving)[2]} if moving else {})


def _timing(stalls: Stalls, step_ms: int) -> Row:
    period_s = stalls.period * step_ms / 1000
    return {"period_s": period_s, "periodic_s": stalls.cycles * period_s}


def _links(grid: Grid, gpu: str) -> Iterator[tuple[str, Series, int]]:
    """Yields each link that ever carried enough to matter: its name, its series, and the samples per reading."""
    found = [(link, grid.gpus[gpu].get(link), 1) for link in LINKS] + [("network", grid.network, grid.network_step)]
    for link, values, step in found:
        if values is not None and np.fmax.reduce(values) >= _LEAST_TRAFFIC_MIB_S:
            yield link, values, step
