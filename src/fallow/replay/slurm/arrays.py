"""A scenario as the arrays that the Slurm model's engine takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.replay.demands import layout_of
from fallow.replay.engine.common.layout import Int32s, Int64s, Layout
from fallow.replay.engine.slurm.inputs import Downtime, Era, Floats, Jobs, Links, Shapes, Tree, Windows
from fallow.replay.scenario import Scenario
from fallow.replay.slurm.classes import class_rules, standing
from fallow.replay.slurm.columns import QOS, looked_up
from fallow.replay.slurm.priority import fixed_priority
from fallow.replay.workload import NEVER

c = pl.col


@dataclass(frozen=True)
class Variants:
    """The engine's shapes: a `shape` of the demands for one class and reservation, that `avoids` the short pool or not.

    Those of one `group` may use the same nodes. `number` gives the variant of each shape that was asked about.
    """

    shape: Int64s
    job_class: Int64s
    reservation: Int64s
    avoids: Int64s
    group: Int64s
    number: Int32s

    def layout(self, scenario: Scenario) -> Layout:
        demands = scenario.demands
        demand, width = demands.demand[self.shape], demands.width[self.shape]
        return layout_of(demands.capacity, demand, width, self.group, self.allowed(scenario))

    def shapes(self) -> Shapes:
        return Shapes(self.reservation.astype(np.int32), self.job_class.astype(np.int32))

    def allowed(self, scenario: Scenario) -> NDArray[np.bool_]:
        """Each group's nodes. The pool and a reservation narrow them only if enough are left."""
        demands = scenario.demands
        if scenario.pooled:
            return demands.allowed
        names = [node.name for node in scenario.hardware.nodes]
        outside = ~np.isin(names, scenario.submit.short_nodes)
        reserved = [
            np.ones(len(names), np.bool_),
            *(np.isin(names, list(own)) for own in _reserved_nodes(scenario).values()),
        ]
        first = np.unique(self.group, return_index=True)[1]
        allowed = demands.allowed[demands.group[self.shape[first]]]
        for group, one in enumerate(first):
            narrow = allowed[group] & reserved[self.reservation[one]] & (outside | (not self.avoids[one]))
            if (narrow != allowed[group]).any():
                own = self.shape[self.group == group]
                fits = (demands.demand[own, None] <= demands.capacity[narrow] * demands.width[own, None, None]).all(
                    axis=2
                )
                allowed[group] = narrow if (fits.sum(axis=1) >= demands.width[own]).all() else allowed[group]
        return allowed


def variants_of(scenario: Scenario, shapes: Int64s) -> Variants:
    """`shapes` has one or more shapes for each job, in as many rows."""
    jobs, demands = scenario.jobs, scenario.demands
    rule = next((era.submit for era in scenario.eras()[::-1] if era.submit.short_nodes), None)
    long = jobs.select(rule.avoids_short_nodes() & ~c("resumes")).to_series().to_numpy() if rule else False
    sizes = len(demands.width), len(scenario.classes), len(_reserved_nodes(scenario)) + 1, 2
    parts = shapes, jobs["job_class"].to_numpy(), _reservation_of(scenario), long & (demands.width[shapes] == 1)
    codes = pl.Series(np.ravel_multi_index(np.broadcast_arrays(*parts), sizes).ravel())
    distinct = codes.unique().sort()
    shape, job_class, reservation, avoids = np.unravel_index(distinct.to_numpy(), sizes)
    number = distinct.search_sorted(codes).to_numpy().astype(np.int32).reshape(shapes.shape)
    group = demands.group[shape]
    if not scenario.pooled:
        # A narrowing is judged for each shape that it is asked of, so that one that no longer fits spoils no other.
        keys = np.column_stack([group, reservation, avoids, shape * (reservation > 0)])
        group = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    return Variants(shape, job_class, reservation, avoids, group, number)


