"""Inferring unstated capacity and caps from the log, by what ran while other jobs waited."""

from collections import Counter

import numpy as np
import polars as pl

from fallow.model.jobs.coverage import Span
from fallow.model.steps import Steps, Stretches
from fallow.model.timeline import ALWAYS
from fallow.model.units import DAY, HOUR, MINUTE
from fallow.replay.engine.common.layout import Int64s
from fallow.replay.reservations import Window
from fallow.replay.scenario import OUTAGES, Scenario

EVIDENCE = ("job", "user", "island", "shape", "size", "arrival_s", "recorded_wait_s", "run_s")
_BEGAN = pl.col("arrival_s") + pl.col("recorded_wait_s")
_ENDED = _BEGAN + pl.col("run_s")
# A shorter wait may be only the scheduler's delay.
_STUCK_FROM = pl.col("arrival_s") + 5 * MINUTE
# One user's waits may come from a cap, so a shortage needs two users waiting, for an hour of the day.
_USERS_FOR_A_SHORTAGE, _SHORTAGE_S = 2, HOUR
_USUAL_LEVEL = 0.75
_DAYS_OF_GRACE = 1
_STILL_SHARE, _SHUTDOWN_S, _MAINTENANCE = 0.1, 4 * HOUR, "inferred maintenance"
_CAP_LEVEL, _AT_CAP_SHARE, _OVER_CAP_SHARE, _CAP_EVIDENCE_S = 0.9, 0.5, 0.02, DAY
_MOST_USERS_EXAMINED = 200


def daily_shortages(scenario: Scenario, period: Span) -> pl.DataFrame:
    """Whole-day outages that cut each island's capacity to the use that it reached while users waited."""
    outages = [pl.DataFrame(schema=OUTAGES)]
    for (island,), jobs in sorted(_recorded(scenario).partition_by("island", as_dict=True).items()):
        wanted, nodes, amounts = _main_resource(scenario, island, jobs)
        days = _daily_levels(jobs.with_columns(size=wanted), period)
        days = days.select(
            start=pl.col("day") * DAY, end=(pl.col("day") + 1) * DAY, amount=int(amounts.sum()) - pl.col("level")
        )
        days = days.cast(pl.Int64).filter(pl.col("amount") > 0)
        if scenario.pooled:
            outages.append(days.select(pl.lit(island, pl.Int64).alias("node"), "start", "end", "amount"))
            continue
        order = _evenly_mixed(scenario, nodes)
        halfway = np.cumsum(amounts[order]) - amounts[order] / 2
        counts = np.searchsorted(halfway[:-1], days["amount"].to_numpy(), side="right")
        down = days.with_columns(
            node=pl.Series([nodes[order[:count]].tolist() for count in counts], dtype=pl.List(pl.Int64))
        )
        outages.append(down.explode("node").drop_nulls().select("node", "start", "end", amount=pl.lit(1, pl.Int64)))
    return pl.concat(outages)


def user_ceilings(scenario: Scenario, span: Span) -> dict[str, int]:
    """Infer users' caps: the level that a user mostly held, and rarely passed, while waiting beside free capacity."""
    jobs = _recorded(scenario).filter(pl.col("arrival_s") < span[1], pl.col("size") > 0)
    capacity = scenario.cluster.total(scenario.resource) or 0
    used = Steps.of(jobs, _BEGAN, _ENDED, pl.col("size"))
    waits = jobs.drop_nulls("user").group_by("user").agg(pl.sum("recorded_wait_s"))
    waits = waits.filter(pl.col("recorded_wait_s") >= _CAP_EVIDENCE_S).sort("recorded_wait_s", "user")
    examined = jobs.join(waits.tail(_MOST_USERS_EXAMINED), on="user", how="semi")
    found = {str(user): _ceiling(own, used, capacity, span) for (user,), own in examined.group_by("user")}
    return {user: cap for user, cap in sorted(found.items()) if cap}


