"""Following a series from stall to stall, which gives the exact period and the stalls' length and depth."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fallow.analysis.periods.search import FEWEST_CYCLES, shortest_repeat
from fallow.analysis.periods.series import Mask, Series, binned, bridged, mean_where, moving_mean

# With fewer samples in a cycle, the period cannot be told from a faster one.
FEWEST_SAMPLES = 3.8
_MOST_BINS = 512
# Tolerances, as shares of the period, within which a cycle's length is counted, and within which it is on time.
_COUNTED, _ON_TIME = 0.35, 0.2
_LEAST_ON_TIME = 0.65
_NEXT_PERIOD = 2.2
_SPECTRUM_SAMPLES, _HARMONIC_RATIO = 16_384, 9
_MOST_RHYTHMS, _CYCLES_TO_TELL = 3, 120


@dataclass(frozen=True)
class Stalls:
    """Lengths are in samples. The masks have an item for each `width` samples, and are false outside regular cycles.

    `high` and `low` are the levels between and in the stalls, and `share` is the part of a cycle that is stalled.
    """

    period: float
    cycles: float
    high: float
    low: float
    share: float
    width: int
    stalled: Mask
    working: Mask

    def levels(self, other: Series) -> tuple[float | None, float | None]:
        """The means of another series of the same times, in the stalls and between them."""
        values = binned(other, self.width)
        return mean_where(values, self.stalled), mean_where(values, self.working)


@dataclass(frozen=True)
class Rhythm:
    """One period found in a series. `faster` lists the periods that were averaged out before this one showed."""

    stalls: Stalls
    likeness: float
    faster: tuple[int, ...]


def find_rhythms(values: Series, longest: float, least_swing: float) -> Iterator[Rhythm]:
    """Yields the series' periods, fastest first. A stall is a dip of at least `least_swing`."""
    values, shortest, faster = bridged(values, 2), 2.0, tuple[int, ...]()
    for _ in range(_MOST_RHYTHMS):
        if shortest > longest or not (repeat := shortest_repeat(values, shortest, longest)):
            return
        lag = _whole_cycle(values, repeat.lag)
        stalls = follow_stalls(values, lag, least_swing)
        if stalls and stalls.share > 0 and not _is_too_fast(values, stalls.period):
            yield Rhythm(stalls, repeat.likeness, faster)
        period = stalls.period if stalls else lag
        faster, shortest = (*faster, round(period)), _NEXT_PERIOD * period
        values = averaged_out(values, faster[-1:])


def _is_too_fast(values: Series, period: float) -> bool:
    """Whether the true period is too short. A 3.5-sample cycle repeats after 7, but a harmonic has most power."""
    if period < FEWEST_SAMPLES or period >= 3 * FEWEST_SAMPLES:
        return period < FEWEST_SAMPLES
    part = values[~np.isnan(values)][:_SPECTRUM_SAMPLES]
    power, harmonic = np.abs(np.fft.rfft(part - part.mean())) ** 2, np.fft.rfftfreq(len(part)) * period
    first, *higher = (power[np.abs(harmonic - nth) < 0.15].sum() for nth in (1, 2, 3))
    return bool(max(higher) > _HARMONIC_RATIO * first)


def _whole_cycle(values: Series, lag: float) -> float:
    """`lag`, or 2 or 3 times it if only every second or third dip is deep, judged on cycles from the middle.

    The cycles are smoothed, because a short stall looks shallow whenever it falls across two samples.
    """
    middle, reach, width = len(values) // 2, int(_CYCLES_TO_TELL * lag / 2), max(1, int(lag / 128))
    part = bridged(binned(values[max(0, middle - reach) : middle + reach], width), 2)
    for multiple in (2, 3):
        for smoothing in (3, 8):
            track = _Track.of(part, multiple * lag / width, smoothing) if smoothing < lag / width else None
            if track and track.neatness > 0.75 and track.on_time > 0.8:
                return multiple * lag
    return lag


def averaged_out(values: Series, periods: tuple[int, ...]) -> Series:
    """Removes the periods with moving means, applied twice because a period is seldom a whole number of samples."""
    for period in periods:
        values = moving_mean(moving_mean(values, period), period)
    return values


