"""A preemptible tier: a QOS whose jobs run on what is free, and are requeued when any other job needs their place."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from fallow.model.cluster import RESOURCE_NOUNS, Node, Resource, by_kind
from fallow.model.units import HOUR, listed
from fallow.replay.changes.base import NEEDS_NODES, Change, Sizing, beyond_the_replay, span
from fallow.replay.prediction import PREDICTORS
from fallow.replay.rebuilding import new_numbers, rebuilt
from fallow.replay.scenario import Scenario
from fallow.replay.slurm.associations import by_key, lineage
from fallow.replay.slurm.columns import QOS
from fallow.slurm import missing
from fallow.slurm.edits import Edit, add_qos, modify, set_in_record, set_setting
from fallow.slurm.missing import Missing, unlisted
from fallow.slurm.site import Qos, Site

c = pl.col
TIER = "preemptible"
BACKLOG_RUN_S = 2 * HOUR
_PLANNED_PCT = 10
# On a large cluster the backlog's jobs grow, up to a node each, so that no more than this many run at once.
_MOST_AT_ONCE = 100


@dataclass(frozen=True)
class PreemptibleTier(Change):
    """It gets the jobs of `preemptible_accounts`, and a backlog that always asks for `backlog_pct` of the cluster."""

    preemptible_accounts: tuple[str, ...] | None = None
    backlog_pct: float | None = None

    order = 8
    subject = "a preemptible tier"
    kind = "policy"
    risk = (
        f"A job in the QOS `{TIER}` is killed when another needs its place, and starts again from its beginning. It "
        "must be a batch job that may be requeued. Let others use the tier with "
        f"`sacctmgr modify user NAME set QOS+={TIER}`. A partition with `AllowQos` is opened to the tier, so undo that "
        "only once none of its jobs wait. The undo leaves the QOS and the right to use it, for the jobs that have it."
    )

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        moves = c("account").is_in(self._accounts(scenario)).fill_null(False) & ~c("resumes")
        jobs = scenario.jobs.with_columns(
            qos=pl.when(moves).then(pl.lit(TIER)).otherwise("qos"),
            requeues=pl.when(moves).then(True).otherwise("requeues"),
        )
        site = _with_tier(scenario.site, set(jobs.select(QOS.fill_null("").unique()).to_series()))
        if self.backlog_pct:
            jobs = pl.concat([jobs.with_columns(is_backlog=False), self._backlog(scenario)], how="diagonal_relaxed")
            jobs = jobs.cast(scenario.jobs.schema).sort("enters_s", maintain_order=True)
        return rebuilt(scenario.with_jobs(jobs), site)

    def _accounts(self, scenario: Scenario) -> list[str]:
        """The log's accounts that are among the chosen ones, or below one."""
        known, chosen = by_key(scenario.site), set(self.preemptible_accounts or ())
        used = scenario.jobs["account"].drop_nulls().unique() if chosen else ()
        return [name for name in used if chosen & {found.account for found in lineage(known, name, None)}]

    def _backlog(self, scenario: Scenario) -> pl.DataFrame:
        """A throttled array for each kind of node, with enough tasks to last from the first arrival to the last."""
        jobs, resource = scenario.jobs, scenario.resource
        begin = max(scenario.origin_s, scenario.workload.opening_s)
        rounds = (jobs.select(pl.max("enters_s")).item() - begin) // BACKLOG_RUN_S + 1
        share, total = (self.backlog_pct or 0) / 100, scenario.cluster.total(resource) or 1
        kinds = by_kind(node for node in scenario.cluster.nodes if (node.gpus if resource == "gpus" else node.cpus))
        arrays = []
        for nth, nodes in enumerate(kinds, jobs.select(pl.max("array").fill_null(-1)).item() + 1):
            each = int(nodes[0].amount(resource))
            size = min(each, math.ceil(share * total / _MOST_AT_ONCE))
            if throttle := round(share * each * len(nodes) / size):
                task = _task(nodes[0], size / each) | {"size": float(size), "array": nth, "throttle": throttle}
                arrays.append(
                    pl.select(pl.int_range(throttle * rounds).alias("task")).with_columns(
                        pl.lit(value).alias(name) for name, value in task.items()
                    )
                )
        if not arrays:
            return jobs.clear().with_columns(is_backlog=True)
        times = [name for name in ("run_s", "limit_s", *PREDICTORS) if name in jobs.columns]
        return (
            pl.concat(arrays, how="vertical_relaxed")
            .drop("task")
            .with_columns(
                **new_numbers(jobs, pl.int_range(pl.len())),
                **dict.fromkeys(("submit_s", "arrival_s", "queued_s", "enters_s"), begin),
                **dict.fromkeys(times, BACKLOG_RUN_S),
                **dict.fromkeys(("user", "account", "qos"), pl.lit(TIER)),
                **dict.fromkeys(
                    ("counted", "chosen", "selected", "resumes", "depends", "whole_nodes", "is_first"), False
                ),
                **dict.fromkeys(("requeues", "is_backlog"), True),
                share=c("size") / total,
                billing=pl.coalesce("cpus", "size"),
            )
        )

    @property
    def name(self) -> str:
        return "preemptible tier"

    def action(self, resource: Resource) -> str:
        whom = [f"the jobs of {listed(self.preemptible_accounts)}"] if self.preemptible_accounts else []
        whom += [f"extra work that runs on free {RESOURCE_NOUNS[resource]}s"] * bool(self.backlog_pct)
        return f"add a preemptible tier for {listed(whom)}"

    @property
    def assumption(self) -> str | None:
        if not self.backlog_pct:
            return None
        low, high = (variant.backlog_pct for variant in self.variants())
        return (
            f"There is always preemptible work for {self.backlog_pct:g}% of the cluster, in small jobs of "
            f"{span(BACKLOG_RUN_S)} (range: {low:g} to {high:g}%)."
        )

    def variants(self) -> tuple[Self, Self]:
        if not self.backlog_pct:
            return self, self
        return replace(self, backlog_pct=self.backlog_pct / 2), replace(
            self, backlog_pct=min(100, 2 * self.backlog_pct)
        )

    @classmethod
    def for_plan(cls, sizing: Sizing) -> Self | None:
        return None if sizing.earlier.site.preempts_by else cls(backlog_pct=_PLANNED_PCT)

    def cannot_replay(self, today: Scenario) -> str | None:
        site = today.site
        if today.pooled:
            return NEEDS_NODES
        if site.preempts_by == "partition":
            return "the site preempts by partition. Add one with a lower PriorityTier to a --new-config"
        if TIER in site.qos:
            return f"there is a QOS {TIER} already"
        if not site.preempts_by and any(qos.preempts for qos in site.qos.values()):
            return "switching preemption on would also bring the Preempt lists of today's QOS into force"
        alone = (name for name in self.preemptible_accounts or () if not type(self)((name,))._accounts(today))
        return next((f"the log has no jobs of the account {name}" for name in alone), None)

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        is_shared = len(sizing.earlier.site.clusters) > 1
        return (
            "other clusters share the accounting database, and with it each QOS"
            if is_shared
            else beyond_the_replay(sizing)
        )

    def missing(self, scenario: Scenario) -> Iterator[Missing]:
        listed_qos = {name: qos for name, qos in scenario.site.qos.items() if qos.listed}
        yield from unlisted(replace(scenario.site, qos=listed_qos), qos=("preempt",), partitions=True)
        if not scenario.site.clusters:
            yield missing.ASSOCIATIONS

    def edits(self, today: Scenario) -> Iterator[Edit]:
        site = today.site
        for key, new in _switching_on(site).items():
            yield set_setting(key, site.lines.get(key.lower(), ""), new)
        for name, partition in site.partitions.items():
            if (allowed := partition.lines.get("allowqos", "ALL")).upper() != "ALL":
                yield set_in_record(f"PartitionName={name}", "AllowQos", allowed, f"{allowed},{TIER}")
        yield add_qos(TIER, "Priority=0", "PreemptMode=requeue", "Flags=NoReserve")
        for name in site.qos:
            yield modify("qos", {"name": name}, f"Preempt+={TIER}", f"Preempt-={TIER}")
        for name in self.preemptible_accounts or ():
            listed_as = by_key(site).get((name, None))
            default = (listed_as and listed_as.listed.get("defqos")) or "-1"
            # The right to use the QOS stays, or the jobs that have it would be stranded.
            yield modify("account", {"name": name}, f"QOS+={TIER}", None)
            yield modify("account", {"name": name}, f"DefaultQOS={TIER}", f"DefaultQOS={default}")


