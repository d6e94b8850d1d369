"""What becomes of a log's jobs under other partitions and limits: they move, are split, or cannot run."""

from collections import Counter
from collections.abc import Mapping

import polars as pl

from fallow.model.cluster import Cluster, Node
from fallow.model.errors import InputError
from fallow.replay.engine.slurm.inputs import Measure
from fallow.replay.rebuilding import MAY_CHANGE, count_of, hours_of, in_pieces, rebuilt, with_more_entries, without
from fallow.replay.requests import with_longest_limits
from fallow.replay.scenario import Scenario
from fallow.slurm.site import Partition, Site

c = pl.col
_MOST_PIECES = 5_000_000
_OWNER = ("user", "account", "partition", "qos")


def reconfigured(
    today: Scenario,
    site: Site,
    cluster: Cluster,
    *,
    restart_cost_s: int = 0,
    uses_new: pl.Expr | None = None,
    sources: Mapping[str, set[str]] | None = None,
) -> Scenario:
    """The scenario on that site and cluster. Jobs for which `uses_new` holds also name each new partition that fits.

    `sources` takes the place of `new_partitions`.
    """
    scenario = _moved_from_lost_partitions(today, cluster)
    old, new = (with_longest_limits(scenario.jobs.select(_OWNER), own) for own in (today.site, site))
    # The log's jobs ran under today's limits, whatever they seem to say, so only a stricter limit counts.
    most_s = pl.select(pl.when(new["most_s"] < old["most_s"].fill_null(2**62)).then(new["most_s"])).to_series()
    scenario = scenario.with_jobs(
        scenario.jobs.with_columns(most_s=most_s, barred=old["is_admitted"] & ~new["is_admitted"])
    )
    scenario = within_limits(without(scenario, c("barred")), restart_cost_s)
    scenario = scenario.with_jobs(scenario.jobs.drop("barred"))
    if uses_new is not None:
        sources = sources or new_partitions(today.cluster, site, cluster)
        scenario = _also_in_new_partitions(scenario, site, sources, uses_new)
    if scenario.jobs.is_empty():
        return scenario
    scenario = rebuilt(scenario, site, cluster)
    return without(scenario, _over_a_cap(scenario) & ~c("job").is_in(_jobs_over_a_cap(today)))


def within_limits(scenario: Scenario, restart_cost_s: int) -> Scenario:
    """Cuts each time limit to the job's `most_s`, a column that this drops, and splits the jobs that run longer."""
    is_other_entry = (c("entry_of") == c("entry_of").shift()).fill_null(False)
    scenario = without(scenario, is_other_entry & (c("limit_s") > c("most_s")) & (c("most_s") < _own("most_s")))
    long = scenario.jobs.filter(~is_other_entry, ~c("resumes"), c("limit_s") > c("most_s"))
    scenario = scenario.with_jobs(scenario.jobs.drop("most_s"))
    if long.is_empty():
        return scenario
    most, run = c("most_s"), c("run_s")
    # However short the limit, a piece must get some work done.
    cost_s = (most // 2).clip(upper_bound=restart_cost_s)
    step = most - cost_s
    long = long.with_columns(restarts=pl.when(MAY_CHANGE & (run > most)).then(-((most - run) // step)).otherwise(0))
    if long["restarts"].sum() > _MOST_PIECES:
        raise InputError(f"so short a time limit would split the jobs into over {_MOST_PIECES:,} pieces.")
    pieces = long.select("entry_of", "most_s", "run_s", "limit_s", nth=pl.int_ranges(c("restarts") + 1)).explode("nth")
    done_s = c("nth") * step
    pieces = pieces.select("entry_of", "nth", (c("run_s", "limit_s") - done_s).clip(upper_bound=most))
    lost = hours_of(long, c("restarts") * cost_s * c("size"))
    return in_pieces(scenario, pieces).tallied(
        lost_hours=lost, shortened_jobs=count_of(long), split_jobs=count_of(long.filter(c("restarts") > 0))
    )


def new_partitions(today: Cluster, site: Site, cluster: Cluster) -> dict[str, set[str]]:
    """Each new partition, with the old ones whose jobs would use it: those that had its nodes, or else their GPUs.

    Nobody is assumed to choose a partition in which jobs are preempted.
    """
    before = {node.name: node for node in today.nodes}

    def feeders(node: Node) -> set[str]:
        alike = [old for old in today.nodes if old.gres.keys() == node.gres.keys()]
        return {name for old in ([before[node.name]] if node.name in before else alike) for name in old.partitions}

    def is_preempted(name: str) -> bool:
        own, others = (
            site.partitions.get(name, Partition()),
            cluster.within((name,)).partitions & site.partitions.keys(),
        )
        is_below = any(site.partitions[other].tier > own.tier for other in others)
        return site.preempts_by == "partition" and is_below and "off" not in own.preempt_mode

    return {
        name: set() if is_preempted(name) else {old for node in cluster.within((name,)).nodes for old in feeders(node)}
        for name in sorted(cluster.partitions - today.partitions)
    }


def _own(column: str) -> pl.Expr:
    """The value in the job's first row, or a huge one for null."""
    is_own = c("entry_of").ne_missing(c("entry_of").shift())
    return pl.when(is_own).then(c(column).fill_null(2**62)).forward_fill()


def _moved_from_lost_partitions(scenario: Scenario, cluster: Cluster) -> Scenario:
    """A lost partition's jobs go to the partition that has most of its nodes. If none has any, they cannot run."""
    now, heirs = {node.name: node.partitions for node in cluster.nodes}, dict[str, str]()
    lost = sorted(scenario.cluster.partitions - cluster.partitions) if not scenario.pooled else []
    for name in lost:
        counts = Counter(new for node in scenario.cluster.within((name,)).nodes for new in now.get(node.name, ()))
        heirs |= {name: counts.most_common(1)[0][0]} if counts else {}
    scenario = without(scenario, c("partition").is_in([name for name in lost if name not in heirs]))
    return scenario.with_jobs(scenario.jobs.with_columns(c("partition").replace(heirs))) if heirs else scenario


def _also_in_new_partitions(
    scenario: Scenario, site: Site, sources: Mapping[str, set[str]], uses_new: pl.Expr
) -> Scenario:
    jobs, parts = scenario.jobs, []
    for name, feeders in sorted(sources.items()):
        own = jobs.filter(MAY_CHANGE, uses_new, c("partition").is_in(list(feeders)), c("reservation").is_null())
        own = with_longest_limits(own.with_columns(partition=pl.lit(name)), site)
        parts.append(own.filter("is_admitted", (c("limit_s") <= c("most_s")).fill_null(True)))
    return with_more_entries(scenario, parts)


def _over_a_cap(scenario: Scenario) -> pl.Expr:
    """Whether the job alone is more than a cap allows at once, so that Slurm would never start it."""
    limits = scenario.limits
    cap = c("counter").replace_strict(dict(limits.caps[-1]), default=None, return_dtype=pl.Float64)
    over = limits.rows.filter(c("measure") == int(Measure.AT_ONCE), c("amount") > cap) if limits.rows.height else None
    return c("kind").is_in([] if over is None else over["kind"].to_list()) & ~c("resumes")


def _jobs_over_a_cap(scenario: Scenario) -> pl.Series:
    return scenario.jobs.filter(_over_a_cap(scenario))["job"].implode()
