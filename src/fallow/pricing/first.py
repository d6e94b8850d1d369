"""A first rate, which needs no history: by speed-up, specification, cost or other centres' rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Literal

from fallow.config import Costs
from fallow.model.by_type import ANY, of_type
from fallow.model.gpu_models import is_faster, model_of, score_of
from fallow.model.units import HOUR, YEAR
from fallow.pricing.options import PriceOptions, Speedup, round_rate
from fallow.pricing.references import SU_A_POINT, Published, published_for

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


def first_rates(
    types: Sequence[str], options: PriceOptions, costs: Costs, sold: tuple[float | None, float | None]
) -> dict[str, FirstRate]:
    """A rate for each type of which anything is known. The most common type comes first in `types`.

    `sold` is the share of all GPUs' hours, and of the cores', that jobs held. A type's own share would make it dearer
    for being idle.
    """
    found = {name: rate for name in types if (rate := _first_rate(name, types, options, costs, sold))}
    for name in sorted(found, key=lambda name: sum(is_faster(name, other) for other in found)):
        found[name] = in_order(name, found[name], {other: found[other].su_per_gpu_hour for other in found}, {}, options)
    return found


def in_order(
    gpu_type: str, first: FirstRate, at_least: Mapping[str, float], at_most: Mapping[str, float], options: PriceOptions
) -> FirstRate:
    """The first rate, made no less than slower types' in `at_least`, and no more than faster types' in `at_most`.

    Two types that each have their own speed-up are as fast as that says.
    """

    def outruns(fast: str, slow: str) -> bool:
        own, theirs = _by_speedup(fast, options), _by_speedup(slow, options)
        return own[-1].su_per_gpu_hour > theirs[-1].su_per_gpu_hour if own and theirs else is_faster(fast, slow)

    lines = [Line("No less than a slower type", rate) for name, rate in at_least.items() if outruns(gpu_type, name)]
    first = _moved(first, max(lines, key=_rate, default=None), 1)
    lines = [Line("No more than a faster type", rate) for name, rate in at_most.items() if outruns(name, gpu_type)]
    first = _moved(first, min(lines, key=_rate, default=None), -1)
    bounds = options.bounds(gpu_type, first.su_per_gpu_hour)
    return _moved(_moved(first, Line("The floor", bounds.floor), 1), Line("The ceiling", bounds.ceiling), -1)


def _rate(line: Line) -> float:
    return line.su_per_gpu_hour


def _moved(first: FirstRate, line: Line | None, way: int) -> FirstRate:
    """The rate taken to the line's, if that lies up (1) or down (-1) from it."""
    if line is None or way * (line.su_per_gpu_hour - first.su_per_gpu_hour) <= 0:
        return first
    return replace(first, su_per_gpu_hour=line.su_per_gpu_hour, working=(*first.working, line))


def _first_rate(
    gpu_type: str, types: Sequence[str], options: PriceOptions, costs: Costs, sold: tuple[float | None, float | None]
) -> FirstRate | None:
    by_cost, by_specification = _by_cost(gpu_type, options, costs, sold), _by_specification(gpu_type)
    method: Literal["speedup", "specification", "cost", "other_centres"]
    if lines := _by_speedup(gpu_type, options) or _by_speedup(ANY, options):
        method = "speedup"
    elif lines := _scaled_from_another(gpu_type, options):
        method = "specification"
    elif by_cost:
        method, lines = "cost", [by_cost]
    elif lines := _by_other_centres(gpu_type, types):
        method = "other_centres"
    else:
        return None
    unadjusted = lines[-1]
    scarce = unadjusted.su_per_gpu_hour * (1 + options.scarcity_pct / 100)
    lines.append(Line(f"Surcharge for scarcity: {options.scarcity_pct:g}%", scarce))
    rate = scarce * (1 - options.adoption_pct / 100)
    lines.append(Line(f"Discount for slow adoption: {options.adoption_pct:g}%", rate))
    rate = rate if rate in (speedup.times for speedup in options.speedups) else round_rate(rate)
    return FirstRate(rate, method, unadjusted, tuple(lines), by_cost, by_specification, published_for(gpu_type))


def _by_other_centres(gpu_type: str, types: Sequence[str]) -> list[Line]:
    """Centres differ more than models do, so one type takes its median, and the others keep their ratios to it."""
    main = next(filter(score_of, types)) if score_of(gpu_type) else gpu_type
    if not (model := model_of(main)):
        return []
    centres = published_for(main)
    middle = median(rate.su_per_gpu_hour for rate in centres)
    lines = [Line(f"The median of {len(centres)} published rates for the {model}", middle)]
    if (own := score_of(gpu_type)) and (theirs := score_of(main)) and own != theirs:
        label = f"The {model}'s median of {middle:.0f}, times {own:g} over {theirs:g} points of specification"
        lines.append(Line(label, middle * own / theirs))
    return lines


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
        powering = costs.power_a_year(power_w or 0) * all(watts)
        return (costs.owning_a_year(price) / share + powering) * HOUR / YEAR

    gpu, core = hourly(purchase, watts[0], shares[0]), hourly(options.core_cost, watts[1], shares[1])
    label = (
        f"{gpu:.3g} over {core:.3g} {costs.currency} an hour, with {shares[0]:.0%} and {shares[1]:.0%} of hours sold"
        + ("" if all(watts) else ", and power left out")
    )
    return Line(label, gpu / core)
