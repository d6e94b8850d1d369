"""How a site responds to its rates, learnt from its periods so far. docs/price.md gives the model."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fallow.model.steps import Floats

_MODELS = 3000
# A model fits less well far from today's prices and from balance, and demand drifts from month to month.
_BEND, _DRIFT = 0.12, 0.01
# The share of the expected lag that a step compensates for.
_LEAD = 0.6
_LEAST_VARIATION, USUAL_VARIATION = 0.015, 0.2
_RIDGE, _SWEEPS = 1e-4, 200


@dataclass(frozen=True)
class Observations:
    """Logarithms, with a row for each period and a column for each pool. A `delay` is turnaround over run time.

    `months` are the periods' lengths. `variation` is how each pool's demand seems to vary between months, or NaN.
    """

    price: Floats
    load: Floats
    delay: Floats
    months: Floats
    variation: Floats
    is_gpu: NDArray[np.bool_]


@dataclass(frozen=True)
class Response:
    """Many models of the users, each with its `belief`. A gap is a pool's log load less the mean of all pools'.

    In each model, `gaps` are the next period's if the rates stay, apart from chance, and `drawn` has the estimate's
    error added. `slopes[:, i, j]` is how pool i's gap moves with pool j's log rate by then. `settled` and
    `settled_slopes` are `drawn` and `slopes` once a change is fully felt.
    """

    belief: Floats
    gaps: Floats
    drawn: Floats
    slopes: Floats
    settled: Floats
    settled_slopes: Floats

    @property
    def expected_gaps(self) -> Floats:
        return self.belief @ self.gaps

    def chances(self, movable: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """For each pool, the probability that a higher rate helps, and that a lower one does: alone, or with others."""
        alone, together = -(self.slopes.mT @ self.drawn[:, :, None])[:, :, 0], self._balancing(movable)
        rise, fall = (np.maximum(*(self.belief @ (way * own > 0) for own in (alone, together))) for way in (1, -1))
        return rise, fall

    def best_change(self, least: Floats, most: Floats) -> Floats:
        """The change of the log rates, within those bounds, that leaves the smallest squared gaps."""
        # A plain mean would let the few very elastic models shorten every step.
        sizes = np.linalg.norm(self.slopes, axis=(1, 2))
        slopes = np.tensordot(self.belief / sizes, self.slopes, 1) * np.exp(self.belief @ np.log(sizes))
        curvature, gradient, change = _curvature(slopes), slopes.T @ self.expected_gaps, np.zeros(len(least))
        for _ in range(_SWEEPS):
            change = (change - (gradient + curvature @ change) / curvature.trace()).clip(least, most)
        return change

    def elasticities(self, pool: int) -> list[float]:
        """How far the pool's load falls against the others' when its own rate rises: an 80% range and its middle."""
        count = self.gaps.shape[1]
        return self._quantiles(-self.settled_slopes[:, pool, pool] * count / (count - 1), (0.1, 0.5, 0.9))

    def balancing_changes(self, movable: NDArray[np.bool_]) -> list[list[float]]:
        """For each pool, an 80% range for the change of its log rate when the movable ones close all gaps."""
        return [self._quantiles(own, (0.1, 0.9)) for own in self._balancing(movable).T]

    def _balancing(self, movable: NDArray[np.bool_]) -> Floats:
        slopes = self.settled_slopes * movable
        return np.asarray(np.linalg.solve(_curvature(slopes), -slopes.mT @ self.settled[:, :, None])[:, :, 0])

    def _quantiles(self, values: Floats, shares: tuple[float, ...]) -> list[float]:
        return [float(value) for value in np.quantile(values, shares, weights=self.belief, method="inverted_cdf")]


@dataclass(frozen=True)
class _Models:
    """`slopes[:, i, j]` is how pool i's log load moves with pool j's log rate. Other fields broadcast against loads."""

    slopes: Floats
    lag: Floats
    deterrence: Floats
    saturation: Floats
    noise: Floats
    error: Floats

    def loads(self, felt: Floats) -> Floats:
        """The loads at prices that are felt as this much above today's. Demand levels off as prices fall."""
        linear = felt @ self.slopes.mT
        return np.asarray(-np.expm1(-self.saturation * linear.clip(-4, 4)) / self.saturation)


