"""The options of `fallow price`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fallow.model.errors import InputError

# Stands for every type of GPU that has no value of its own.
ANY = ""
ByType = Mapping[str, float]
_LARGEST = 1e9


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

    def __post_init__(self) -> None:
        for name, flag in (("rates", "--rate"), ("gpu_costs", "--gpu-cost"), ("gpu_watts", "--gpu-watts")):
            values = {kind.lower(): check_positive(value, flag) for kind, value in getattr(self, name).items()}
            object.__setattr__(self, name, values)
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
        named = [*(speedup.gpu_type for speedup in self.speedups), *self.rates, *self.gpu_costs, *self.gpu_watts]
        return [name for name in dict.fromkeys(named) if name != ANY]


def of_type(values: ByType, gpu_type: str) -> float | None:
    return values.get(gpu_type, values.get(ANY))


def check_positive(value: float, name: str) -> float:
    if not (isinstance(value, int | float) and math.isfinite(value) and 1 / _LARGEST <= value <= _LARGEST):
        raise InputError(f"{name} must be a number above 0 and under a billion, not {value!r}.")
    return value


def rounded(value: float, figures: int = 3) -> float:
    return float(f"{value:.{figures}g}")
