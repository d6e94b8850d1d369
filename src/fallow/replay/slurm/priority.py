"""The part of a job's multifactor priority that does not change while it waits."""

from collections.abc import Iterable

import polars as pl

from fallow.model.cluster import Node, Resource
from fallow.model.units import MINUTE
from fallow.replay.scenario import Scenario
from fallow.replay.slurm.associations import by_key
from fallow.replay.slurm.columns import PARTITION, QOS, TRES_COLUMNS, looked_up


def fixed_priority(scenario: Scenario) -> pl.Expr:
    site, settings = scenario.site, scenario.scheduling

    def is_scaled(what: str) -> bool:
        return {"NO_NORMAL_ALL", f"NO_NORMAL_{what}"}.isdisjoint(settings.priority_flags)

    def scaled(value: pl.Expr, values: Iterable[int], what: str) -> pl.Expr:
        return value / max([1, *values]) if is_scaled(what) else value

    factors = {name: partition.job_factor for name, partition in site.partitions.items()}
    levels = {name: qos.priority for name, qos in site.qos.items()}
    ranks = [found.priority for found in site.associations]
    known = by_key(site)
    of_leaves = [known[key].priority if key in known else 0 for key in scenario.tree.keys]
    terms = [
        (bool(scenario.recorded_points), pl.col("recorded_priority")),
        (settings.weight_partition, scaled(looked_up(PARTITION, factors, 1), factors.values(), "PART")),
        (settings.weight_qos, scaled(looked_up(QOS, levels, 0), levels.values(), "QOS")),
        (settings.weight_association, scaled(pl.lit(pl.Series(of_leaves)).gather(pl.col("leaf")), ranks, "ASSOC")),
        (settings.weight_size, _size_factor(scenario)),
        *(
            (weight, pl.col(TRES_COLUMNS[name]) / (_partition_total(scenario, name) if is_scaled("TRES") else 1))
            for name, weight in settings.weight_tres
        ),
    ]
    return sum((weight * factor.fill_null(0) for weight, factor in terms if weight), pl.lit(0.0))


def _size_factor(scenario: Scenario) -> pl.Expr:
    """Slurm's job size factor: the mean of the job's shares of all nodes and all CPUs, or the one that is known."""
    settings = scenario.scheduling

    def part(column: str, resource: Resource) -> pl.Expr:
        total = scenario.cluster.total(resource)
        return pl.col(column) / total if total else pl.lit(None, pl.Float64)

    by_cpus, by_nodes, by_size = part("cpus", "cpus"), part("nodes", "nodes"), part("size", scenario.resource)
    by_cpus = pl.coalesce(by_cpus, by_size)
    if "SMALL_RELATIVE_TO_TIME" in settings.priority_flags:
        share = pl.max_horizontal(by_cpus, by_nodes) / (pl.col("limit_s") / MINUTE).ceil()
    else:
        share = pl.mean_horizontal(by_cpus, by_nodes)
    return (1 - share if settings.favor_small else share).clip(0, 1)


def _partition_total(scenario: Scenario, tres: str) -> pl.Expr:
    def total(nodes: Iterable[Node]) -> float:
        amounts = ({"cpu": node.cpus, "mem": node.mem_mib, "node": 1, "gres/gpu": node.gpus}[tres] for node in nodes)
        pooled = {"cpu": scenario.cluster.pool.get("cpus"), "gres/gpu": scenario.cluster.pool.get("gpus")}.get(tres)
        return sum(filter(None, amounts)) or pooled or float("inf")

    totals = {name: total(scenario.cluster.within((name,)).nodes) for name in scenario.cluster.partitions}
    return looked_up(PARTITION, totals, total(scenario.cluster.nodes))
