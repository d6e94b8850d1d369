"""A policy is a choice of four parts: queue order, backfill, run-time estimate and placement.

The Slurm model is the exception: `replay.slurm` runs it, and the site's configuration supplies its parts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fallow.model.errors import InputError
from fallow.model.units import DAY, HOUR
from fallow.replay.engine.textbook.backfill import Backfill, Easy, ShortestFirst
from fallow.replay.engine.textbook.conservative import Conservative
from fallow.replay.engine.textbook.estimates import Estimator, Exact, LastTwo
from fallow.replay.engine.textbook.jobs import JobArrays
from fallow.replay.engine.textbook.orders import QueueOrder, SmallestFirst
from fallow.replay.engine.textbook.placement import BestFit, Placement, Spread
from fallow.replay.engine.textbook.state import EngineState

T = TypeVar("T")
POOL = "pool"
SLURM = "slurm"
DEFAULT_DEPTH = 500

# A new part is one class and one line here.
ORDERS: Mapping[str, Callable[[JobArrays, "Policy"], QueueOrder]] = {
    "arrival": lambda jobs, _: QueueOrder(jobs),
    "smallest-first": lambda jobs, policy: SmallestFirst(jobs, policy.ageing_s),
}
BACKFILLS: Mapping[str, Callable[[EngineState, "Policy"], Backfill]] = {
    "none": lambda state, _: Backfill(state),
    "easy": lambda state, _: Easy(state),
    "shortest-first": lambda state, _: ShortestFirst(state),
    "conservative": lambda state, policy: Conservative(state, policy.backfill_depth or DEFAULT_DEPTH),
}
ESTIMATES: Mapping[str, Callable[[JobArrays], Estimator]] = {"limit": Estimator, "last-two": LastTwo, "exact": Exact}
PLACEMENTS: Mapping[str, Callable[[], Placement]] = {
    "first-fit": Placement,
    "best-fit": BestFit,
    "spread": Spread,
    POOL: Placement,
}


@dataclass(frozen=True)
class Policy:
    """With no `placement`, jobs go on the first nodes that fit, or in one pool if the log has only processor counts."""

    order: str = "arrival"
    backfill: str = "easy"
    estimate: str = "limit"
    placement: str | None = None
    ageing_s: int = DAY
    backfill_depth: int | None = None

    def __post_init__(self) -> None:
        _choose(ORDERS, self.order, "queue order")
        _choose({**BACKFILLS, SLURM: None}, self.backfill, "backfill")
        parts = self.order, self.estimate, self.placement or POOL, self.ageing_s, self.backfill_depth
        if self.is_slurm and parts != ("arrival", "limit", POOL, DAY, None):
            raise InputError(
                "the policy slurm takes its parts from --slurm-config. Only `--placement pool` changes it."
            )
        _choose(ESTIMATES, self.estimate, "estimate")
        _choose(PLACEMENTS, self.placement or POOL, "placement")
        if not 0 <= self.ageing_s <= 3650 * DAY:
            raise InputError("--ageing must be from 0 to 10 years.")
        if self.backfill_depth is not None and not 1 <= self.backfill_depth < 2**31:
            raise InputError("--backfill-depth must be 1 or more, and under 2 billion.")

    @staticmethod
    def named(name: str, **changes: Any) -> "Policy":
        """A standard policy, with each change that is not None."""
        policy = _choose(POLICIES, name.lower(), "policy")
        return replace(policy, **{part: value for part, value in changes.items() if value is not None})

    @property
    def is_slurm(self) -> bool:
        return self.backfill == SLURM

    @property
    def name(self) -> str:
        """The nearest standard policy, and the parts that differ from it."""
        alike = (item for item in POLICIES.items() if item[1].backfill == self.backfill)
        standard, base = next(alike, (self.backfill, Policy()))
        own, usual = ((policy.order, policy.estimate, policy.placement) for policy in (self, base))
        parts = [part for part, other in zip(own, usual, strict=True) if part != other]
        parts += [f"ageing {self.ageing_s / HOUR:g}h"] if self.ageing_s != base.ageing_s else []
        parts += [f"depth {self.backfill_depth}"] if self.backfill_depth else []
        return ", ".join([standard, *filter(None, parts)])


def _choose(choices: Mapping[str, T], name: str, what: str) -> T:
    if name not in choices:
        raise InputError(f"unknown {what} {name!r}. Choose from: {', '.join(choices)}.")
    return choices[name]


POLICIES = {
    "fcfs": Policy(backfill="none"),
    "easy": Policy(),
    "conservative": Policy(backfill="conservative"),
    "easy++": Policy(backfill="shortest-first", estimate="last-two"),
    SLURM: Policy(backfill=SLURM),
}
