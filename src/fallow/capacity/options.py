"""The options of `fallow capacity`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fallow.model.by_type import ByType, check_positive, checked_by_type
from fallow.model.errors import InputError
from fallow.model.units import DAY, HOUR

_MOST_LOAD, _MOST_FACTOR, _MOST_NODE_GPUS = 10, 100, 256
_BY_TYPE = {
    "gpu_costs": "--gpu-cost",
    "gpu_watts": "--gpu-watts",
    "gpu_memory_mib": "--gpu-memory",
    "slowdowns": "--slowdown",
}


@dataclass(frozen=True)
class NewType:
    """A type that the site lacks. It takes the jobs of the type that it is `like`, `speedup` times as fast.

    By default it is like the type whose jobs wait longest, and has as many GPUs in a node.
    """

    name: str
    speedup: float
    like: str | None = None
    node_gpus: int | None = None

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise InputError("--new-type needs a name, as in --new-type b200,speedup=2.")
        if not 1 / _MOST_FACTOR <= check_positive(self.speedup, "a speed-up") <= _MOST_FACTOR:
            raise InputError(
                f"--new-type: the speed-up is over another GPU, from {1 / _MOST_FACTOR} to {_MOST_FACTOR}."
            )
        if self.node_gpus is not None and not 1 <= self.node_gpus <= _MOST_NODE_GPUS:
            raise InputError(f"--new-type: a node has from 1 to {_MOST_NODE_GPUS} GPUs.")
        object.__setattr__(self, "name", self.name.strip().lower())
        object.__setattr__(self, "like", self.like and self.like.strip().lower())


@dataclass(frozen=True)
class CapacityOptions:
    """Each type's jobs are to wait at most `target_wait_s` on average, after `years` of growth.

    `retire` maps a type to the one that takes its jobs, or to None for the fastest. `slowdowns` say how many times as
    long another type's job runs on a type. Costs and watts are for one GPU, with its part of the node.
    """

    target_wait_s: float = HOUR
    growth_pct: float = 0
    years: float = 1
    new_types: tuple[NewType, ...] = ()
    retire: Mapping[str, str | None] = field(default_factory=dict)
    gpu_costs: ByType = field(default_factory=dict)
    gpu_watts: ByType = field(default_factory=dict)
    gpu_memory_mib: ByType = field(default_factory=dict)
    slowdowns: ByType = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, flag in _BY_TYPE.items():
            object.__setattr__(self, name, checked_by_type(getattr(self, name), flag))
        object.__setattr__(self, "retire", {old.lower(): new and new.lower() for old, new in self.retire.items()})
        ranges = [
            ("--target-wait", self.target_wait_s, 1, 30 * DAY, "1 second to 30 days"),
            ("--growth-pct", self.growth_pct, -50, 400, "-50 to 400 percent a year"),
            ("--years", self.years, 0.25, 10, "0.25 to 10 years"),
            *(("--slowdown", factor, 1, _MOST_FACTOR, "a factor from 1 to 100") for factor in self.slowdowns.values()),
        ]
        for flag, value, least, most, words in ranges:
            if not least <= value <= most:
                raise InputError(f"{flag} takes {words}.")
        if (load := self.load_after(self.years)) > _MOST_LOAD:
            raise InputError(
                f"that growth makes {load:,.0f} times today's demand, which no log foretells. Lower --years."
            )

    def load_after(self, years: float) -> float:
        """The highest demand until then, over today's. If demand falls, that is today's."""
        return round(float((1 + max(0, self.growth_pct) / 100) ** years), 4)

    @property
    def named_types(self) -> dict[str, str]:
        """Each type that an option gives a value for, with that option."""
        return {kind: flag for name, flag in _BY_TYPE.items() for kind in getattr(self, name) if kind}
