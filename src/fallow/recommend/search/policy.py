"""Whether a change overrides the order that the site has chosen: fair share, and its other weights and tiers."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from fallow.model.units import MINUTE
from fallow.recommend.evaluation.outcome import Outcome
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.overriding import most_points, outranked, site_weights
from fallow.replay.changes.priority import Factor, PriorityChange
from fallow.replay.scenario import Scenario
from fallow.slurm.site import Partition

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


def policy_change(change: ChangeSet, earlier: Scenario, before: Outcome, after: Outcome) -> PolicyChange | None:
    """How the change overrides the site's priorities, by its points or in the replays. None if it does not."""
    overtaken = _overtaken(earlier, before, after)
    found, weights = outranked(change, earlier), site_weights(earlier)
    # Points that outweigh no rank of fair share by themselves can still do so together with age.
    if change.find(PriorityChange) and "fair_share" in weights and _slowed(before.by_user, after.by_user).height:
        found.append("fair_share")
    overrides = tuple(dict.fromkeys([*found, *overtaken["kind"]]))
    weights = {factor: weight for factor, weight in weights.items() if factor in overrides}
    return PolicyChange(overrides, most_points(change, earlier), weights, overtaken) if overrides else None


def _overtaken(scenario: Scenario, before: Outcome, after: Outcome) -> pl.DataFrame:
    """The favoured QOS and partitions that wait longer. A cap, or fewer reservations, can undo a priority too."""
    site, weights = scenario.site, site_weights(scenario)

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
