"""The options of `fallow price`."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from fallow.model.by_type import ANY, ByType, check_positive, checked_by_type, of_type
from fallow.model.errors import InputError
from fallow.model.units import rounded

# A GPU costs no less than a core. The ceiling is over twice the highest published rate.
FLOOR_SU, CEILING_SU = 1, 1000


@dataclass(frozen=True)
class Bounds:
    floor: float = FLOOR_SU
    ceiling: float = CEILING_SU

    def clamped(self, rate: float) -> float:
        return min(self.ceiling, max(self.floor, rate))


@dataclass(frozen=True)
class Speedup:
    """One GPU is `times` as fast as `cores` cores, for an application that has `share` of the GPU-hours."""

    times: float
    gpu_type: str = ANY
    share: float = 1
    cores: int = 1

    def __post_init__(self) -> None:
        for name, value in (("a speed-up", self.times), ("a share of the mix", self.share), ("--cores", self.cores)):
            check_positive(value, name)
        object.__setattr__(self, "gpu_type", self.gpu_type.lower())


@dataclass(frozen=True)
class PriceOptions:
    """`rates` are today's, where Slurm's weights do not say. Costs are purchase prices, with a share of the node's."""

    speedups: tuple[Speedup, ...] = ()
    rates: ByType = field(default_factory=dict)
    scarcity_pct: float = 0
    adoption_pct: float = 0
    gpu_costs: ByType = field(default_factory=dict)
    gpu_watts: ByType = field(default_factory=dict)
    core_cost: float | None = None
    core_watts: float | None = None
    budgets: Path | None = None
    ledger: Path | None = None
    revenue_neutral: bool = False
    min_rates: ByType = field(default_factory=dict)
    max_rates: ByType = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, flag in _BY_TYPE.items():
            object.__setattr__(self, name, checked_by_type(getattr(self, name), flag))
        for kind in {*self.min_rates, *self.max_rates}:
            if (of_type(self.min_rates, kind) or FLOOR_SU) > (of_type(self.max_rates, kind) or math.inf):
                raise InputError(f"--max-rate is below --min-rate, which is {FLOOR_SU} unless it is given.")
        for value, flag in ((self.core_cost, "--core-cost"), (self.core_watts, "--core-watts")):
            if value is not None:
                check_positive(value, flag)
        if bool(self.gpu_costs) != bool(self.core_cost):
            raise InputError("the rate by cost needs both --gpu-cost and --core-cost.")
        if not 0 <= self.scarcity_pct <= 1000:
            raise InputError(f"--scarcity-pct is a surcharge from 0 to 1000, not {self.scarcity_pct:g}.")
        if not 0 <= self.adoption_pct < 100:
            raise InputError(f"--adoption-pct is a discount from 0 to under 100, not {self.adoption_pct:g}.")

    @property
    def named_types(self) -> list[str]:
        named = [speedup.gpu_type for speedup in self.speedups]
        named += [kind for name in _BY_TYPE for kind in getattr(self, name)]
        return [name for name in dict.fromkeys(named) if name != ANY]

    def bounds(self, gpu_type: str, *stated: float | None) -> Bounds:
        """The default ceiling gives way to a higher rate that is `stated`, such as today's."""
        floor = of_type(self.min_rates, gpu_type) or FLOOR_SU
        return Bounds(floor, of_type(self.max_rates, gpu_type) or max(CEILING_SU, floor, *filter(None, stated)))


_BY_TYPE = {
    "rates": "--rate",
    "min_rates": "--min-rate",
    "max_rates": "--max-rate",
    "gpu_costs": "--gpu-cost",
    "gpu_watts": "--gpu-watts",
}


def round_rate(rate: float) -> float:
    """To a rate that can be announced: 1.7, 13.3 or 295."""
    return rounded(rate, 3 if rate >= 10 else 2)
