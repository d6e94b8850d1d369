"""Which rate each type gets: a first rate, or a step from today's."""

from collections.abc import Mapping
from typing import Literal

from fallow.pricing.first import FirstRate, in_order
from fallow.pricing.options import PriceOptions
from fallow.pricing.steering import Step

ChosenBy = Literal["first_rate", "step"]
_WANTS_NO_CUT = ("raise", "at_ceiling", "both_full", "allocated_unused")
_WANTS_NO_RISE = ("lower", "at_floor", "both_idle")


def goes_against_demand(rate: float, today: float | None, step: Step | None) -> bool:
    if not (today and step) or rate == today:
        return False
    return step.verdict in (_WANTS_NO_RISE if rate > today else _WANTS_NO_CUT)


def chosen_first_rates(
    firsts: Mapping[str, FirstRate],
    today: Mapping[str, float | None],
    steps: Mapping[str, Step],
    options: PriceOptions,
    *,
    has_ledger: bool,
) -> tuple[dict[str, FirstRate], set[str]]:
    """The first rates that are written, and the types for which demand refuses one.

    A speed-up replaces today's rate, unless a ledger shows that steering has begun.
    """
    restarts = bool(options.speedups) and not has_ledger
    wanted = {
        name: first
        for name, first in firsts.items()
        if not today[name] or (restarts and first.method in ("speedup", "specification"))
    }
    refused = set[str]()
    while True:
        written = wanted.keys() - refused
        others = {name: rate for name in today.keys() - written if (rate := stepped(today[name], steps.get(name)))}
        chosen = {name: in_order(name, wanted[name], others, others, options) for name in written}
        against = {
            name
            for name, first in chosen.items()
            if goes_against_demand(first.su_per_gpu_hour, today[name], steps.get(name))
        }
        if not against:
            return chosen, refused
        refused |= against


def stepped(today: float | None, step: Step | None) -> float | None:
    return step.next_rate if step else today
