"""When one GPU stood idle, sample by sample."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.model.samples.devices import IDLE_BUSY_PCT, IDLE_SM_PCT

COLUMNS = ("time", "interval_ms", "sm_active_pct", "busy_pct")
# On an H100, busy time follows SM activity by about this long.
_BUSY_LAG_MS = 100
# A GPU that is busy while no SM works is copying.
_COPYING_PCT = 80
# Of the GPU's usual activity, an idle sample has at most this share.
_IDLE_SHARE = 0.02
# Work this slight at either end is a program that opens or closes the GPU.
_BLIP_SHARE, _BLIP_S = 0.02, 3
# Busy time is renewed every second sample, so a stall shows in it for this many samples on either side.
_BLUR = 2


class Moment(IntEnum):
    UNKNOWN = 0
    START = 1
    END = 2
    STALL = 3
    # Beside a stall, and so partly idle.
    EDGE = 4
    WORK = 5


@dataclass(frozen=True)
class Idleness:
    """`seconds` has the time in each kind of moment. The part of an edge that was lost counts as STALL.

    `gaps_s` is the idle time within WORK: gaps that are shorter than a sample.
    """

    ends_ms: NDArray[np.int64]
    lengths_ms: NDArray[np.int64]
    moments: NDArray[np.int64]
    seconds: dict[Moment, float]
    gaps_s: float

    def at(self, times_ms: NDArray[np.int64]) -> NDArray[np.int64]:
        nth = np.searchsorted(self.ends_ms, times_ms).clip(max=len(self.ends_ms) - 1)
        is_inside = np.abs(self.ends_ms[nth] - times_ms) <= 1.2 * self.lengths_ms[nth]
        return np.where(is_inside, self.moments[nth], Moment.UNKNOWN)


def idleness_of(samples: pl.DataFrame) -> Idleness | None:
    """None if the GPU's activity was not measured."""
    has_sm = 2 * samples["sm_active_pct"].count() > samples.height
    series, least = ("sm_active_pct", IDLE_SM_PCT) if has_sm else ("busy_pct", IDLE_BUSY_PCT)
    samples = samples.sort("time").drop_nulls(series)
    if samples.is_empty():
        return None
    activity, busy, lengths_ms = (samples[name].to_numpy() for name in (series, "busy_pct", "interval_ms"))
    level = float(np.percentile(activity[activity >= least], 75)) if (activity >= least).any() else least
    is_copying = ~_near(~(busy >= _COPYING_PCT), _BLUR)
    is_idle = (activity < max(least, _IDLE_SHARE * level)) & ~is_copying
    lengths_s = lengths_ms / 1000
    worked_s = np.cumsum(lengths_s * ~is_idle)
    blip_s = min(_BLIP_S, _BLIP_SHARE * worked_s[-1])
    is_start, is_end = worked_s <= blip_s, worked_s >= worked_s[-1] - blip_s
    moments = np.select(
        [is_idle & is_start, is_idle & is_end, is_idle, _near(is_idle, _BLUR)],
        [Moment.START, Moment.END, Moment.STALL, Moment.EDGE],
        Moment.WORK,
    )
    seconds = {moment: float(lengths_s[moments == moment].sum()) for moment in Moment}
    is_cut = _near(moments == Moment.STALL, 1) & ~is_idle
    lost_s = float((lengths_s * (1 - activity / level).clip(0))[is_cut].sum())
    seconds[Moment.STALL] += lost_s
    seconds[Moment.EDGE] -= lost_s
    gaps_s = float(np.nansum((lengths_s * (1 - busy / 100).clip(0))[moments == Moment.WORK]))
    ends_ms = samples["time"].to_numpy() - _BUSY_LAG_MS * (not has_sm)
    return Idleness(ends_ms, lengths_ms, moments, seconds, gaps_s)


def _near(marks: NDArray[np.bool_], reach: int) -> NDArray[np.bool_]:
    return np.convolve(marks, np.ones(2 * reach + 1))[reach:-reach] > 0
