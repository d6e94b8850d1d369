"""How full each partition was. Partitions that share nodes count as one, since a job in either fills both."""

from dataclasses import replace

import polars as pl

from fallow.analysis.cluster.availability import measure_levels
from fallow.model.cluster import tidy
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import WAIT, arrived_in
from fallow.model.options import Filter

FULLNESS = {"name": pl.String, "capacity": pl.Float64, "full_pct": pl.Float64, "mean_wait_s": pl.Float64}
_KEPT = ("submit", "eligible", "start", "run_s", "node_list", "reservation", "partition")
_MOST_GROUPS, _MOST_UNPLACED = 50, 0.02
c = pl.col


def measure_partitions(scope: Scope, where: Filter) -> pl.DataFrame | None:
    """A row for each group of partitions with some of the main resource. None unless there are several."""
    groups = _groups(scope)
    if not 1 < len(groups) <= _MOST_GROUPS:
        return None
    jobs = scope.jobs.select(*_KEPT, size=scope.size).with_columns(c("partition").str.extract("^([^,]*)"))
    work, is_placed = c("size") * c("run_s"), c("partition").is_in([name for group in groups for name in group])
    if jobs.select(work.filter(is_placed).sum() < (1 - _MOST_UNPLACED) * work.sum()).item():
        return None
    rows = []
    for group in groups:
        here = jobs.filter(c("partition").is_in(list(group)))
        levels = measure_levels(
            replace(scope, jobs=here),
            scope.resource,
            c("size"),
            lambda node, group=group: node.amount(scope.resource) * bool(group & set(node.partitions)),  # type: ignore[misc]
        )
        if levels.up_hours > 1e-9:
            wait_s = here.select(WAIT.filter(c("size") > 0, arrived_in(where)).mean()).item()
            full_pct = 100 * levels.time.hours(levels.held) / levels.up_hours
            rows.append((",".join(sorted(group)), tidy(levels.time.mean(levels.capacity)), full_pct, wait_s))
    return pl.DataFrame(rows, FULLNESS, orient="row").sort("full_pct", "name", descending=[True, False])


def _groups(scope: Scope) -> list[frozenset[str]]:
    nodes = (node for *_, cluster in scope.eras for node in cluster.nodes if node.amount(scope.resource))
    groups: list[frozenset[str]] = []
    for together in {frozenset(node.partitions) for node in nodes} - {frozenset()}:
        joined = together.union(*(group for group in groups if group & together))
        groups = [*(group for group in groups if not group & together), joined]
    return groups