@cache
def _models(is_gpu: tuple[bool, ...]) -> _Models:
    """Users leave the GPUs as their mean price rises, and move between types as one gets dearer against that mean."""
    random, gpus = np.random.default_rng(0), np.array(is_gpu, np.float64)
    each, by_pool = (_MODELS, 1, 1), (_MODELS, len(gpus), 1)
    leaving = 1.2 * random.lognormal(0, 1.1, each)
    moving = 2.5 * leaving * random.lognormal(0, 0.8, each)
    weights = random.gamma(3, 1, by_pool).mT * gpus
    mean = weights / weights.sum(axis=2, keepdims=True)
    slopes = -gpus[:, None] * random.lognormal(0, 0.25, by_pool) * (leaving * mean + moving * (np.diag(gpus) - mean))
    lag, deterrence, saturation = (random.uniform(0.01, most, each) for most in (0.6, 0.15, 1.5))
    return _Models(slopes, lag, deterrence, saturation, random.normal(size=each), random.normal(size=by_pool).mT)


def learn_response(seen: Observations) -> Response:
    """Weigh each model by how well it explains the loads, apart from each pool's own level and what all pools share."""
    models, count = _models(tuple(seen.is_gpu.tolist())), len(seen.months)
    price, lag = seen.price - seen.price[-1], models.lag
    felt = [np.broadcast_to(price[0], (_MODELS, 1, len(seen.is_gpu)))]
    for nth in range(1, count):
        felt.append(lag * felt[-1] + (1 - lag) * (price[nth] + models.deterrence * seen.delay[nth - 1]))
    explained = models.loads(np.concatenate(felt, axis=1))

    is_known = ~np.isnan(seen.variation)
    variation = np.where(is_known, seen.variation, USUAL_VARIATION).clip(min=_LEAST_VARIATION)
    usual = np.exp(np.log(variation).mean())
    noise = usual * np.exp(models.noise * (0.5 if is_known.all() else 1.2))
    age = np.cumsum(seen.months[::-1])[::-1] - seen.months[-1]
    misfit = (
        _BEND**2 * (_gaps(explained) ** 2 + _gaps(seen.load) ** 2).sum(axis=2, keepdims=True) + _DRIFT**2 * age[:, None]
    )
    by_period, by_pool = 1 / (noise**2 / seen.months[:, None] + misfit), (usual / variation) ** 2

    rest, total = seen.load - explained, by_period.sum(axis=1, keepdims=True)
    level = (by_period * rest).sum(axis=1, keepdims=True) / total
    rest = rest - level
    rest -= (rest @ by_pool / by_pool.sum())[:, :, None]
    spread = (len(by_pool) - 1) * (np.log(total) - np.log(by_period).sum(axis=1, keepdims=True))
    score = -((by_period * by_pool * rest**2).sum(axis=(1, 2)) + spread[:, 0, 0]) / 2
    belief = np.exp(score - score.max())

    error = models.error / np.sqrt(total * by_pool)
    held, slopes = level + models.loads(_LEAD * lag * felt[-1]), _gaps(models.slopes.mT).mT
    gaps, drawn, settled = (_gaps(loads)[:, 0] for loads in (held, held + error, level + error))
    return Response(belief / belief.sum(), gaps, drawn, slopes * (1 - _LEAD * lag), settled, slopes)


def _gaps(loads: Floats) -> Floats:
    return np.asarray(loads - loads.mean(axis=-1, keepdims=True))


def _curvature(slopes: Floats) -> Floats:
    """Without a CPU pool only the rates' ratios matter, and the ridge then picks the smallest change."""
    ridge = _RIDGE * (slopes**2).sum(axis=(-2, -1), keepdims=True) * np.eye(slopes.shape[-1])
    return np.asarray(slopes.mT @ slopes + ridge)
