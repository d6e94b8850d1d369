"""Generated series of SM activity, as a counter that averages over each 100 ms would give them."""

import numpy as np

from fallow.analysis.periods.grids import Grid
from fallow.analysis.periods.phases import find_phases

TICK_S = 0.1


def cycle_starts(random, period_s, length_s, jitter=0.0, drift=0.0):
    """Each cycle's length errs by `jitter`, and errors add up. The period moves by `drift` from start to end."""
    count = int(length_s / period_s * 1.5) + 3
    trend = 1 + drift * (np.arange(count) * period_s / length_s - 0.5)
    return np.cumsum(period_s * trend * (1 + jitter * random.normal(size=count)).clip(0.5)) - period_s * (
        1 + random.random()
    )


def covered(starts, lengths, length_s):
    """The share of each tick that lies in one of these spans."""
    ends = np.minimum(starts + lengths, np.append(starts[1:], np.inf))
    so_far = np.append(0, np.cumsum(ends - starts))
    ticks = np.arange(round(length_s / TICK_S) + 1) * TICK_S
    edges = np.column_stack([starts, ends]).ravel()
    return np.diff(np.interp(ticks, edges, np.column_stack([so_far[:-1], so_far[1:]]).ravel())) / TICK_S


def stalling(random, period_s, share, length_s, jitter=0.0, drift=0.0):
    return covered(cycle_starts(random, period_s, length_s, jitter, drift), share * period_s, length_s)


def measured(random, values, noise, gaps=0.05):
    """With noise, 1% of ticks missing singly, and the share `gaps` in three stretches."""
    values = (values + noise * random.normal(size=len(values))).clip(0, 100).astype(np.float32)
    values[random.random(len(values)) < 0.01] = np.nan
    for start in random.integers(len(values), size=3):
        values[start : start + int(len(values) * gaps / 3)] = np.nan
    return values


def periodic(seed):
    """A period from 0.5 s to 30 min, and its series. The period is the mean of the cycles that were drawn."""
    random = np.random.default_rng(seed)
    period_s = np.exp(random.uniform(np.log(0.5), np.log(1800)))
    length_s = min(9 * 3600, period_s * np.exp(random.uniform(np.log(15), np.log(300))))
    starts = cycle_starts(random, period_s, length_s, random.uniform(0, 0.08), random.uniform(-0.1, 0.1))
    share = random.uniform(0.1, 0.9) if period_s < 60 or random.random() < 0.5 else random.uniform(0.02, 0.1)
    stalled = covered(starts, share * period_s, length_s)
    # A third have a second, shallower dip in each cycle.
    stalled = np.maximum(stalled, 0.35 * (seed % 3 == 0) * covered(starts + period_s / 2, period_s / 8, length_s))
    high = random.uniform(40, 95)
    values = high * (1 - random.uniform(0.5, 1) * stalled) + np.linspace(0, random.uniform(-5, 5), len(stalled))
    true_s = np.diff(starts[(starts >= 0) & (starts <= length_s)]).mean()
    return true_s, measured(random, values, random.uniform(1, 10), random.uniform(0, 0.15))


def aperiodic(kind, seed):
    random = np.random.default_rng(seed)
    count = int(np.exp(random.uniform(np.log(150), np.log(150_000))))
    if kind == "white noise":
        return measured(random, np.full(count, random.uniform(10, 90)), random.uniform(2, 30))
    if kind == "random walks":
        walk = np.cumsum(random.normal(size=count))
        return measured(random, 100 * (walk - walk.min()) / np.ptp(walk), random.uniform(0, 3))
    length_s = count * TICK_S
    mean_s = np.exp(random.uniform(np.log(0.5), np.log(length_s / 6)))
    number = int(3 * length_s / mean_s) + 20
    burst_s = mean_s * random.uniform(0.05, 0.5)
    bursts = random.exponential(burst_s, number) if seed % 2 else np.full(number, burst_s)
    starts = np.cumsum(np.append(0, bursts[:-1]) + random.exponential(mean_s - burst_s, number)) - mean_s
    return measured(random, 5 + 85 * covered(starts, bursts, length_s), random.uniform(0, 8))


APERIODIC = ("white noise", "random walks", "random bursts")


def periods_found(values, every=1):
    """In seconds. A slower sampler is taken to read one tick in `every`, as nvidia-smi and exporters do."""
    grid = Grid(100 * every, "sm", {"gpu": {"activity": values[::every].copy()}})
    return [row["period_s"] for row in find_phases(grid)]
