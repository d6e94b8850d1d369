"""The changes worth trying. Their sizes follow from the log's own waits, so nothing is tuned to a site by hand."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import polars as pl

from fallow.model.scope import Scope
from fallow.model.units import DAY, HOUR, MINUTE
from fallow.recommend.changes import Change, pool_nodes, with_age
from fallow.recommend.policy import outranked, smallest_steps
from fallow.recommend.safety import cap_obstacle, priority_obstacle
from fallow.replay.prediction import PREDICTORS
from fallow.replay.slurm.limits import TRES_NAMES
from fallow.replay.slurm.world import World

Option = Mapping[str, Any]
_ROUND_S = (
    *(minutes * MINUTE for minutes in (5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 4, 6, 8, 12, 18, 24, 36)),
    *(days * DAY for days in (2, 3, 5, 7, 14, 30)),
)
_LONGEST_WINDOW_S = 30 * DAY
_SHORTLIST = 6
_UNCHANGED = vars(Change())


@dataclass(frozen=True)
class Lever:
    """One way to change Slurm. If it has no `options`, `obstacle` may say why."""

    name: str
    options: tuple[Option, ...]
    obstacle: str | None = None

    def moves(self, current: Change) -> list[Change]:
        """`current` with each option in place of the one that it has, and with none."""
        cleared = {name: _UNCHANGED[name] for option in self.options for name in option if name != "predictor"}
        moved = (replace(current, **(cleared | dict(option))) for option in (*self.options, {}))
        tidied = (change if change.head_start_s else replace(change, predictor="limit") for change in moved)
        return [change for change in dict.fromkeys(tidied) if change not in (current, Change())]


def levers(earlier: World, long_wait_s: float, scope: Scope) -> list[Lever]:
    """`long_wait_s` is today's 99th-percentile wait. `scope` is consulted only for what would be unsafe."""
    has_users = earlier.jobs["user"].n_unique() > 1
    found = [
        *_priority_levers(earlier, long_wait_s),
        *_backfill_levers(earlier, long_wait_s, has_users),
        *_node_levers(earlier),
        _user_caps(earlier, scope, has_users),
    ]
    return [lever for lever in found if lever.options or lever.obstacle]


def shortlist(earlier: World, long_wait_s: float) -> list[Change]:
    """The changes that most often win a full search. Of those that override the site's priorities, only one."""
    short, middle, long = (_head_start(earlier, _round(factor * long_wait_s)) for factor in (0.3, 0.7, 1.5))
    fair_share_s = long if _has_shares(earlier) and not with_age(earlier.scheduling).weight_fair_share else None
    usual = [
        Change(head_start_s=short, predictor="learned"),
        Change(head_start_s=short, predictor="learned", fair_share_s=fair_share_s),
        Change(head_start_s=middle),
        Change(head_start_s=middle, predictor="learned", bf_job_part_count_reserve=2),
        Change(head_start_s=long, predictor="learned", bf_job_part_count_reserve=2),
    ]
    usual = [change for change in usual if earlier.scheduling.backfill or not change.backfill]
    usual = [] if priority_obstacle(earlier.site) else list(dict.fromkeys(usual))
    overriding = [change for change in usual if outranked(change, earlier)]
    changes = [*(change for change in usual if change not in overriding), *overriding[:1]]
    changes += [Change(bf_job_part_count_reserve=1)] * earlier.scheduling.backfill
    if overriding:
        changes += [Change(head_start_s=seconds, predictor="learned") for seconds in _tie_breaking(earlier)]
    if (overriding or not usual) and earlier.scheduling.backfill:
        changes += [Change(bf_job_part_count_reserve=4), *(Change(**window) for window in _windows(earlier)[:1])]
    return list(dict.fromkeys(changes))[:_SHORTLIST]


def _priority_levers(earlier: World, long_wait_s: float) -> list[Lever]:
    if obstacle := priority_obstacle(earlier.site):
        return [Lever("changes to priority", (), obstacle)]
    aged = with_age(earlier.scheduling)
    spans = [_head_start(earlier, seconds) for seconds in _spans(long_wait_s, 0.125, 0.25, 0.5, 1, 1.5, 2, 3, 5)]
    spans += [seconds for seconds in _tie_breaking(earlier) if seconds < max(spans) and smallest_steps(earlier)]
    head_starts = [
        {"head_start_s": seconds, "predictor": predictor}
        for seconds in dict.fromkeys(spans)
        for predictor in PREDICTORS
    ]
    worth_s = aged.weight_fair_share * aged.max_age_s / aged.weight_age
    fair_shares = [round(worth_s * factor) for factor in (0.25, 4)] if worth_s else _spans(long_wait_s, 0.5, 1, 2, 4)
    return [
        Lever("a head start for small jobs", tuple(head_starts)),
        Lever("the weight of age", _options("age_factor", [4, 16] if _has_other_weights(earlier) else [])),
        Lever("the weight of fair share", _options("fair_share_s", fair_shares if _has_shares(earlier) else [])),
        Lever("the weight of size", _options("small_first_s", _spans(long_wait_s, 0.5, 2))),
    ]


def _tie_breaking(earlier: World) -> list[int]:
    """The longest head start, if any, that outweighs no step of the site's own priorities."""
    spans = (seconds for seconds in reversed(_ROUND_S) if seconds < earlier.scheduling.max_age_s)
    return list(islice((seconds for seconds in spans if not outranked(Change(head_start_s=seconds), earlier)), 1))