def jobs_of(scenario: Scenario, shape: Int32s, variants: Variants) -> Jobs:
    origin, eras = scenario.origin_s, scenario.eras()
    queued = pl.when("depends").then(NEVER).otherwise(c("queued_s") - origin)
    is_first = c("entry_of") != c("entry_of").shift()
    columns = scenario.jobs.select(
        submit=c("submit_s") - origin,
        arrival=c("enters_s") - origin,
        eligible=queued,
        accrued=c("submit_s") - origin if "ACCRUE_ALWAYS" in scenario.scheduling.priority_flags else queued,
        cancelled=(c("cancelled_s").clip(lower_bound=c("enters_s")) - origin).fill_null(NEVER),
        run="run_s",
        limit=c("limit_s").clip(lower_bound=1),
        user=c("user").rank("dense").fill_null(0).cast(pl.Int32)
        if any(era.scheduling.bf_max_job_user for era in eras)
        else pl.lit(0, pl.Int32),
        first=pl.when(is_first.fill_null(True)).then(pl.int_range(pl.len(), dtype=pl.Int32)).forward_fill(),
        array=c("array").fill_null(-1),
        requeues=c("requeues").fill_null(scenario.site.lines.get("jobrequeue") != "0").cast(pl.UInt8),
    )
    # A reservation's jobs hold back only each other, as if it were a partition without nodes.
    queues = np.where(
        variants.reservation,
        len(scenario.demands.members) - 1 + variants.reservation,
        scenario.demands.partition[variants.shape],
    )
    arrays = {column.name: np.array(column.to_numpy()) for column in columns}
    return Jobs(**arrays, shape=shape.copy(), partition=queues[shape].astype(np.int32))


def links_of(scenario: Scenario) -> Links:
    tasks = scenario.jobs.select("array", "throttle").drop_nulls("array")
    throttle = np.zeros(tasks.select(pl.max("array").fill_null(-1)).item() + 1, np.int32)
    throttle[tasks["array"].to_numpy()] = tasks["throttle"].fill_null(0).to_numpy()
    links = scenario.workload.dependencies
    if links.height:
        links = links.join(scenario.jobs.select("job", "depends").with_row_index("row"), on="job")
    else:
        links = links.with_columns(row=pl.lit(0), depends=False)
    # A shorter log or a smaller cluster may have left a parent out.
    awaited = links.filter(~c("waits")).select("row", "condition")
    dependents = links.filter("waits", "depends").join(awaited, on="condition", how="semi").select("condition", "row")
    return Links(throttle, *(rows.sort(pl.all()).to_numpy().astype(np.int32) for rows in (awaited, dependents)))


def tree_of(scenario: Scenario) -> Tree:
    factors = {name: qos.usage_factor for name, qos in scenario.site.qos.items()}
    billing = scenario.jobs.select(c("billing") * looked_up(QOS, factors, 1)).to_series().to_numpy()
    is_user = np.array([user is not None for _, user in scenario.tree.keys], np.uint8)
    return Tree(scenario.tree.parent, is_user, scenario.jobs["leaf"].to_numpy(), billing)


def eras_of(
    scenario: Scenario, variants: Variants, caps: list[Floats], accrual: list[Floats], spent: Floats
) -> list[Era]:
    """One era for each configuration, and one more for the usage that the period opens with."""
    begins = [0, *(max(0, era.until - scenario.origin_s) for era in scenario.earlier_settings)]
    eras = list(_eras(scenario, variants, begins, caps[-len(begins) :], accrual[-len(begins) :]))
    if not (spent.any() or scenario.tree.usage.any()):
        return eras
    opening = max(0, scenario.workload.opening_s - scenario.origin_s)
    before = [era for era in eras if era.time <= opening]
    return [*before, replace(before[-1], time=opening, usage=scenario.tree.usage, spent=spent), *eras[len(before) :]]