def _ceiling(own: pl.DataFrame, used: Steps, capacity: float, span: Span) -> int | None:
    stuck = Steps.of(own, _STUCK_FROM, _BEGAN, pl.lit(1))
    if np.diff(stuck.times) @ (stuck.levels[:-1] > 0) < _CAP_EVIDENCE_S:
        return None
    held, wanted = Steps.of(own, _BEGAN, _ENDED, pl.col("size")), Steps.of(own, _STUCK_FROM, _BEGAN, pl.col("size"))
    # The cluster's use matters only while this user waits, which is a small part of the time.
    used = used.during(stuck)
    time = Stretches.of([span], used, stuck, held)
    level, count = time.levels(held), time.levels(stuck)
    need = time.levels(wanted) / np.maximum(count, 1)
    needless = time.lengths * (capacity - time.levels(used) >= need) * (count > 0)
    if needless.sum() < _CAP_EVIDENCE_S:
        return None
    weights = needless * count
    cap = np.quantile(level, _CAP_LEVEL, weights=weights, method="inverted_cdf")
    at_cap = weights[(level <= cap) & (level + need > cap)].sum() / weights.sum()
    rarely_passed = time.hours((level - cap).clip(0)) <= _OVER_CAP_SHARE * time.hours(level)
    return int(np.ceil(cap)) if cap >= 1 and at_cap >= _AT_CAP_SHARE and rarely_passed else None


def _recorded(scenario: Scenario) -> pl.DataFrame:
    return scenario.jobs.select(EVIDENCE).drop_nulls(["job", "recorded_wait_s"])


