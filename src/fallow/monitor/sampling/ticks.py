"""Reading the values of `Ticks` without NumPy."""

import math
from array import array
from collections.abc import Sequence

from fallow.model.samples.devices import METRICS, Device


def known_values(values: bytes, devices: Sequence[Device], metric: str) -> dict[str, Sequence[float]]:
    """One metric's readings by UUID, without those that are missing. `devices` are the ones that were sampled."""
    numbers, found = array("f", values), dict[str, Sequence[float]]()
    for nth, device in enumerate(devices):
        series = numbers[nth * len(METRICS) + METRICS.index(metric) :: len(METRICS) * len(devices)]
        # Most series have no NaN, and a sum is the quickest way to tell.
        found[device.uuid] = [value for value in series if not math.isnan(value)] if math.isnan(sum(series)) else series
    return found
