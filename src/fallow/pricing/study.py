"""Choosing each type's rate, from a cluster and its history if there is one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from statistics import fmean
from typing import Literal

import polars as pl

from fallow.analysis.cluster.efficiency import Efficiency
from fallow.analysis.cluster.pools import (
    CPU_POOL,
    MIG_POOL,
    MOST_UNPLACED,
    PoolUse,
    capacities,
    measure_pools,
    unplaced_share,
    with_pools,
)
from fallow.config import Settings
from fallow.model.by_type import ANY, of_type
from fallow.model.cluster import UNTYPED, Cluster, is_mig
from fallow.model.errors import InputError
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import has
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.units import DAY, rounded
from fallow.pricing.advice import ChosenBy, Pricing, Rate
from fallow.pricing.audit import audit_offers
from fallow.pricing.bills import billed_runs
from fallow.pricing.charges import Charges
from fallow.pricing.choosing import chosen_first_rates, stepped
from fallow.pricing.first import first_rates
from fallow.pricing.forecast import Forecast, forecast_steps
from fallow.pricing.ledger import Entry, history_rows
from fallow.pricing.options import Bounds, PriceOptions
from fallow.pricing.steering import Period, Verdict, next_steps
from fallow.pricing.tariffs import Offers, offers_of
from fallow.sharing.mig import COMPUTE_SLICES, may_have_mig
from fallow.slurm.billing import mode_of
from fallow.slurm.site import Site

c = pl.col
SHORTEST_S, FEWEST_JOBS = 7 * DAY, 30
_UNUSED_PCT = 50


class PriceStudy:
    """`earlier` are the ledger's periods before this one."""

    def __init__(
        self,
        cluster: Cluster | None,
        site: Site,
        options: PriceOptions,
        settings: Settings,
        scope: Scope | None = None,
        efficiency: Efficiency | None = None,
        earlier: Sequence[Entry] = (),
    ) -> None:
        self._cluster, self._site, self._options, self._settings = cluster, site, options, settings
        self._scope, self._efficiency, self._earlier = scope, efficiency, earlier
        self._notices = list[Notice]()
        self._types = _gpu_types(cluster, options)
        self._runs, self._pools = None, list[PoolUse]()
        if scope and cluster:
            jobs = with_pools(scope.jobs, cluster)
            self._pools = self._measured_pools(jobs, scope)
            self._runs = billed_runs(jobs, scope, site)
        mode = mode_of(site.scheduling.priority_flags)
        self._offers = offers_of(cluster, site, self._runs, mode) if cluster else Offers((), mode)

    def conclude(self, budgets: Mapping[str, float] | None = None) -> Pricing:
        today = {kind: self._rate_today(kind) for kind in self._types}
        rates = tuple(self._rates(today))
        advised = self._earlier[-1].proposed if self._earlier else {}
        if unused := [kind for kind, rate in today.items() if rate and abs(advised.get(kind, rate) / rate - 1) > 0.01]:
            text = "The ledger's last proposal was not the rate in force, so this step starts from the rate that was."
            self._tell("note", text, unused)
        proposed = {rate.gpu_type: rate.su_per_gpu_hour for rate in rates if rate.su_per_gpu_hour}
        given = {kind: rate for kind, rate in today.items() if rate}
        charges = Charges(self._offers, given, proposed, self._options, self._tell)
        result = Pricing(rates[0].su_per_gpu_hour, rates, self._offers.mode, sides=tuple(self._pools))
        result = replace(result, history=history_rows(self._earlier))
        runs = None if self._runs is None else charges.billed_today(self._runs)
        if runs is not None and self._scope:
            result = self._with_period(result, self._scope)
            if proposed:
                result = charges.with_bills(result, runs, self._scope, budgets)
                result = replace(result, outlook=self._forecast(result, runs, proposed, budgets))
        result = charges.with_lines(result, self._site) if proposed else result
        flaws = audit_offers(self._offers, runs, self._cluster, self._settings.findings) if self._cluster else ()
        return replace(result, audit=tuple(flaws), notices=tuple(dict.fromkeys(self._notices)))

    def _tell(self, level: Literal["warning", "note"], text: str, names: Iterable[str] = ()) -> None:
        self._notices.append(Notice(level, text, tuple(filter(None, names))[:MAX_EXAMPLES]))

    def _measured_pools(self, jobs: pl.DataFrame, scope: Scope) -> list[PoolUse]:
        unplaced = unplaced_share(jobs)
        if not (scope.period and has(jobs, "start")):
            text = "The log has no start times, so duty cycles are unknown and no step is proposed."
        elif unplaced is None:
            text = "No job in the log had a GPU, so no step is proposed. Does AccountingStorageTRES list gres/gpu?"
        elif unplaced > MOST_UNPLACED:
            text = "The log does not say which type of GPU many jobs had, so no step is proposed. Add NodeList to it."
        else:
            if scope.cluster and scope.cluster.origin == "inferred":
                text = "Duty cycles rest on an inferred cluster, which may look too full. Give --cluster."
                self._tell("warning", text)
            if scope.only_partitions:
                self._tell("warning", "With --partition, GPUs are balanced only against what those partitions have.")
            return measure_pools(jobs, scope)
        self._tell("note", text)
        return []

    def _rate_today(self, gpu_type: str) -> float | None:
        offer = self._offers.main(gpu_type)
        if offer and offer.earlier is not None:
            offer = replace(offer, weights=offer.earlier)
        known = self._offers.rate_in(offer, gpu_type)
        if (rate := of_type(self._options.rates, gpu_type) or known) is not None:
            return rate
        if self._earlier and (rate := self._earlier[-1].proposed.get(gpu_type)):
            text = "Nothing says which rate was in force, so the ledger's last proposal is assumed. Else give --rate."
            self._tell("warning", text, [gpu_type])
        return rate

    def _rates(self, today: Mapping[str, float | None]) -> Iterator[Rate]:
        options, steps = self._options, {}
        firsts = first_rates(self._types, options, self._settings.costs, self._shares_sold())
        bounds = {
            kind: options.bounds(kind, today[kind], firsts[kind].su_per_gpu_hour if kind in firsts else None)
            for kind in self._types
        }
        if self._pools:
            now = Period({kind: rate for kind, rate in today.items() if rate}, tuple(self._pools), self._covered_s)
            holds = {kind: hold for kind in self._types if (hold := self._hold(kind))}
            steps = next_steps([*(entry.period for entry in self._earlier), now], bounds, holds)
        pools = {pool.name: pool for pool in self._pools}
        chosen, refused = chosen_first_rates(firsts, today, steps, pools, options, has_ledger=bool(self._earlier))
        for kind, limits in bounds.items():
            rate = chosen[kind].su_per_gpu_hour if kind in chosen else stepped(today[kind], steps.get(kind))
            if not rate:
                text = "No rate is proposed for a GPU of which nothing is known. Give --speedup, or today's --rate."
                self._tell("note", text, [kind])
            rate = limits.clamped(rate) if rate else None
            chosen_by: ChosenBy | None = "first_rate" if kind in chosen else "step" if rate else None
            first, (shard, part) = chosen.get(kind, firsts.get(kind)), self._parts(kind, rate)
            ends = limits.floor, limits.ceiling
            yield Rate(kind, rate, today[kind], chosen_by, shard, part, first, steps.get(kind), *ends, kind in refused)

    @property
    def _covered_s(self) -> int:
        return sum(end - begin for begin, end in self._scope.covers) if self._scope else 0

    def _shares_sold(self) -> tuple[float | None, float | None]:
        """The share of all GPUs' hours that jobs held, and of the cores'."""

        def share(pools: list[PoolUse]) -> float | None:
            return fmean([own.duty_pct / 100 for own in pools], [own.capacity for own in pools]) if pools else None

        gpus, cpus = ([pool for pool in self._pools if (pool.name == CPU_POOL) == is_cpu] for is_cpu in (False, True))
        return share(gpus), share(cpus)

    def _parts(self, gpu_type: str, rate: float | None) -> tuple[float | None, float | None]:
        """The rates of a shard and of a MIG slice."""
        nodes = tuple(node for node in self._cluster.nodes if gpu_type in node.gres) if self._cluster else ()
        shards = Cluster("file", nodes).shards_per_gpu or 8
        shard, part = (rounded(rate / count, 4) if rate else None for count in (shards, COMPUTE_SLICES))
        return shard, part if may_have_mig(gpu_type) else None

    def _hold(self, gpu_type: str) -> Verdict | None:
        if self._covered_s < SHORTEST_S or fmean(pool.jobs for pool in self._pools) < FEWEST_JOBS:
            return "too_short"
        offer, work = self._offers.main(gpu_type), self._efficiency
        if offer and offer.were_other and offer.earlier is None and not of_type(self._options.rates, gpu_type):
            return "weights_changed"
        if not work or work.measured_pct < 50:
            return None
        unused_pct = sum(map(work.share_of_measured_pct, ("idle", "few_sms")))
        return "allocated_unused" if unused_pct >= _UNUSED_PCT else None

    def _with_period(self, result: Pricing, scope: Scope) -> Pricing:
        since, until = (datetime.fromtimestamp(edge, UTC) for edge in scope.period) if scope.period else (None, None)
        inferred = scope.cluster and scope.cluster.origin == "inferred"
        basis = "generated" if "generated" in scope.traits else "assumed" if inferred else "measured"
        return replace(result, since=since, until=until, traits=scope.traits, basis=basis)

    def _forecast(
        self, result: Pricing, runs: pl.DataFrame, proposed: Mapping[str, float], budgets: Mapping[str, float] | None
    ) -> Forecast | None:
        steps = {rate.gpu_type: rate.step.verdict for rate in result.rates if rate.step}
        is_judged = set(steps.values()) - {"too_short", "nothing_to_balance", "weights_changed"}
        moves = any(rate.su_per_gpu_hour not in (None, rate.current_su_per_gpu_hour) for rate in result.rates)
        if not (self._scope and is_judged and moves):
            return None
        # A type that may not rise now may not rise later either.
        bounds = {
            rate.gpu_type: Bounds(
                rate.floor_su,
                proposed[rate.gpu_type] if steps[rate.gpu_type] == "allocated_unused" else rate.ceiling_su,
            )
            for rate in result.rates
        }
        today = {rate.gpu_type: rate.current_su_per_gpu_hour or 0 for rate in result.rates}
        speedups = {
            rate.gpu_type: rate.first_rate.unadjusted.su_per_gpu_hour
            for rate in result.rates
            if rate.first_rate and rate.chosen_by == "first_rate"
        }
        spent = dict(runs.group_by("account").agg((c("current") * c("charged_hours")).sum()).rows())
        slack = {name: budget / spent[name] for name, budget in (budgets or {}).items() if spent.get(name)}
        return forecast_steps(runs, self._scope, self._pools, today, proposed, speedups, slack, bounds)


def _gpu_types(cluster: Cluster | None, options: PriceOptions) -> list[str]:
    if cluster is None:
        untyped = any(speedup.gpu_type == ANY for speedup in options.speedups) or not options.named_types
        return [UNTYPED] * untyped + options.named_types
    types = [name for name in capacities(cluster) if name not in (CPU_POOL, MIG_POOL)]
    if not types and not any(is_mig(kind) for node in cluster.nodes for kind in node.gres):
        raise InputError("the cluster has no GPUs to price. If it has some, describe them with --cluster.")
    if unknown := [name for name in options.named_types if name not in types]:
        known = f"Its types are {', '.join(filter(None, types))}" if any(types) else "Its GPUs have none: leave it out"
        raise InputError(f"the cluster has no GPU of the type {unknown[0]!r}. {known}.")
    return types or [UNTYPED]