def _daily_levels(jobs: pl.DataFrame, period: Span) -> pl.DataFrame:
    """For each day with a shortage, the highest upper quartile of use: in the shortage, all day, or at job starts."""
    used = Steps.of(jobs, _BEGAN, _ENDED, pl.col("size"))
    # Overlaps between one user's waits are cut out, so that the sum counts waiting users.
    waits = jobs.select(pl.coalesce("user", pl.col("job").cast(pl.String)), since=_STUCK_FROM, until=_BEGAN)
    covered = pl.col("until").cum_max().shift().over("user")
    waits = waits.filter(pl.col("until") > pl.col("since")).sort("since")
    waiting = Steps.of(waits, pl.max_horizontal("since", covered), pl.col("until"), pl.lit(1))
    midnights = np.arange(period[0] // DAY * DAY, period[1], DAY, dtype=np.float64)
    time = Stretches.of([period], used, waiting, Steps(midnights, midnights))
    moments = pl.DataFrame(
        {"day": time.times[:-1] // DAY, "length": time.lengths, "use": time.levels(used), "users": time.levels(waiting)}
    ).sort("day", "use")

    def usual(length: pl.Expr) -> pl.Expr:
        return pl.col("use").filter(length.cum_sum() >= _USUAL_LEVEL * length.sum()).first()

    short = pl.col("length") * (pl.col("users") >= _USERS_FOR_A_SHORTAGE)
    days = moments.group_by("day").agg(short=short.sum(), in_shortage=usual(short), all_day=usual(pl.col("length")))
    began = jobs.select(_BEGAN.cast(pl.Float64)).to_series().to_numpy()
    starts = pl.DataFrame({"day": began // DAY, "use": used.at(began)})
    starts = starts.group_by("day").agg(at_starts=pl.quantile("use", _USUAL_LEVEL))
    days = days.filter(pl.col("short") >= _SHORTAGE_S).join(starts, on="day", how="left").sort("day")
    # A day's capacity is at least its widest job. Otherwise that job would wait for weeks, which it did not.
    present = jobs.select("size", day=pl.int_ranges(pl.col("arrival_s") // DAY, _BEGAN // DAY + 1 + _DAYS_OF_GRACE))
    widest = present.explode("day").group_by(pl.col("day").cast(pl.Float64)).agg(widest=pl.max("size"))
    days = days.join(widest, on="day", how="left", maintain_order="left")
    return days.select("day", level=pl.max_horizontal("in_shortage", "all_day", "at_starts", "widest"))


def _evenly_mixed(scenario: Scenario, nodes: np.ndarray) -> np.ndarray:
    """Indices into `nodes`, last node first, ordered so that any prefix has each kind of node in proportion."""
    hardware = scenario.hardware.nodes
    kinds = [hardware[node].kind for node in nodes]
    sizes, left = Counter(kinds), Counter(kinds)
    places = []
    for kind in kinds:
        places.append(left[kind] / sizes[kind])
        left[kind] -= 1
    return np.argsort(places, kind="stable")


def shutdowns(scenario: Scenario, period: Span) -> tuple[Window, ...]:
    """Unlisted maintenance: stretches in which little ran, though every waiting job would have fitted."""
    jobs = scenario.jobs.select(*EVIDENCE, "limit_s").drop_nulls(["job", "recorded_wait_s"])
    capacity = scenario.cluster.total(scenario.resource) or 0
    used, stuck = Steps.of(jobs, _BEGAN, _ENDED, pl.col("size")), Steps.of(jobs, _STUCK_FROM, _BEGAN, pl.lit(1))
    time = Stretches.of([period], used, stuck)
    moments = pl.DataFrame(
        {"start": time.times[:-1], "end": time.times[1:], "use": time.levels(used), "stuck": time.levels(stuck)}
    )
    is_shut = (pl.col("use") <= _STILL_SHARE * capacity) & (pl.col("stuck") > 0)
    grouped = moments.with_columns(nth=is_shut.rle_id()).filter(is_shut).group_by("nth", maintain_order=True)
    mean_use = pl.col("use").dot(pl.col("end") - pl.col("start")) / (pl.last("end") - pl.first("start"))
    stretches = grouped.agg(pl.first("start").cast(int), pl.last("end").cast(int), pl.max("use"), mean_use=mean_use)
    nodes, windows = scenario.hardware.nodes, []
    order = _evenly_mixed(scenario, np.arange(len(nodes)))
    for _, start, end, most, use in stretches.filter(pl.col("end") - pl.col("start") >= _SHUTDOWN_S).iter_rows():
        waiting = jobs.filter(pl.col("arrival_s") < end, start < _BEGAN)
        # Otherwise the cluster was only draining for a wide job.
        if waiting.select(pl.max("size")).item() + most <= capacity:
            # The reservation was made after the last start that it would have prevented.
            last = jobs.select(
                _BEGAN.filter(start > _BEGAN, _BEGAN + pl.col("limit_s") > start + _SHUTDOWN_S).max()
            ).item()
            shut = frozenset(nodes[nth].name for nth in order[: round(len(nodes) * (1 - use / capacity))])
            windows.append(Window(_MAINTENANCE, ALWAYS[0] if last is None else last + 1, start, end, shut, frozenset()))
    return tuple(windows)


def never_in_use(scenario: Scenario) -> pl.DataFrame:
    """The `amount` of each `node` above its island's highest recorded use, in the order of `daily_shortages`."""
    rows = []
    for (island,), jobs in sorted(_recorded(scenario).partition_by("island", as_dict=True).items()):
        wanted, nodes, amounts = _main_resource(scenario, island, jobs)
        spare = int(
            amounts.sum()
            - Steps.of(jobs.with_columns(size=wanted), _BEGAN, _ENDED, pl.col("size")).levels.max(initial=0)
        )
        if scenario.pooled:
            rows += [(island, spare)] * (spare > 0)
        else:
            order = _evenly_mixed(scenario, nodes)
            rows += [(int(node), 1) for node in nodes[order[np.cumsum(amounts[order]) <= spare]]]
    return pl.DataFrame(rows, {"node": pl.Int64, "amount": pl.Int64}, orient="row")


def _main_resource(scenario: Scenario, island: int, jobs: pl.DataFrame) -> tuple[Int64s, Int64s, Int64s]:
    """Each job's amount of the island's scarcest resource, the nodes that have it, and their amounts."""
    demands = scenario.demands
    wanted = demands.demand[jobs["shape"].to_numpy()]
    resource = wanted.any(axis=0).argmax()
    nodes = np.flatnonzero((demands.island == island) & (demands.capacity[:, resource] > 0))
    return wanted[:, resource], nodes, demands.capacity[nodes, resource]
