"""Finding the lag at which a series repeats itself."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fallow.analysis.periods.series import Series, binned, moving_mean

FEWEST_CYCLES = 5
# Each scale has half the resolution of the last, and tries these lags. So a period is tried at three scales: a fine one
# suits short stalls, and a coarse one noise and jitter.
_LAGS = range(4, 33)
_LEAST_LIKENESS = 0.15
# The least significance, in standard deviations. It is high because dozens of lags are tried on each series.
_LEAST_SURPRISE = 3.6
# A lag up to this many times the first may be the whole cycle, of which the first is only a part.
_WHOLE_CYCLE = 4.5
_NEARLY_AS_ALIKE = 0.65


class Repeat(NamedTuple):
    """A lag at which a series repeats. `likeness` is the correlation between each cycle and the next."""

    lag: float
    likeness: float


def shortest_repeat(values: Series, shortest: float, longest: float) -> Repeat | None:
    """Multiples of a period repeat too, so the shortest lag wins unless a longer one is clearly better."""
    found: list[Repeat] = []
    for scale, series in _scales(values, shortest):
        if found:
            longest = min(longest, _WHOLE_CYCLE * min(found).lag)
        if _LAGS[0] * scale > longest:
            break
        found += [Repeat(r.lag * scale, r.likeness) for r in _repeats(series, shortest / scale, longest / scale)]
    if not found:
        return None
    found = [repeat for repeat in found if repeat.lag <= _WHOLE_CYCLE * min(found).lag]
    best = max(repeat.likeness for repeat in found)
    first = min(repeat for repeat in found if repeat.likeness >= _NEARLY_AS_ALIKE * best)
    return max((repeat for repeat in found if first.lag <= repeat.lag < 1.25 * first.lag), key=lambda r: r.likeness)


def _scales(values: Series, shortest: float) -> Iterator[tuple[int, Series]]:
    """Yields the series at ever coarser scales. Slight smoothing lets a period between two lags show at both."""
    scale = 2 ** max(0, math.ceil(math.log2(shortest / _LAGS[-1])))
    values = binned(values, scale)
    while len(values) > FEWEST_CYCLES * _LAGS[0]:
        smooth = values.copy()
        smooth[1:-1] = (values[:-2] + values[2:] + 3 * values[1:-1]) / 5
        smooth = np.where(np.isnan(smooth), values, smooth)
        yield scale, smooth
        scale, values = 2 * scale, binned(smooth, 2)


def _repeats(values: Series, shortest: float, longest: float) -> Iterator[Repeat]:
    most = int(min(_LAGS[-1], longest + 1, len(values) / FEWEST_CYCLES))
    alike = _autocorrelation(values, most + 1)
    if alike is None:
        return
    # What slow changes alone would give: the mean over all shorter lags.
    usual = np.cumsum(alike) / np.arange(1, len(alike) + 1)
    least = 2 if shortest <= 2 else max(_LAGS[0], int(shortest))
    for lag in range(least, most + 1):
        before, peak, after = alike[lag - 1 : lag + 2]
        if before < peak >= after and peak - usual[lag] > _LEAST_LIKENESS * (1 - usual[lag]):
            likeness, surprise = _cycle_by_cycle(values, lag)
            if likeness >= _LEAST_LIKENESS and surprise >= _LEAST_SURPRISE:
                yield Repeat(lag + float((after - before) / (2 * (2 * peak - before - after))), likeness)


def _autocorrelation(values: Series, most: int) -> Series | None:
    """The autocorrelation up to the lag `most`, over pairs whose values are both known. None for a flat series."""
    wiggles = values - moving_mean(values, min(2 * _LAGS[-1] + 1, len(values) // 2))
    known = ~np.isnan(wiggles)

    def products(series: Series) -> Series:
        return np.correlate(np.concatenate([series, np.zeros(most, np.float32)]), series, "valid")

    means = products(np.where(known, wiggles, 0)) / np.maximum(products(known.astype(np.float32)), 1)
    return means / means[0] if means[0] > 1e-4 else None


def _cycle_by_cycle(values: Series, lag: int) -> tuple[float, float]:
    """The likeness at `lag`, and its significance by its spread over the cycles, so a few coincidences count little.

    Taking out the mean of one cycle leaves cycles of noise or of a random walk independent of each other.
    """
    wiggles = values - moving_mean(values, lag)
    count = len(values) // lag - 1
    earlier, later = wiggles[: count * lag], wiggles[lag : (count + 1) * lag]
    products = earlier * later
    paired = ~np.isnan(products)
    earlier, later, products = (np.where(paired, series, 0) for series in (earlier, later, products))
    ones = np.ones(lag, np.float32)
    by_cycle = (products.reshape(count, lag) @ ones)[paired.reshape(count, lag) @ ones >= lag / 2].astype(np.float64)
    freedom, total, squares = len(by_cycle) - 1, by_cycle.sum(), by_cycle @ by_cycle
    if freedom < FEWEST_CYCLES - 1 or total <= 0:
        return 0.0, 0.0
    # Wallace's conversion of Student's t to a normal deviate.
    surprise = math.sqrt(-freedom * math.log(max(1e-9, 1 - total**2 / (squares * len(by_cycle)))))
    return float(products.sum() / math.sqrt(float(earlier @ earlier) * float(later @ later))), surprise
