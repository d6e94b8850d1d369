"""Whether a change overrides the order that the site has chosen: fair share, and its other weights and tiers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import polars as pl

from fallow.model.units import MINUTE
from fallow.recommend.changes import Change, setup_for, weight_scale
from fallow.recommend.outcome import Outcome
from fallow.replay.slurm.world import World
from fallow.slurm.site import Partition

Factor = Literal["fair_share", "qos", "partition", "association", "size"]
# A favoured QOS or partition is overtaken if enough of its jobs wait this much longer, both in share and in time.
_RISE, _RISE_S, _FEWEST_JOBS = 1.2, 5 * MINUTE, 20


@dataclass(frozen=True)
class PolicyChange:
    """The change `overrides` those factors. It moves a job by up to `points`, on the scale of today's `weights`.

    `overtaken` has the favoured QOS and partitions that wait longer: `kind`, `name`, `jobs` and both mean waits.
    """

    overrides: tuple[Factor, ...]
    points: int
    weights: Mapping[Factor, int]
    overtaken: pl.DataFrame


def policy_change(change: Change, earlier: World, before: Outcome, after: Outcome) -> PolicyChange | None:
    """None if the site's order stands, both by the change's points and in the replays."""
    overtaken = _overtaken(earlier, before, after)
    found = outranked(change, earlier)
    # Points that outweigh no rank of fair share by themselves can still do so together with age.
    if change.moves_priorities and "fair_share" in _weights(earlier) and _slowed(before.by_user, after.by_user).height:
        found.append("fair_share")
    overrides = tuple(dict.fromkeys([*found, *overtaken["kind"]]))
    weights = {factor: weight for factor, weight in _weights(earlier).items() if factor in overrides}
    return PolicyChange(overrides, _points(change, earlier), weights, overtaken) if overrides else None


def outranked(change: Change, earlier: World) -> list[Factor]:
    """The factors whose smallest step the change's points can outweigh. Fewer points only break ties."""
    if not change.moves_priorities:
        return []
    points, steps = _points(change, earlier), smallest_steps(earlier)
    found = [factor for factor, step in steps.items() if points >= step]
    if change.fair_share_s and "fair_share" in _weights(earlier):
        found.append("fair_share")
    if "size" in _weights(earlier) and (change.head_start_s or change.small_first_s):
        found.append("size")
    return list(dict.fromkeys(found))


def smallest_steps(world: World) -> dict[Factor, float]:
    """In points, between two levels of each factor that has several. It is 0 if the levels were not given."""
    site, flags = world.site, world.scheduling.priority_flags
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
        "qos": step((qos.priority for qos in site.qos.values()), "QOS"),
        "partition": step((partition.job_factor for partition in site.partitions.values()), "PART"),
        "association": step((found.priority for found in site.associations), "ASSOC"),
    }
    return {name: weight * share for name, weight in _weights(world).items() if (share := shares.get(name)) is not None}


def unknown_levels(world: World) -> list[str]:
    """The listings that were not given, though a factor in force takes its levels from them."""
    site, weights = world.site, _weights(world)
    absent = {
        "associations": {"fair_share", "association"} & weights.keys() and not site.associations,
        "QOS": "qos" in weights and not site.qos,
        "partitions": "partition" in weights and not site.partitions,
    }
    return [listing for listing, is_absent in absent.items() if is_absent]


def _weights(world: World) -> dict[Factor, int]:
    """Those in force, or inferred to be. Size counts where the site favours large jobs."""
    today = world.scheduling
    weights: dict[Factor, int] = {
        "fair_share": today.weight_fair_share,
        "qos": today.weight_qos,
        "partition": today.weight_partition,
        "association": today.weight_association,
        "size": 0 if today.favor_small else today.weight_size,
    }
    return {factor: weight for factor, weight in weights.items() if weight and today.multifactor}


def _points(change: Change, earlier: World) -> int:
    """The most by which the change can move one job against another."""
    if not change.moves_priorities:
        return 0
    setup, today, scale = setup_for(change, earlier), earlier.scheduling, weight_scale(earlier.scheduling)
    moved = (
        abs(getattr(setup.scheduling, name) / scale - getattr(today, name) * today.multifactor)
        for name in ("weight_age", "weight_fair_share", "weight_size")
    )
    return round(setup.submit.head_start / scale + sum(moved))


def _overtaken(world: World, before: Outcome, after: Outcome) -> pl.DataFrame:
    """A cap, or fewer reservations, can undo a priority without touching it."""
    site, weights = world.site, _weights(world)

    def rank(kind: str, name: str) -> tuple[int, ...] | None:
        if kind == "qos":
            return (0,) if "qos" not in weights else (site.qos[name].priority,) if name in site.qos else None
        partition = site.partitions.get(name, Partition())
        return partition.tier, partition.job_factor * ("partition" in weights)

    ranks = {(kind, name): rank(kind, name) for kind, name in before.by_class.select("kind", "name").iter_rows()}

    def is_favoured(kind: str, name: str) -> bool:
        own, others = ranks[kind, name], [rank for key, rank in ranks.items() if key[0] == kind and key[1] != name]
        return any(own is None or other is None or own > other for other in others)

    favoured = pl.Series([is_favoured(*key) for key in ranks], dtype=pl.Boolean)
    return _slowed(before.by_class.filter(favoured), after.by_class.filter(favoured))


def _slowed(before: pl.DataFrame, after: pl.DataFrame) -> pl.DataFrame:
    """The groups that wait clearly longer."""
    old, new = pl.col("baseline_mean_wait_s"), pl.col("mean_wait_s")
    rows = before.rename({"mean_wait_s": "baseline_mean_wait_s"}).with_columns(after["mean_wait_s"])
    return rows.filter(pl.col("jobs") >= _FEWEST_JOBS, new > _RISE * old, new > old + _RISE_S)
