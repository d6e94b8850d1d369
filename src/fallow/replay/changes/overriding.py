"""Which of the site's own priorities a change would override: fair share, and its other weights."""

from collections.abc import Iterable
from itertools import pairwise

from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.priority import Factor, PriorityChange, weight_scale
from fallow.replay.scenario import Scenario


def outranked(change: ChangeSet, earlier: Scenario) -> list[Factor]:
    """The site's priority factors whose smallest step the change can outweigh. Fewer points only break ties."""
    if not change.find(PriorityChange):
        return []
    points, steps = most_points(change, earlier), smallest_steps(earlier)
    found = [factor for factor, step in steps.items() if points >= step]
    always = {factor for part in change.parts if isinstance(part, PriorityChange) for factor in part.overrides}
    found += [factor for factor in site_weights(earlier) if factor in always]
    return list(dict.fromkeys(found))


def smallest_steps(scenario: Scenario) -> dict[Factor, float]:
    """The fewest points between two levels of each factor that has several, or 0 if its levels were not given."""
    site, flags = scenario.site, scenario.scheduling.priority_flags
    users = len({(found.account, found.user) for found in site.associations if found.user})
    is_ranked = {"NO_FAIR_TREE", "DEPTH_OBLIVIOUS"}.isdisjoint(flags)

    def step(levels: Iterable[int], flag: str) -> float | None:
        ordered = sorted(set(levels))
        if len(ordered) < 2:
            return None if ordered else 0
        highest = ordered[-1] if {"NO_NORMAL_ALL", f"NO_NORMAL_{flag}"}.isdisjoint(flags) else 1
        return min(upper - lower for lower, upper in pairwise(ordered)) / highest

    shares: dict[Factor, float | None] = {
        # Fair Tree gives each user a rank, and divides it by their number.
        "fair_share": 1 / users if users and is_ranked else 0,
        "recorded": 0,
        "qos": step((qos.priority for qos in site.qos.values()), "QOS"),
        "partition": step((partition.job_factor for partition in site.partitions.values()), "PART"),
        "association": step((found.priority for found in site.associations), "ASSOC"),
    }
    weights = site_weights(scenario).items()
    return {name: weight * share for name, weight in weights if (share := shares.get(name)) is not None}


def unknown_levels(scenario: Scenario) -> list[str]:
    """The weights and listings that a weighted factor needs but that were not given."""
    site, weights = scenario.site, site_weights(scenario)
    absent = {
        "associations": {"fair_share", "association"} & weights.keys() and not site.associations,
        "priority weights": "recorded" in weights,
        "QOS": "qos" in weights and not site.qos,
        "partitions": "partition" in weights and not site.partitions,
    }
    return [listing for listing, is_absent in absent.items() if is_absent]


def site_weights(scenario: Scenario) -> dict[Factor, int]:
    """The site's priority weights, stated or inferred. Size is included only if the site favours large jobs."""
    today = scenario.scheduling
    weights: dict[Factor, int] = {
        "fair_share": today.weight_fair_share,
        "qos": today.weight_qos,
        "partition": today.weight_partition,
        "association": today.weight_association,
        "recorded": scenario.recorded_points,
        "size": 0 if today.favor_small else today.weight_size,
    }
    return {factor: weight for factor, weight in weights.items() if weight and today.multifactor}


def most_points(change: ChangeSet, earlier: Scenario) -> int:
    """The most priority points by which the change can move one job against another."""
    if not change.find(PriorityChange):
        return 0
    changed, today, scale = change.apply(earlier, earlier), earlier.scheduling, weight_scale(earlier.scheduling)
    moved = (
        abs(getattr(changed.scheduling, name) / scale - getattr(today, name) * today.multifactor)
        for name in ("weight_age", "weight_fair_share", "weight_size")
    )
    return round(abs(changed.submit.head_start / scale - earlier.submit.head_start) + sum(moved))
