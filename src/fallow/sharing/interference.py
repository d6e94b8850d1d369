"""A job's speed beside its neighbours, from busy times alone. docs/sharing.md gives the model and its errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from fallow.config import Settings
from fallow.sharing.pairs import Method, Pair, read_pairs, shipped_pairs


@dataclass(frozen=True)
class Interference:
    """A neighbour that is busy for the share v adds `v * (contention * u + switching)` to the run time of a job that is
    busy for u. Together, the jobs on a GPU do no more than `most_busy` of work.
    """

    contention: float
    switching: float
    most_busy: float

    def speeds(self, busy: Sequence[float]) -> list[float]:
        total = sum(busy)
        speeds = [1 / (1 + (total - own) * (self.contention * own + self.switching)) for own in busy]
        load = sum(own * speed for own, speed in zip(busy, speeds, strict=True))
        return [speed / max(1, load / self.most_busy) for speed in speeds]


def site_interference(method: Method, own: Sequence[Pair] = ()) -> Interference:
    """Fit the site's own pairs. All the shipped pairs together count as one more, which damps the noise of a few."""
    shipped = [pair for pair in shipped_pairs() if pair.method == method]
    own = [pair for pair in own if pair.method == method]
    return fit([*own, *shipped], [1.0] * len(own) + [1 / len(shipped)] * len(shipped))


def site_pairs(settings: Settings) -> tuple[Pair, ...]:
    path = settings.pairs
    return read_pairs(Path(path)) if path else ()


def fit(pairs: Sequence[Pair], weights: Sequence[float] | None = None) -> Interference:
    """Least squares on the added run time, weighted towards errors in speed, with neither term below 0."""
    rows = [
        (weight * speed**2, (own * other, other), 1 / speed - 1)
        for pair, weight in zip(pairs, weights or [1.0] * len(pairs), strict=True)
        for own, other, speed in _both_ways(pair)
    ]
    aa, ab, bb = (sum(weight * x[i] * x[j] for weight, x, _ in rows) for i, j in ((0, 0), (0, 1), (1, 1)))
    ay, by = (sum(weight * x[i] * y for weight, x, y in rows) for i in (0, 1))
    determinant = aa * bb - ab**2
    options = [(max(0.0, ay / aa), 0.0), (0.0, max(0.0, by / bb))]
    options.append(((ay * bb - by * ab) / determinant, (by * aa - ay * ab) / determinant))
    contention, switching = min(
        (option for option in options if min(option) >= 0),
        key=lambda c: sum(weight * (c[0] * x[0] + c[1] * x[1] - y) ** 2 for weight, x, y in rows),
    )
    # A GPU that is time-sliced runs one kernel at a time.
    most = (sum(own * speed for own, _, speed in _both_ways(pair)) for pair in pairs if pair.method == "mps")
    return Interference(contention, switching, max([1.0, *most]))


def mean_error(model: Interference, pairs: Sequence[Pair]) -> float:
    return fmean(abs(model.speeds([own, other])[0] - speed) for pair in pairs for own, other, speed in _both_ways(pair))


def _both_ways(pair: Pair) -> Iterator[tuple[float, float, float]]:
    """For each program of the pair: (its busy share, the other's, its speed)."""
    yield pair.a_busy_pct / 100, pair.b_busy_pct / 100, pair.a_speed
    yield pair.b_busy_pct / 100, pair.a_busy_pct / 100, pair.b_speed
