"""How a site responds to price, learnt from its periods so far. docs/price.md gives the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fallow.model.steps import Floats

# Every combination is a model. Demand is finite, so the gap may level off at a ceiling as the price falls.
_ELASTICITY, _LAG, _DETERRENCE, _NOISE, _CEILING = (
    grid.reshape(-1, 1)
    for grid in np.meshgrid(
        np.geomspace(0.02, 12, 40), np.linspace(0, 0.6, 5), (0, 0.07, 0.15), (0.02, 0.07), (0.5, 0.7, 1, 1.4, 10)
    )
)
_PRIOR = -0.5 * np.log(_ELASTICITY / 1.2) ** 2
# A model fits less well far from balance, and demand drifts from period to period.
_BEND, _DRIFT = 0.18, 0.01
# The share of the expected lag that a step compensates for.
_LEAD = 0.6
_SPREAD = np.array([-1.28, -0.52, 0, 0.52, 1.28])


class Observation(NamedTuple):
    """Log ratios of a pool's price, load (`gap`) and `delay` to the others'. Delay is turnaround over run time."""

    price: float
    gap: float
    delay: float


@dataclass(frozen=True)
class Response:
    """Prices and gaps are logarithms. `held_gap` is the next period's gap if the price stays; `price` closes it.

    The ranges are 80% credible intervals.
    """

    held_gap: float
    price: float
    elasticity: tuple[float, float, float]
    balancing_price: tuple[float, float]


def learn_response(seen: Sequence[Observation]) -> Response:
    """Average over the grid of models, each weighted by how well it fits the observations."""
    price, gap, delay = np.array(seen).T
    felt = np.full((len(_LAG), len(gap)), price[0])
    for nth in range(1, len(gap)):
        felt[:, nth] = (_LAG * felt[:, [nth - 1]] + (1 - _LAG) * (price[nth] + _DETERRENCE * delay[nth - 1]))[:, 0]
    # A logit choice model, in which `share` is the share that chose the GPU.
    share, usual = np.exp(gap - _CEILING).clip(max=0.99), np.exp(-_CEILING)
    levels = (1 - usual) * (np.log(share / (1 - share)) - np.log(usual / (1 - usual))) + _ELASTICITY * felt
    error = _NOISE**2 + (_BEND * gap) ** 2 + _DRIFT**2 * np.arange(len(gap))[::-1]
    weight = ((1 - share) / (1 - usual)) ** 2 / error
    total = weight.sum(axis=1, keepdims=True)
    level = (weight * levels).sum(axis=1, keepdims=True) / total
    misfit = np.log(error) + (gap - _CEILING).clip(min=0) ** 2 / error + weight * (levels - level) ** 2
    score = _PRIOR - (misfit.sum(axis=1, keepdims=True) + np.log(total)) / 2
    belief = np.exp(score - score.max())
    belief /= belief.sum()

    def next_gap(lag: Floats, at: float) -> float:
        return float((belief * (level - _ELASTICITY * (lag * felt[:, -1:] + (1 - lag) * at))).sum())

    low, middle, high = _quantiles(_ELASTICITY, belief, (0.1, 0.5, 0.9))
    least, most = _quantiles((level + _SPREAD / np.sqrt(total)) / _ELASTICITY, belief, (0.1, 0.9))
    at_one, at_e = (next_gap(_LEAD * _LAG, at) for at in (0, 1))
    return Response(next_gap(_LAG, price[-1]), at_one / (at_one - at_e), (low, middle, high), (least, most))


def _quantiles(values: Floats, belief: Floats, shares: Sequence[float]) -> list[float]:
    weights = np.broadcast_to(belief, values.shape).ravel()
    return [float(value) for value in np.quantile(values.ravel(), shares, weights=weights, method="inverted_cdf")]
