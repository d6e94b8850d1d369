"""Whether the log and the cluster's stated size can both be true."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.model.cluster import RESOURCE_NOUNS, Resource
from fallow.model.jobs import ARRIVAL, BEGAN, STOPPED, has
from fallow.model.notices import Notice
from fallow.model.scope import Scope, size_in
from fallow.model.steps import Steps, common_steps
from fallow.model.units import DAY, HOUR, MINUTE, format_duration

# Past this share of the time over capacity, a replay piles up a queue that never existed.
_RUINOUS_SHARE = 0.05
_SUSTAINED_S = 14 * DAY


@dataclass(frozen=True)
class CapacityCheck:
    """`contradicted` means that replays on this cluster support no conclusion."""

    warnings: tuple[Notice, ...]
    contradicted: bool


def check_capacity(scope: Scope) -> CapacityCheck:
    warnings = []
    contradicted = False
    resources: set[Resource] = {scope.resource, "gpus", "cpus"}
    for resource in sorted(resources, key=lambda name: (name != scope.resource, name)):
        capacity = scope.cluster.total(resource) if scope.cluster else None
        if not (capacity and scope.period and has(scope.jobs, resource)):
            continue
        size, noun = size_in(resource, scope.cluster), RESOURCE_NOUNS[resource]
        span = scope.period[1] - scope.period[0]
        lengths, (used,) = common_steps(*scope.period, Steps.of(scope.jobs, BEGAN, STOPPED, size))
        over_s = float(lengths[used > capacity].sum())
        inferred = scope.cluster is not None and scope.cluster.origin == "inferred"
        ruinous = over_s > _RUINOUS_SHARE * span
        if ruinous or (over_s >= MINUTE and not inferred):
            extent = (
                f"{over_s / HOUR:,.0f} of {span / HOUR:,.0f} hours" if over_s >= 2 * HOUR else format_duration(over_s)
            )
            effect = "Replays on this size are no guide" if ruinous else "Replayed waits may be too long"
            text = f"The log shows more {noun}s in use than the cluster's {capacity:,} for {extent}"
            warnings.append(Notice("warning", f"{text} (peak {used.max():,.0f}). {effect}: check the cluster's size."))
        demand = Steps.of(scope.jobs, ARRIVAL, ARRIVAL + pl.col("run_s"), size)
        overall, worst = demand.mean(*scope.period), _worst_stretch(demand, *scope.period)
        if max(overall, worst) > capacity:
            when, level = (
                ("over the whole period", overall) if overall > capacity else ("over the busiest 14 days", worst)
            )
            text = (
                f"Demand is above capacity: {when}, jobs asked for {level / capacity:.0%} of the {capacity:,} {noun}s."
            )
            warnings.append(Notice("warning", f"{text} The queue must then grow, whatever the scheduler does."))
        contradicted |= ruinous
    return CapacityCheck(tuple(warnings), contradicted)


def _worst_stretch(demand: Steps, begin: int, end: int) -> float:
    """The highest mean over any 14 whole days; 0 in a shorter period."""
    if end - begin < _SUSTAINED_S:
        return 0.0
    daily = demand.means(np.arange(begin, end + 1, DAY, dtype=np.float64))
    return float(np.lib.stride_tricks.sliding_window_view(daily, _SUSTAINED_S // DAY).mean(axis=1).max())
