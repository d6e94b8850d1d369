"""How much longer reclaiming made a launch, from the trials of native/budget.c and the costs that they cannot see."""

import math
from dataclasses import dataclass

from fallow.model.samples.records import NS
from fallow.mpi.guests import Account
from fallow.mpi.records import Nature, RankRecord

# Fewer comparisons than this are too few to estimate their variance.
_FEWEST_COMPARISONS = 10
# A wider interval means that the program's pace varies too much for the trials to measure a slowdown.
_WIDEST_MARGIN = 0.1
# What the library may add to a call. docs/benchmarks.md has the measurements.
_CALL_NS = 150


@dataclass(frozen=True)
class Slowdown:
    """In percent. `bound_pct` holds with 97.5% confidence, and includes what closed blocks cost too."""

    bound_pct: float
    pct: float | None = None
    range_pct: tuple[float, float] | None = None


def total(records: list[RankRecord], name: str) -> int:
    return sum(record[name] for record in records)


def open_share(records: list[RankRecord]) -> float:
    return total(records, "open_time") / max(1, total(records, "open_time") + total(records, "closed_time")) or 1


def slowdown_of(records: list[RankRecord], accounts: list[Account]) -> Slowdown:
    run_ns = max(1, *(record["end"] - record["start"] for record in records))
    keeper_ns = NS * max((account.keeper_s for account in accounts), default=0)
    steady = (keeper_ns + max(_CALL_NS * _working_calls(record) + record["gating"] for record in records)) / run_ns
    late = max(record["delay"] for record in records) / run_ns
    # At worst the program stood still whenever a rank slept.
    most = min(1, total(records, "slept") / run_ns)
    if not (trials := _trials(records)):
        return Slowdown(_longer_pct(most + steady))
    mean, margin = trials
    # Across nodes, the trials time only the program's own code, so late wake-ups are added.
    mean += late * (len({record["clock"] for record in records}) > 1)
    bound_pct = _longer_pct(min(most, max(late, mean + margin)) + steady)
    if margin > _WIDEST_MARGIN * open_share(records):
        return Slowdown(bound_pct)
    return Slowdown(bound_pct, _longer_pct(mean), (_longer_pct(mean - margin), _longer_pct(mean + margin)))


def _trials(records: list[RankRecord]) -> tuple[float, float] | None:
    """The share of the run that was lost, and half the width of its 95% interval."""
    trials, controls, share = total(records, "trials"), total(records, "controls"), open_share(records)
    if not trials or trials + controls < _FEWEST_COMPARISONS:
        return None
    mean = total(records, "trial_sum") / 1e6 / trials
    among_trials = (total(records, "trial_squares") / 1e6 - trials * mean**2) / max(1, trials - 1)
    variance = max(among_trials, total(records, "control_squares") / 1e6 / max(1, controls))
    # Neighbouring controls share their blocks, and so do trials when many blocks are closed.
    freedom, effective = trials - 1 + controls / 2, trials * max(share, 1 - share)
    # Student's quantile, within 2% from four degrees of freedom on.
    margin = (1.96 + 2.4 / freedom + 3 / freedom**2) * math.sqrt(variance / effective)
    return share * mean, share * margin


def _working_calls(record: RankRecord) -> float:
    """Tests that only waited held nothing up."""
    sites = record.sites
    idle_share = (sites["nature"] == Nature.POLL) * sites["waited"] / sites["time"].clip(1)
    return float((sites["calls"] * (1 - idle_share.clip(0, 1))).sum())


def _longer_pct(lost_share: float) -> float:
    """A run that lost a fifth of its time took 25% longer."""
    return 100 * lost_share / max(0.01, 1 - lost_share)
