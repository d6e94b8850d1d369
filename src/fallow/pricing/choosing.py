"""Which rate each type gets: a first rate, or a step from today's."""

from collections.abc import Mapping

from fallow.analysis.cluster.pools import PoolUse
from fallow.pricing.first import FirstRate, in_order
from fallow.pricing.options import PriceOptions
from fallow.pricing.steering import Step, is_full

_WANTS_NO_CUT = ("raise", "at_ceiling", "allocated_unused")
_WANTS_NO_RISE = ("lower", "at_floor", "both_idle")
_CLEAR_GAP_PCT = 5


def goes_against_demand(rate: float, today: float | None, step: Step | None, pool: PoolUse | None) -> bool:
    """A gap that is too uncertain for a step is still reason enough not to move the other way."""
    if not (today and step and pool) or rate == today:
        return False
    is_judged = step.other_duty_pct is not None and step.verdict != "too_short"
    gap_pct = pool.duty_pct - (step.other_duty_pct or 0) if is_judged else 0
    if rate > today:
        return step.verdict in _WANTS_NO_RISE or (gap_pct < -_CLEAR_GAP_PCT and not is_full(pool))
    return step.verdict in _WANTS_NO_CUT or gap_pct > _CLEAR_GAP_PCT or is_full(pool)


def chosen_first_rates(
    firsts: Mapping[str, FirstRate],
    today: Mapping[str, float | None],
    steps: Mapping[str, Step],
    pools: Mapping[str, PoolUse],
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
            if goes_against_demand(first.su_per_gpu_hour, today[name], steps.get(name), pools.get(name))
        }
        if not against:
            return chosen, refused
        refused |= against


def stepped(today: float | None, step: Step | None) -> float | None:
    return step.next_rate if step else today
