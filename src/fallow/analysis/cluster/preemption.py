"""Preemptible work: jobs that fill idle hardware, and give it back when others need it."""

from dataclasses import dataclass

import polars as pl

from fallow.analysis.cluster.hours_by_owner import hours_in_period
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import JOB_COUNT, PREEMPTED, WAIT
from fallow.slurm.site import Site

c = pl.col


@dataclass(frozen=True)
class Preemptible:
    """The chosen jobs that could be preempted. `hours_pct` is of all that the chosen jobs held."""

    jobs: int
    hours: float
    hours_pct: float
    mean_wait_s: float | None
    others_mean_wait_s: float | None
    preempted_runs: int
    preempted_hours: float


def measure_preemptible(scope: Scope, site: Site) -> Preemptible | None:
    """None if no chosen job could be preempted: by the site's settings, or as others of its partition and QOS were."""
    could_be = _by_settings(scope, site)
    if scope.jobs.select(PREEMPTED.any()).item():
        could_be |= PREEMPTED.any().over("partition", "qos")
    hours, wait_s = hours_in_period(scope, scope.resource), pl.when("counted").then(WAIT)
    runs = scope.jobs.select("selected", "is_rerun", "state", could_be=could_be, hours=hours, wait_s=wait_s)
    runs = runs.filter("selected")
    own = runs.filter("could_be")
    if not (held := float(own["hours"].sum())):
        return None
    others_s = runs.select(c("wait_s").filter(~c("could_be")).mean()).item()
    count, wait = own.select(JOB_COUNT, pl.mean("wait_s")).row(0)
    lost = own.filter(PREEMPTED).select(pl.len(), pl.sum("hours")).row(0)
    return Preemptible(count, held, 100 * held / float(runs["hours"].sum()), wait, others_s, *lost)


def _by_settings(scope: Scope, site: Site) -> pl.Expr:
    def is_on(mode: frozenset[str]) -> bool:
        return "off" not in (mode or site.preempt_mode)

    if site.preempts_by == "qos":
        named = {name for qos in site.qos.values() for name in qos.preempts}
        victims = [name for name, qos in site.qos.items() if name in named and is_on(qos.preempt_mode)]
        return c("qos").str.to_lowercase().is_in(victims).fill_null(False)
    victims = []
    if site.preempts_by == "partition" and scope.cluster:
        for sharing in {node.partitions for node in scope.cluster.nodes}:
            known = {name: site.partitions[name] for name in sharing if name in site.partitions}
            top = max((partition.tier for partition in known.values()), default=0)
            victims += [name for name, own in known.items() if own.tier < top and is_on(own.preempt_mode)]
    return c("partition").is_in(victims).fill_null(False)
