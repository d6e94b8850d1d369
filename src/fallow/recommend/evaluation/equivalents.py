"""What a shorter wait is worth: the hardware that would give the same."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Equivalent:
    """`extra` more of the main resource gives the same mean wait under today's settings. `at_least` marks a bound."""

    extra: float
    extra_pct: float
    at_least: bool


def equivalent_capacity(mean_wait_s: float, waits_by_capacity: Mapping[float, float]) -> Equivalent | None:
    """Interpolate the capacity that gives `mean_wait_s`, on a log scale. `waits_by_capacity` starts at today's."""
    points = sorted(waits_by_capacity.items())
    (today, today_s), (most, _) = points[0], points[-1]
    if len(points) < 2 or mean_wait_s >= today_s:
        return None
    for (fewer, longer_s), (more, shorter_s) in pairwise(points):
        if shorter_s <= mean_wait_s:
            way = math.log((longer_s + 1) / (mean_wait_s + 1)) / math.log((longer_s + 1) / (shorter_s + 1))
            extra = fewer + way * (more - fewer) - today
            return Equivalent(extra, 100 * extra / today, False)
    return Equivalent(most - today, 100 * (most / today - 1), True)
