"""TRESBillingWeights, as Slurm reads them and adds them up."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Literal, TypeVar

Mode = Literal["sum", "max_tres", "max_tres_gres"]
GPU, SHARD = "gres/gpu", "gres/shard"
_BUILT_IN = ("cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages")
_ITEM = re.compile(r"([^=\s]+)=([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)(?:([kmgtp])\S*)?", re.IGNORECASE)
T = TypeVar("T")


@dataclass(frozen=True)
class Weight:
    """One weight as written: `Mem=0.25G` has the name `Mem`, the number 0.25 and the suffix `G`."""

    name: str
    number: float
    suffix: str = ""

    @property
    def tres(self) -> str:
        return self.name.lower()

    @property
    def value(self) -> float:
        """The weight of one unit, which for memory is a MiB. A suffix divides: `1G` is 1/1024 per MiB."""
        unit = 2 if self.tres.partition("/")[0] in ("mem", "bb") else 0
        return self.number / 1024.0 ** max(0, " KMGTP".index(self.suffix.upper() or " ") - unit)

    def __str__(self) -> str:
        return f"{self.name}={self.number:.10g}{self.suffix}"


# With no weights, Slurm bills the CPU count.
Weights = tuple[Weight, ...]
DEFAULT: Weights = (Weight("CPU", 1),)


def parse_weights(text: str, setting: str = "TRESBillingWeights", *, allow_negative: bool = False) -> Weights:
    found = {}
    for item in filter(None, map(str.strip, text.strip('"').split(","))):
        if not (parts := _ITEM.fullmatch(item)) or (parts[2][0] == "-" and not allow_negative):
            raise ValueError(f"{item!r} in {setting} is not NAME=NUMBER")
        found[parts[1].lower()] = Weight(parts[1], float(parts[2]), parts[3] or "")
    return tuple(found.values())


def weights_text(weights: Weights) -> str:
    return ",".join(map(str, weights))


def values_of(weights: Weights) -> dict[str, float]:
    """Each TRES's weight, in the order in which Slurm sums them. The order affects rounding at whole numbers."""

    def place(tres: str) -> tuple[int, str]:
        return _BUILT_IN.index(tres) if tres in _BUILT_IN else len(_BUILT_IN), tres

    ordered = sorted(weights or DEFAULT, key=lambda weight: place(weight.tres))
    return {weight.tres: weight.value for weight in ordered if weight.tres != "billing"}


def mode_of(priority_flags: Iterable[str]) -> Mode:
    flags = set(priority_flags)
    return "max_tres_gres" if "MAX_TRES_GRES" in flags else "max_tres" if "MAX_TRES" in flags else "sum"


def combined(terms: Mapping[str, T], mode: Mode, largest: Callable[[list[T]], T], zero: T) -> T:
    """Combines `terms`, each an amount times its weight, by `mode`. Slurm records the integer part as `billing`."""
    rivals, gres, others = [zero], [zero], [zero]
    for tres, term in terms.items():
        is_gres = tres.startswith("gres/")
        if mode == "sum" or not (is_gres or tres in ("cpu", "mem", "node")):
            others.append(term)
        else:
            (gres if is_gres and mode == "max_tres_gres" else rivals).append(term)
    return reduce(add, [largest(rivals), reduce(add, gres), reduce(add, others)])


def billable(amounts: Mapping[str, float], weights: Weights, mode: Mode) -> float:
    return combined({tres: amounts.get(tres, 0) * value for tres, value in values_of(weights).items()}, mode, max, 0.0)


def gpu_weight(weights: Weights, gpu_type: str, mode: Mode) -> float:
    """The billing for one GPU, which counts both as `gres/gpu` and under its type."""
    return billable({GPU: 1, f"{GPU}:{gpu_type}": 1}, weights, mode)
