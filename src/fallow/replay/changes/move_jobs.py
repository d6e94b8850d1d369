"""Jobs on another type of GPU than the one that they ran on. The scenario's jobs need a `gpu_pool`."""

from dataclasses import dataclass

import polars as pl

from fallow.replay.changes.base import Change
from fallow.replay.rebuilding import MAY_CHANGE, chosen_users, rebuilt, with_more_entries
from fallow.replay.requests import with_longest_limits
from fallow.replay.scenario import Scenario

c = pl.col


@dataclass(frozen=True)
class MoveJobs(Change):
    """The `source` type's jobs may also start on the `target` type, where they take `factor` times as long.

    With `for_good` they run only there. A job stays if its measured peak is over `most_mib`, or if it was not measured
    and those are not `assumed_to_fit`. Only `users_pct` of the users take part.
    """

    source: str
    target: str
    factor: float
    most_mib: float | None = None
    assumed_to_fit: bool = True
    users_pct: float = 100
    for_good: bool = False

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        fits = (c("gpu_peak_mib") <= pl.lit(self.most_mib, pl.Float64)).fill_null(self.assumed_to_fit)
        moves = (c("gpu_pool") == self.source).fill_null(False) & fits & (c("gpus") > 0).fill_null(False)
        moves &= chosen_users(scenario, self.users_pct) if self.users_pct < 100 else True
        there, jobs = self._columns_there(scenario), scenario.jobs
        if self.for_good:
            moved = (pl.when(moves).then(value).otherwise(name).alias(name) for name, value in there.items())
            return rebuilt(scenario.with_jobs(jobs.with_columns(moved)))
        copies = jobs.filter(MAY_CHANGE, moves, c("reservation").is_null()).with_columns(**there)
        copies = with_longest_limits(copies, scenario.site)
        copies = copies.filter("is_admitted", (c("run_s") <= c("most_s")).fill_null(True))
        return rebuilt(
            with_more_entries(scenario, [copies.with_columns(limit_s=pl.min_horizontal("limit_s", "most_s"))])
        )

    def _columns_there(self, scenario: Scenario) -> dict[str, pl.Expr]:
        """A job keeps its partition if that has the target type, or else takes the one that the type's jobs use."""
        having = sorted(
            {name for node in scenario.cluster.nodes if self.target in node.gres for name in node.partitions}
        )
        used = scenario.jobs.filter(c("partition").is_in(having), gpu_pool=self.target)["partition"].mode().sort()
        partition = c("partition")
        if having:
            partition = pl.when(partition.is_in(having)).then(partition).otherwise(pl.lit([*used, *having][0]))
        return {
            "partition": partition,
            "constraints": pl.lit(None, pl.String),
            **dict.fromkeys(("gpu_type", "required_gpu_type"), pl.lit(self.target)),
            **{name: (c(name) * self.factor).ceil().cast(pl.Int64) for name in ("run_s", "limit_s")},
        }
