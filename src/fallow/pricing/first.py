"""A first rate, which needs no history: by speed-up, specification, cost or other centres' rates."""

from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from fallow.config import Costs
from fallow.pricing.options import ANY, PriceOptions, Speedup, of_type, rounded
from fallow.pricing.references import SU_A_POINT, Published, model_of, published_for, score_of

_HOURS_A_YEAR = 8766
ASSUMED_SOLD = 0.8


@dataclass(frozen=True)
class Line:
    """One step of the calculation, and the rate after it."""

    label: str
    su_per_gpu_hour: float


@dataclass(frozen=True)
class FirstRate:
    """The rate comes from `method`. The last three fields are only for comparison."""

    su_per_gpu_hour: float
    method: Literal["speedup", "specification", "cost", "other_centres"]
    unadjusted: Line
    working: tuple[Line, ...]
    by_cost: Line | None
    by_specification: Line | None
    other_centres: tuple[Published, ...]


def first_rate(
    gpu_type: str, options: PriceOptions, costs: Costs, sold: tuple[float | None, float | None] = (None, None)
) -> FirstRate | None:
    """None if nothing is known of the GPU. `sold` is the measured share of the GPUs' and the cores' hours in use."""
    by_cost, by_specification = _by_cost(gpu_type, options, costs, sold), _by_specification(gpu_type)
    centres = published_for(gpu_type)
    method: Literal["speedup", "specification", "cost", "other_centres"]
    if lines := _by_speedup(gpu_type, options) or _by_speedup(ANY, options):
        method = "speedup"
    elif lines := _scaled_from_another(gpu_type, options):
        method = "specification"
    elif by_cost:
        method, lines = "cost", [by_cost]
    elif model := model_of(gpu_type):
        middle = median(rate.su_per_gpu_hour for rate in centres)
        method, lines = "other_centres", [Line(f"The median of {len(centres)} published rates for the {model}", middle)]
    else:
        return None
    unadjusted = lines[-1]
    scarce = unadjusted.su_per_gpu_hour * (1 + options.scarcity_pct / 100)
    lines.append(Line(f"Surcharge for scarcity: {options.scarcity_pct:g}%", scarce))
    rate = scarce * (1 - options.adoption_pct / 100)
    lines.append(Line(f"Discount for slow adoption: {options.adoption_pct:g}%", rate))
    return FirstRate(rounded(rate, 4), method, unadjusted, tuple(lines), by_cost, by_specification, centres)


def _by_speedup(gpu_type: str, options: PriceOptions) -> list[Line]:
    """The rate from speed-ups. Several applications are weighted by their shares of the GPU-hours."""
    mix = [speedup for speedup in options.speedups if speedup.gpu_type == gpu_type]
    total = sum(speedup.share for speedup in mix)

    def line(speedup: Speedup) -> Line:
        against = "one core" if speedup.cores == 1 else f"{speedup.cores:,} cores"
        share = f", for {speedup.share / total:.0%} of GPU-hours" if len(mix) > 1 else ""
        return Line(f"A GPU is {speedup.times:g} times as fast as {against}{share}", speedup.times * speedup.cores)

    lines = list(map(line, mix))
    if len(mix) > 1:
        lines.append(Line("The mix", fmean([line.su_per_gpu_hour for line in lines], [each.share for each in mix])))
    return lines


def _scaled_from_another(gpu_type: str, options: PriceOptions) -> list[Line]:
    for other in options.named_types:
        if (lines := _by_speedup(other, options)) and (theirs := score_of(other)) and (own := score_of(gpu_type)):
            label = f"The {model_of(other)}'s speed-up, times {own:g} over {theirs:g} points of specification"
            return [Line(label, lines[-1].su_per_gpu_hour * own / theirs)]
    return []


def _by_specification(gpu_type: str) -> Line | None:
    score = score_of(gpu_type)
    label = (
        f"{score} points by the Digital Research Alliance of Canada, at other centres' median of {SU_A_POINT:.0f} SU"
    )
    return Line(label, score * SU_A_POINT) if score else None


def _by_cost(
    gpu_type: str, options: PriceOptions, costs: Costs, sold: tuple[float | None, float | None]
) -> Line | None:
    if not ((purchase := of_type(options.gpu_costs, gpu_type)) and options.core_cost):
        return None
    watts = of_type(options.gpu_watts, gpu_type), options.core_watts
    shares = [share or ASSUMED_SOLD for share in sold]

    def hourly(price: float, power_w: float | None, share: float) -> float:
        owning = price * (1 / costs.lifetime_years + costs.staff_pct / 100) / _HOURS_A_YEAR / share
        return owning + ((power_w or 0) / 1000 * costs.pue * costs.per_kwh if all(watts) else 0)

    gpu, core = hourly(purchase, watts[0], shares[0]), hourly(options.core_cost, watts[1], shares[1])
    label = (
        f"{gpu:.3g} over {core:.3g} {costs.currency} an hour, with {shares[0]:.0%} and {shares[1]:.0%} of hours sold"
        + ("" if all(watts) else ", and power left out")
    )
    return Line(label, gpu / core)