def _task(node: Node, share: float) -> dict[str, object]:
    """A job that takes this share of such a node."""
    amounts = {"gpus": node.gpus, "cpus": node.cpus, "mem_mib": node.mem_mib}
    return {name: amount and max(1, int(amount * share + 1e-9)) for name, amount in amounts.items()} | {
        "nodes": 1,
        "partition": next(iter(node.partitions), None),
        **dict.fromkeys(("gpu_type", "required_gpu_type"), next(iter(node.gres), None) or None),
    }


def _switching_on(site: Site) -> dict[str, str]:
    mode = "REQUEUE" + ",GANG" * ("gang" in site.preempt_mode)
    return {} if site.preempts_by else {"PreemptType": "preempt/qos", "PreemptMode": mode}


def _with_tier(site: Site, used: set[str]) -> Site:
    others = {name: site.qos.get(name, Qos()) for name in sorted((site.qos.keys() | used) - {TIER})}
    qos = {name: replace(own, preempts=own.preempts | {TIER}) for name, own in others.items()}
    tier = Qos(flags=frozenset(["noreserve"]), preempt_mode=frozenset(["requeue"]))
    lines = {key.lower(): value for key, value in _switching_on(site).items()}
    return replace(site, lines={**site.lines, **lines}, qos=qos | {TIER: tier})