def _backfill_levers(earlier: World, long_wait_s: float, has_users: bool) -> list[Lever]:
    settings = earlier.scheduling
    if not settings.backfill:
        return [Lever("changes to backfill", (), "backfill is switched off")]
    reservations = (
        *_options("bf_job_part_count_reserve", [1, 2, 4, 16]),
        *_options("bf_min_age_reserve_s", _spans(long_wait_s, 0.1, 0.25, 0.5)),
    )
    # Slurm ignores a depth for each user beside one for each association.
    by_user = has_users and earlier.site.option("SchedulerParameters", "bf_max_job_assoc") in (None, "0")
    depths = (
        *_options("bf_max_job_test", [min(10**6, 4 * settings.bf_max_job_test)]),
        *_options("bf_max_job_user", [10, 50] if by_user else []),
    )
    intervals = [settings.bf_interval_s // 2] if settings.bf_interval_s >= 30 else []
    return [
        Lever("how many jobs reserve nodes", reservations),
        Lever("backfill's window", _windows(earlier)),
        Lever("backfill's depth", depths),
        Lever("backfill's interval", _options("bf_interval_s", intervals)),
    ]


def _spans(long_wait_s: float, *factors: float) -> list[int]:
    return list(dict.fromkeys(_round(factor * long_wait_s) for factor in factors))


def _round(seconds: float) -> int:
    return min(_ROUND_S, key=lambda round_s: max(round_s / max(seconds, 1), seconds / round_s))


def _head_start(earlier: World, seconds: int) -> int:
    """Age stops counting at PriorityMaxAge. A longer head start could keep a large job waiting for ever."""
    return min(seconds, max((round_s for round_s in _ROUND_S if round_s < earlier.scheduling.max_age_s), default=30))


def _options(name: str, values: list[int]) -> tuple[Option, ...]:
    return tuple({name: value} for value in values)


def _has_shares(earlier: World) -> bool:
    """Fair share needs several associations. If the site's are known, nearly every job must have one."""
    members = [found.user for found in earlier.site.associations if found.user]
    listed = earlier.jobs.select(pl.col("user").is_in(members).mean()).item() if members else 1
    return earlier.jobs["leaf"].n_unique() > 1 and (listed or 0) >= 0.9


def _has_other_weights(earlier: World) -> bool:
    return replace(earlier.scheduling, weight_age=0).has_weights


def _windows(earlier: World) -> tuple[Option, ...]:
    """Only longer ones: a job that would start beyond the window gets no reservation, and can starve."""
    settings = earlier.scheduling
    longest_s = earlier.jobs.select(pl.col("limit_s").quantile(0.999)).item()
    windows = (min(_LONGEST_WINDOW_S, -int(-factor * longest_s // DAY) * DAY) for factor in (1, 3))
    # The resolution grows with the window, so that a cycle costs the controller no more.
    return tuple(
        {
            "bf_window_s": window,
            "bf_resolution_s": min(HOUR, settings.bf_resolution_s * -(-window // settings.bf_window_s)),
        }
        for window in dict.fromkeys(windows)
        if window > settings.bf_window_s
    )


def _node_levers(earlier: World) -> list[Lever]:
    packing, pool = "packing onto partly used nodes", "a pool for short jobs"
    if earlier.pooled:
        return [
            Lever(name, (), "it needs the cluster's nodes and each job's share of them") for name in (packing, pool)
        ]
    settings = earlier.scheduling
    by_size = {len(pool_nodes(earlier.cluster, pct)): pct for pct in (10, 5)}
    limits = earlier.jobs.select(pl.col("limit_s").quantile([0.25, 0.5], "lower")).item()
    pools = (
        {"short_pool_pct": pct, "short_pool_s": -(-limit_s // MINUTE) * MINUTE}
        for nodes, pct in by_size.items()
        for limit_s in dict.fromkeys(map(int, limits))
        if nodes and limit_s
    )
    return [
        Lever(packing, ({"packing": True},) if settings.least_loaded or not settings.bf_busy_nodes else ()),
        Lever(pool, tuple(pools), "the cluster has too few nodes of a kind" if 0 in by_size else None),
    ]


def _user_caps(earlier: World, scope: Scope, has_users: bool) -> Lever:
    name = "a cap for each user"
    if not (has_users and earlier.resource in TRES_NAMES):
        return Lever(name, ())
    if scope.only_partitions:
        return Lever(name, (), "it would also bind in the partitions that were left out")
    if obstacle := cap_obstacle(earlier):
        return Lever(name, (), obstacle)
    capacity = earlier.cluster.total(earlier.resource) or 0
    # Slurm would never start a job that is larger than the cap. A heterogeneous one's parts count together.
    whole = pl.col("job_id").str.extract(r"^(.*)\+")
    sizes = scope.jobs.filter(~pl.col("never_fits")).select("job_id", whole.alias("whole"), size=scope.size)
    parts = sizes.drop_nulls("whole").unique("job_id").group_by("whole").agg(pl.sum("size"))
    largest = pl.concat([sizes["size"], parts["size"]]).to_frame().select(pl.max("size")).item() or 0
    if caps := [cap for share in (0.25, 0.5, 0.75) if (cap := int(share * capacity)) >= largest]:
        return Lever(name, _options("user_cap", caps))
    return Lever(name, (), "single jobs take over three quarters of the cluster")
