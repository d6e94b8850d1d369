"""Requests as Fallow's advice on earlier runs of the same job would have set them."""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import polars as pl

from fallow.model.cluster import Resource
from fallow.model.samples.run_use import ADVISED
from fallow.model.units import listed
from fallow.replay.changes.base import Change, Sizing
from fallow.replay.rebuilding import MAY_CHANGE, chosen_users, count_of, hours_of, in_pieces, rebuilt
from fallow.replay.scenario import Scenario

c = pl.col
Request = Literal["time", "gpus", "cpus", "memory"]
REQUESTS: tuple[Request, ...] = get_args(Request)
_OF_REQUEST = dict(zip(ADVISED, ("time", "gpus", "gpus", "cpus", "memory"), strict=True))
_WORDS = {"time": "time", "gpus": "GPUs", "cpus": "CPUs", "memory": "memory"}
_SIZES = ("limit_s", "nodes", "gpus", "cpus", "mem_mib")
_NEW = {name: c(f"new {name}") for name in _SIZES}
_PLANNED_PCT, _MOST_FAILING = 50, 0.05


@dataclass(frozen=True)
class RightSize(Change):
    """`right_size_pct` of the users follow the advice on what is `right_sized`.

    A job that needs more than it then asks for fails, and runs again with its own request.
    """

    right_size_pct: float
    right_sized: tuple[Request, ...] = REQUESTS

    order = 3
    subject = "right-sized requests"
    kind = "workload"
    needs_slurm = False
    addresses = ("unused_gpus", "never_used", "extra_gpus", "strands_gpus", "long_limit")
    risk = "Users have to make this change. `fallow job ID` gives each the advice, and `fallow notify` mails it."

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        jobs = self._resized(scenario)
        new, main = _NEW, scenario.resource
        ratio = pl.when(c(main) > 0).then(new[main] / c(main)).otherwise(1) if main in new else pl.lit(1)
        jobs = jobs.with_columns(ratio=ratio)
        first = jobs.select(
            *("entry_of", c("size", "share", "billing") * c("ratio")),
            **new,
            **{f"asked_{name}": pl.when("leaves_node").then(new[name]) for name in ("gpus", "cpus")},
            whole_nodes=pl.when("leaves_node").then(False),
            nth=0,
            run_s="tried_s",
        )
        failed = jobs.filter("fails")
        pieces = pl.concat([first, failed.select("entry_of", nth=1)], how="diagonal").sort("entry_of", "nth")
        return rebuilt(in_pieces(scenario, pieces)).tallied(
            freed_hours=hours_of(jobs.filter(~c("fails")), c("size") * (1 - c("ratio")) * c("run_s")),
            lost_hours=hours_of(failed, c("size") * c("ratio") * c("tried_s")),
            resized_jobs=count_of(jobs),
            undersized_jobs=count_of(failed),
        )

    def _resized(self, scenario: Scenario) -> pl.DataFrame:
        """The jobs that would ask for less, each with its `new` sizes and what it used."""
        use = scenario.workload.use
        assert use
        advised = (pl.when(_OF_REQUEST[name] in self.right_sized).then(name).alias(name) for name in ADVISED)
        jobs = scenario.jobs.filter(MAY_CHANGE, chosen_users(scenario, self.right_size_pct))
        jobs = jobs.join(use.requests.select("job", *advised), on="job", maintain_order="left")
        jobs = jobs.join(use.runs.select("job", pl.selectors.starts_with("used_")), on="job", maintain_order="left")
        # Without the job's own use, nothing would show whether it outgrows the request. Leaving --exclusive needs none.
        jobs = jobs.with_columns(
            pl.when(c("used_gpus").is_not_null() | c("whole_nodes")).then(c("advised_gpus", "advised_nodes")),
            pl.when(c("used_cpus").is_not_null()).then("advised_node_cpus"),
            pl.when(c("used_node_mib").is_not_null()).then("advised_node_mib"),
        )
        exclusive = [name for name, partition in scenario.site.partitions.items() if partition.exclusive]
        may_leave = ~c("partition").is_in(exclusive).fill_null(False) & (c("advised_gpus") <= c("asked_gpus"))
        is_whole = c("whole_nodes").fill_null(False)
        jobs = jobs.with_columns(leaves_node=is_whole & may_leave.fill_null(False))
        may_shrink = (~is_whole | c("leaves_node")) & (pl.sum_horizontal("mig_slices", "shards") == 0)
        # Where only GPUs are counted, a job without any would hold nothing.
        fewest_gpus = int(scenario.pooled or not scenario.cluster.total("cpus"))

        def smaller(name: str, *amounts: pl.Expr) -> pl.Expr:
            return pl.when(may_shrink, c(name).is_not_null()).then(pl.min_horizontal(name, *amounts)).otherwise(name)

        nodes = smaller("nodes", c("advised_nodes"))
        kept, count = (nodes / c("nodes")).fill_null(1), nodes.fill_null(1)
        asked_cpus = pl.when("leaves_node").then("asked_cpus")
        new = {
            "limit_s": pl.min_horizontal("limit_s", "advised_limit_s"),
            "nodes": nodes,
            "gpus": smaller("gpus", c("advised_gpus").clip(lower_bound=fewest_gpus)),
            "cpus": smaller("cpus", (c("cpus") * kept).ceil(), c("advised_node_cpus") * count, asked_cpus),
            "mem_mib": smaller("mem_mib", (c("mem_mib") * kept).ceil(), c("advised_node_mib") * count),
        }
        jobs = jobs.with_columns(amount.cast(pl.Int64).alias(f"new {name}") for name, amount in new.items())
        return _with_failures(jobs.filter(pl.any_horizontal(_NEW[name] < c(name) for name in _SIZES)))

    @property
    def name(self) -> str:
        return f"{self.right_size_pct:g}% of users right-size"

    def action(self, resource: Resource) -> str:
        what = listed([_WORDS[request] for request in self.right_sized])
        return f"get {self.right_size_pct:g}% of users to ask for only the {what} that their earlier runs needed"

    @property
    def assumption(self) -> str:
        low, high = (variant.right_size_pct for variant in self.variants())
        return f"{self.right_size_pct:g}% of users follow Fallow's advice on requests (range: {low:g} to {high:g}%)."

    def variants(self) -> tuple[Self, Self]:
        pct = self.right_size_pct
        return replace(self, right_size_pct=pct / 2), replace(self, right_size_pct=min(100, 1.5 * pct))

    @classmethod
    def for_plan(cls, sizing: Sizing) -> Self | None:
        """It leaves out the requests for which the advice too often proves too small."""

        def is_sound(request: Request) -> bool:
            jobs = cls(100, (request,))._resized(sizing.earlier)
            return jobs.height > 0 and jobs["fails"].sum() <= _MOST_FAILING * jobs.height

        if not sizing.earlier.workload.use or cls(_PLANNED_PCT).cannot_replay(sizing.earlier):
            return None
        sound = tuple(filter(is_sound, REQUESTS))
        return cls(_PLANNED_PCT, sound) if sound else None

    def cannot_replay(self, today: Scenario) -> str | None:
        return None if today.jobs["user"].count() else "the log names no users, so earlier runs cannot be told apart"


def _with_failures(jobs: pl.DataFrame) -> pl.DataFrame:
    """Adds whether a job `fails`, and how long it is `tried_s`. One with too little to run in fails half-way."""
    node_mib = (_NEW["mem_mib"] / _NEW["nodes"].fill_null(1)).ceil()
    too_small = pl.any_horizontal(
        (_NEW["gpus"] < c("gpus")) & (c("used_gpus") > _NEW["gpus"]),
        (_NEW["cpus"] < c("cpus")) & (c("used_cpus") > _NEW["cpus"]),
        (_NEW["mem_mib"] < c("mem_mib")) & (c("used_node_mib") > node_mib),
    ).fill_null(False)
    return jobs.with_columns(
        fails=too_small | (c("run_s") > _NEW["limit_s"]),
        tried_s=pl.min_horizontal(pl.when(too_small).then(c("run_s") // 2).otherwise("run_s"), _NEW["limit_s"]),
    )