def follow_stalls(values: Series, lag: float, least_swing: float) -> Stalls | None:
    """Measures the stalls that come about `lag` apart. None if there are none that are deep and regular enough."""
    width = max(1, int(lag / _MOST_BINS))
    lag /= width
    values = bridged(binned(values, width), max(2, int(lag / 8)))
    tracks: list[_Track] = []
    # Use the least smoothing that gives one stall in each cycle, since more would blur a stall's edges.
    for smoothing in (2**n for n in range(max(1, int(lag / 3).bit_length()))):
        if track := _Track.of(values, lag, smoothing):
            tracks.append(track)
            if track.neatness > 0.9:
                break
    if not tracks:
        return None
    best = max(track.neatness for track in tracks)
    track = next(track for track in tracks if track.neatness >= 0.93 * best)
    stalled, working = track.regular & track.below, track.regular & ~track.below
    high, low = (_level(values, mask, track.smoothing) for mask in (working, stalled))
    mean = mean_where(values, track.regular)
    if track.on_time < _LEAST_ON_TIME or high is None or low is None or mean is None or high - low < least_swing:
        return None
    # The stalled share is computed by area, which also counts the partial samples at a stall's edges.
    share = min(1.0, max(0.0, (high - mean) / (high - low)))
    cycles = float(np.count_nonzero(track.regular)) / track.period
    return Stalls(track.period * width, cycles, high, low, share, width, stalled, working)


@dataclass(frozen=True)
class _Track:
    """The stalls at one smoothing. `neatness` is 1 if regular one-stall cycles fill all the time with swings."""

    smoothing: int
    period: float
    below: Mask
    regular: Mask
    on_time: float
    neatness: float

    @staticmethod
    def of(values: Series, lag: float, smoothing: int) -> "_Track | None":
        smooth = moving_mean(values, smoothing)
        threshold, swinging = _threshold(smooth, lag)
        below = smooth < threshold
        onsets = np.flatnonzero(below[1:] & (smooth[:-1] >= threshold)) + 1
        if len(onsets) <= FEWEST_CYCLES:
            return None
        lengths = _next_after(onsets, lag) - onsets
        counted = np.abs(lengths - lag) <= max(1.2, _COUNTED * lag)
        if np.count_nonzero(counted) < FEWEST_CYCLES:
            return None
        period = float(lengths[counted].mean())
        edges = np.bincount(onsets[counted], minlength=len(values) + 1)
        edges -= np.bincount((onsets + lengths)[counted], minlength=len(values) + 1)
        regular = (np.cumsum(edges[:-1]) > 0) & ~np.isnan(values)
        cycles = np.count_nonzero(regular) / period
        # A stall whose successor fell in a hole, or after the end, was not late.
        due = onsets + round(period)
        judged = counted | ((due < len(values)) & ~np.isnan(smooth[np.minimum(due, len(values) - 1)]))
        on_time = np.count_nonzero(np.abs(lengths - period) <= max(1.2, _ON_TIME * period)) / np.count_nonzero(judged)
        neatness = cycles / max(swinging, cycles) * min(1.0, cycles / np.count_nonzero(counted))
        return _Track(smoothing, period, below, regular, on_time, neatness)


def _threshold(values: Series, lag: float) -> tuple[float, float]:
    """The level halfway between a cycle's usual top and bottom where the series swings, and the cycles there."""
    size = max(2, round(1.2 * lag))
    starts = np.arange(0, len(values), size)
    tops, bottoms = np.fmax.reduceat(values, starts), np.fmin.reduceat(values, starts)
    swings = np.nan_to_num(tops - bottoms)
    if not swings.any():
        return np.nan, 0
    # The typical swing is the median weighted by energy, so that long flat stretches do not lower it.
    ordered = np.sort(swings)
    energy = np.cumsum(ordered**2, dtype=np.float64)
    swinging = swings >= ordered[np.searchsorted(energy, energy[-1] / 2)] / 2
    middle = float(np.median(tops[swinging] + bottoms[swinging])) / 2
    return middle, np.count_nonzero(swinging) * size / lag


def _next_after(onsets: NDArray[np.intp], lag: float) -> NDArray[np.intp]:
    """For each stall's onset, the onset nearest to one period later. A cycle may have several onsets."""
    later = np.searchsorted(onsets, onsets + lag).clip(1, len(onsets) - 1)
    is_nearer = onsets[later] - (onsets + lag) < onsets + lag - onsets[later - 1]
    return np.asarray(onsets[later - ~is_nearer])


def _level(values: Series, mask: Mask, smoothing: int) -> float | None:
    """The mean of the values in `mask`, leaving out each phase's edges if enough values remain."""
    margin = 1 + smoothing // 2
    inside = mask.copy()
    inside[margin:] &= mask[:-margin]
    inside[:-margin] &= mask[margin:]
    return mean_where(values, inside if np.count_nonzero(inside) * 5 >= np.count_nonzero(mask) else mask)