def windows_of(scenario: Scenario) -> Windows:
    names, windows = [node.name for node in scenario.hardware.nodes], scenario.reservations
    flags = {window.name: window.flags for window in windows}

    def keeps_out(window_name: str, name: str) -> bool:
        overlaps = "MAINT" in flags[name] or ("OVERLAP" in flags[name] and "MAINT" not in flags[window_name])
        return name != window_name and not overlaps

    times = np.array([(window.known, window.start, window.end) for window in windows], np.int64).reshape(-1, 3)
    nodes = np.array([[name in window.nodes for name in names] for window in windows], np.uint8).reshape(-1, len(names))
    out = [[True, *(keeps_out(window.name, name) for name in flags)] for window in windows]
    known, begin, end = (times - scenario.origin_s).T.copy()
    return Windows(known, begin, end, nodes, np.array(out, np.uint8).reshape(-1, len(flags) + 1))


def downtime_of(scenario: Scenario) -> Downtime:
    changes = pl.concat(
        scenario.outages.select("node", c("amount") * sign, time=c(edge) - scenario.origin_s)
        for edge, sign in (("start", 1), ("end", -1))
    ).sort("time")
    time, node, amount = (changes[name].to_numpy() for name in ("time", "node", "amount"))
    return Downtime(time.clip(min=0), node.astype(np.int32), amount)


def _eras(
    scenario: Scenario, variants: Variants, begins: list[int], caps: list[Floats], accrual: list[Floats]
) -> Iterator[Era]:
    job_class, is_member = scenario.jobs["job_class"].to_numpy(), _reservation_of(scenario) > 0
    resumes = scenario.jobs["resumes"].to_numpy()
    for era, begin, own_caps, own_accrual in zip(scenario.eras(), begins, caps, accrual, strict=True):
        levels, tiers = standing(scenario.classes, era.site)
        # Jobs that were running when the period opened are placed before all others.
        tier = (resumes * 128 + 127 - levels.clip(max=127)[job_class]) << 17 | is_member << 16 | tiers[job_class]
        weighted = era.scheduling.multifactor or era.submit.head_start
        priority = fixed_priority(era) * era.scheduling.multifactor - era.submit.nice() if weighted else pl.lit(1.0)
        members = np.pad(era.demands.members, ((0, len(_reserved_nodes(scenario))), (0, 0)))
        yield Era(
            time=begin,
            settings=era.scheduling,
            allowed=np.ascontiguousarray(variants.allowed(era), np.uint8),
            members=members.astype(np.uint8),
            weight=np.array([node.weight for node in scenario.hardware.nodes], np.int64),
            tier=tier.astype(np.int32),
            fixed_priority=np.array(scenario.jobs.with_columns(points=priority)["points"].to_numpy(), np.float64),
            shares=scenario.tree.shares(era.site),
            usage=np.zeros_like(scenario.tree.usage),
            caps=own_caps,
            spent=np.zeros_like(own_caps),
            accrual_caps=own_accrual,
            classes=class_rules(scenario.classes, replace(era.site, lines={}) if scenario.pooled else era.site),
        )


def _reserved_nodes(scenario: Scenario) -> dict[str, frozenset[str]]:
    """The nodes that each reservation's jobs may use, by its name. A recurring one has several windows."""
    every = frozenset(node.name for node in scenario.hardware.nodes) if scenario.reservations else frozenset()
    found: dict[str, frozenset[str]] = {}
    for window in scenario.reservations:
        is_bound = window.flags.isdisjoint(("FLEX", "ANY_NODES"))
        found[window.name] = found.get(window.name, frozenset()) | (window.nodes if is_bound else every)
    return found


def _reservation_of(scenario: Scenario) -> Int64s:
    numbers = {name: nth for nth, name in enumerate(_reserved_nodes(scenario), 1)}
    return scenario.jobs.with_columns(nth=looked_up(c("reservation"), numbers, 0).cast(pl.Int64))["nth"].to_numpy()
