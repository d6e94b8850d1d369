"""When one GPU stood idle, sample by sample."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.model.samples.devices import IDLE_BUSY_PCT, IDLE_SM_PCT

_STEP_MS = 25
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
class Stretch:
    """Up to an hour of one GPU. `packed` has its moment at each step from `start_ms`, compressed: a run can last weeks.

    `seconds` has the time in each kind of moment. The part of an edge that was lost counts as STALL.
    `gaps_s` is the idle time within WORK: gaps that are shorter than a sample.
    """

    start_ms: int
    packed: bytes
    seconds: dict[Moment, float]
    gaps_s: float


class Idleness:
    """One GPU's stretches as one run. Idle time is its START or END only before the first work or after the last."""

    def __init__(self, stretches: Sequence[Stretch]) -> None:
        self._stretches = sorted(stretches, key=lambda stretch: stretch.start_ms)
        worked = [nth for nth, own in enumerate(self._stretches) if own.seconds[Moment.WORK] + own.seconds[Moment.EDGE]]
        first, last = (worked[0], worked[-1]) if worked else (len(stretches), len(stretches))
        self._meanings = np.tile(np.arange(len(Moment)), (len(stretches), 1))
        self.seconds, self.gaps_s = dict.fromkeys(Moment, 0.0), sum(stretch.gaps_s for stretch in stretches)
        for nth, (stretch, meaning) in enumerate(zip(self._stretches, self._meanings, strict=True)):
            meaning[Moment.START] = Moment.START if nth <= first else Moment.STALL if nth <= last else Moment.END
            meaning[Moment.END] = Moment.END if nth >= last else Moment.STALL
            for moment, seconds in stretch.seconds.items():
                self.seconds[Moment(meaning[moment])] += seconds

    def at(self, times_ms: NDArray[np.int64]) -> NDArray[np.int64]:
        found = np.full(len(times_ms), Moment.UNKNOWN)
        for stretch, meaning in zip(self._stretches, self._meanings, strict=True):
            moments = np.frombuffer(zlib.decompress(stretch.packed), np.int8)
            steps = (times_ms - stretch.start_ms) // _STEP_MS
            is_inside = (steps >= 0) & (steps < len(moments))
            found[is_inside] = meaning[moments[steps[is_inside]]]
        return found


def stretch_of(samples: pl.DataFrame) -> Stretch | None:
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
    start_ms = int(ends_ms[0] - lengths_ms[0])
    middles_ms = np.arange(start_ms + _STEP_MS // 2, ends_ms[-1], _STEP_MS)
    nth = np.searchsorted(ends_ms, middles_ms)
    by_step = np.where(ends_ms[nth] - middles_ms <= 1.2 * lengths_ms[nth], moments[nth], Moment.UNKNOWN)
    return Stretch(start_ms, zlib.compress(by_step.astype(np.int8).tobytes()), seconds, gaps_s)


def _near(marks: NDArray[np.bool_], reach: int) -> NDArray[np.bool_]:
    return np.convolve(marks, np.ones(2 * reach + 1))[reach:-reach] > 0
