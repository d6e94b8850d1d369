"""From a cluster, and its history if there is one, to rates, lines and bills."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import polars as pl

from fallow.analysis.efficiency import Efficiency
from fallow.config import Settings
from fallow.model.cluster import UNTYPED, Cluster, is_mig
from fallow.model.errors import InputError
from fallow.model.jobs import has
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.scope import Scope
from fallow.model.units import DAY
from fallow.pricing import audit, bills, tariffs
from fallow.pricing.advice import Neutral, PartitionWeights, Pricing, Rate
from fallow.pricing.first import first_rate
from fallow.pricing.ledger import Entry
from fallow.pricing.options import ANY, PriceOptions, of_type, rounded
from fallow.pricing.outlook import Outlook, look_ahead
from fallow.pricing.sides import CPU_SIDE, Side, capacities, measure_sides, with_sides
from fallow.pricing.steering import Period, Verdict, next_step
from fallow.sharing.mig import COMPUTE_SLICES
from fallow.slurm.billing import GPU, SHARD, Weights, mode_of, weights_text
from fallow.slurm.site import Site

c = pl.col
SHORTEST_S, FEWEST_JOBS = 7 * DAY, 30
_UNUSED_PCT, _NOTABLE = 50, 0.05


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
        self._mode, self._notices = mode_of(site.scheduling.priority_flags), list[Notice]()
        self._types = _gpu_types(cluster, options)
        self._runs, self._sides = None, list[Side]()
        if scope and cluster:
            jobs = with_sides(scope.jobs, cluster)
            self._runs = bills.billed_runs(jobs, scope, site)
            self._sides = self._measured_sides(jobs, scope)
        self._offers = tariffs.offers_of(cluster, site, self._runs) if cluster else []
        self._unit = tariffs.service_unit(self._offers, CPU_SIDE)

    def conclude(self, budgets: Mapping[str, float] | None = None) -> Pricing:
        today = {kind: self._rate_today(kind) for kind in self._types}
        rates = tuple(self._rate(kind, today) for kind in self._types)
        proposed = {rate.gpu_type: rate.su_per_gpu_hour for rate in rates if rate.su_per_gpu_hour}
        given = {kind: rate for kind, rate in today.items() if rate}
        current = {o.name: self._reweighted(o, given) if o.source == "unknown" else o.weights for o in self._offers}
        tariff: bills.Tariff = {offer.name: self._reweighted(offer, proposed) for offer in self._offers}
        result = Pricing(rates[0].su_per_gpu_hour, rates, self._mode, sides=tuple(self._sides))
        runs = None if self._runs is None else self._billed(self._runs, current, tariff)
        if runs is not None and self._scope:
            result = self._with_period(result, self._scope)
            if proposed:
                result, tariff = self._with_bills(result, runs, tariff, budgets)
                result = replace(result, outlook=self._outlook(result, runs, proposed, budgets))
        result = self._with_lines(result, tariff) if proposed else result
        return replace(result, audit=self._audit(runs, current), notices=tuple(self._notices))

    def _measured_sides(self, jobs: pl.DataFrame, scope: Scope) -> list[Side]:
        gpu_hours = (c("gpus") * c("run_s")).fill_null(0)
        unplaced, total = jobs.select(gpu_hours.filter(c("side").is_null()).sum(), total=gpu_hours.sum()).row(0)
        if not (scope.period and has(jobs, "start")):
            text = "The log has no start times, so duty cycles are unknown and no step is proposed."
        elif unplaced > _NOTABLE * total:
            text = "The log does not say which type of GPU many jobs had, so no step is proposed. Add NodeList to it."
        else:
            if scope.cluster and scope.cluster.origin == "inferred":
                text = "Duty cycles rest on an inferred cluster, which may look too full. Give --cluster."
                self._notices.append(Notice("warning", text))
            return measure_sides(jobs, scope)
        self._notices.append(Notice("note", text))
        return []

    def _rate_today(self, gpu_type: str) -> float | None:
        known = tariffs.rate_in(tariffs.main_offer(self._offers, gpu_type), gpu_type, self._mode, self._unit)
        if (rate := of_type(self._options.rates, gpu_type) or known) is not None:
            return rate
        if self._earlier and (rate := self._earlier[-1].proposed.get(gpu_type)):
            text = "Nothing says which rate was in force, so the ledger's last proposal is assumed. Else give --rate."
            self._notices.append(Notice("warning", text, (gpu_type,) if gpu_type else ()))
        return rate

    def _rate(self, gpu_type: str, today: Mapping[str, float | None]) -> Rate:
        """A speed-up starts the pricing afresh, unless a ledger shows that steering has begun."""
        now, step = Period({kind: rate for kind, rate in today.items() if rate}, tuple(self._sides)), None
        own, cpus = (side.duty_pct / 100 if (side := now.side(name)) else None for name in (gpu_type, CPU_SIDE))
        first = first_rate(gpu_type, self._options, self._settings.costs, (own, cpus))
        if self._sides:
            step = next_step(gpu_type, [*(entry.period for entry in self._earlier), now], self._hold(gpu_type, now))
        starts_afresh = first and self._options.speedups and first.method in ("speedup", "specification")
        stepped = None if starts_afresh and not self._earlier else step.next_rate if step else today[gpu_type]
        rate = stepped or (first.su_per_gpu_hour if first else None)
        if not rate:
            text = "No rate is proposed for a GPU of which nothing is known. Give --speedup, or today's --rate."
            self._notices.append(Notice("note", text, (gpu_type,) if gpu_type else ()))
        nodes = tuple(node for node in self._cluster.nodes if gpu_type in node.gres) if self._cluster else ()
        shards = Cluster("file", nodes).shards_per_gpu or 8
        shard, part = (rounded(rate / count, 4) if rate else None for count in (shards, COMPUTE_SLICES))
        return Rate(
            gpu_type,
            rate,
            today[gpu_type],
            "step" if stepped else "first_rate" if rate else None,
            shard,
            part,
            first,
            step,
        )

    def _hold(self, gpu_type: str, now: Period) -> Verdict | None:
        assert self._scope
        jobs = [side.jobs for side in (now.side(gpu_type), *now.others(gpu_type)) if side]
        if sum(end - begin for begin, end in self._scope.covers) < SHORTEST_S or sum(jobs) < FEWEST_JOBS * len(jobs):
            return "too_short"
        work = self._efficiency
        if (
            work
            and work.measured_pct >= 50
            and sum(map(work.share_of_measured_pct, ("idle", "few_sms"))) >= _UNUSED_PCT
        ):
            return "allocated_unused"
        return None

    def _reweighted(self, offer: tariffs.Offer, rates: Mapping[str, float]) -> Weights:
        return tariffs.reweighted(offer, self._offers, rates, self._mode, self._unit)

    def _billed(self, runs: pl.DataFrame, current: bills.Tariff, proposed: bills.Tariff) -> pl.DataFrame:
        """Where the weights are unknown, what Slurm recorded is the best word on today's bill."""
        known = c("partition").is_in([offer.name for offer in self._offers if offer.source != "unknown"])
        runs = bills.with_amounts(runs, (current, proposed))
        runs = runs.with_columns(computed=bills.billable(current, self._mode).floor(), recorded=bills.RECORDED)
        differs = known & (c("recorded") != c("computed"))
        if (share := runs.select(c("hours").filter(differs).sum() / c("hours").sum()).item()) > _NOTABLE:
            text = (
                f"For {share:.0%} of the jobs' time, Slurm recorded another billing than today's weights give. If they "
                "have changed, begin the period there with --since, or give the --rate that was in force."
            )
            self._notices.append(Notice("warning", text))
        if unknown := [offer.name for offer in self._offers if offer.source == "unknown"]:
            text = (
                "Some partitions' weights are unknown, so a core is taken to cost 1 and memory nothing. Give "
                "--slurm-config with slurm.conf, or study a file from `fallow collect`."
            )
            self._notices.append(Notice("note", text, tuple(filter(None, unknown[:MAX_EXAMPLES]))))
        return runs.with_columns(current=pl.when(known).then("computed").otherwise(pl.coalesce("recorded", "computed")))

    def _with_period(self, result: Pricing, scope: Scope) -> Pricing:
        since, until = (datetime.fromtimestamp(edge, UTC) for edge in scope.period) if scope.period else (None, None)
        inferred = scope.cluster and scope.cluster.origin == "inferred"
        basis = "generated" if "generated" in scope.traits else "assumed" if inferred else "measured"
        return replace(result, since=since, until=until, traits=scope.traits, basis=basis)

    def _with_bills(
        self, result: Pricing, runs: pl.DataFrame, tariff: bills.Tariff, budgets: Mapping[str, float] | None
    ) -> tuple[Pricing, bills.Tariff]:
        assert self._scope
        neutral = None
        if found := tariffs.revenue_neutral(runs, tariff, bills.total_su(runs, c("current")), self._mode):
            factor, scaled = found
            total_su = bills.total_su(bills.by_shape(runs), bills.billable(scaled, self._mode).floor())
            neutral = Neutral(factor, total_su, self._options.revenue_neutral)
            tariff = scaled if neutral.is_applied else tariff
        exact = bills.billable(tariff, self._mode)
        for flaw in audit.audit_truncation(runs, exact) if neutral and neutral.is_applied else ():
            self._notices.append(
                Notice("warning", f"Under the revenue-neutral weights, {flaw.text}", (flaw.partition,))
            )
        if absent := sorted(set(budgets or ()) - set(runs["account"].unique())):
            self._notices.append(Notice("note", "Some budgets' accounts ran no job.", tuple(absent[:MAX_EXAMPLES])))
        owed = bills.draw_bills(runs.with_columns(proposed=exact.floor()), self._scope, budgets)
        return replace(result, bills=owed, revenue_neutral=neutral), tariff

    def _outlook(
        self, result: Pricing, runs: pl.DataFrame, proposed: Mapping[str, float], budgets: Mapping[str, float] | None
    ) -> Outlook | None:
        if not (
            self._scope
            and any(rate.step and rate.step.verdict not in ("too_short", "nothing_to_balance") for rate in result.rates)
        ):
            return None
        today = {rate.gpu_type: rate.current_su_per_gpu_hour or 0 for rate in result.rates}
        speedups = {r.gpu_type: r.first_rate.working[-3].su_per_gpu_hour for r in result.rates if r.first_rate}
        spent = dict(runs.group_by("account").agg((c("current") * c("charged_hours")).sum()).rows())
        slack = {name: budget / spent[name] for name, budget in (budgets or {}).items() if spent.get(name)}
        return look_ahead(runs, self._scope, self._sides, today, proposed, speedups, slack)

    def _with_lines(self, result: Pricing, tariff: bills.Tariff) -> Pricing:
        partitions = tuple(
            PartitionWeights(
                offer.name,
                None if offer.source == "unknown" else weights_text(offer.weights),
                offer.source,
                weights_text(tariff[offer.name]) or "CPU=1",
            )
            for offer in self._offers
        )
        tracked = self._site.lines.get("accountingstoragetres", "").lower().split(",")
        named = {
            weight.tres for weights in tariff.values() for weight in weights if weight.tres.startswith((GPU, SHARD))
        }
        lines = tuple(partition.line for partition in partitions)
        return replace(result, partitions=partitions, lines=lines, tracked_tres=tuple(sorted(named - set(tracked))))

    def _audit(self, runs: pl.DataFrame | None, current: bills.Tariff) -> tuple[audit.Flaw, ...]:
        known = [offer for offer in self._offers if offer.source != "unknown"]
        flaws: list[audit.Flaw] = []
        for offer in known:
            assert self._cluster
            flaws += audit.audit_weights(offer, self._mode)
            flaws += audit.audit_blocking(offer, self._mode, runs, self._cluster, self._settings.findings)
        if runs is not None:
            theirs = runs.filter(c("partition").is_in([offer.name for offer in known]))
            flaws += audit.audit_truncation(theirs, bills.billable(current, self._mode))
        return tuple(flaws)


def _gpu_types(cluster: Cluster | None, options: PriceOptions) -> list[str]:
    if cluster is None:
        untyped = any(speedup.gpu_type == ANY for speedup in options.speedups) or not options.named_types
        return [UNTYPED] * untyped + options.named_types
    types = [name for name in capacities(cluster) if name != CPU_SIDE]
    if not types and not any(is_mig(kind) for node in cluster.nodes for kind in node.gres):
        raise InputError("the cluster has no GPUs to price. If it has some, describe them with --cluster.")
    if unknown := [name for name in options.named_types if name not in types]:
        known = f"Its types are {', '.join(filter(None, types))}" if any(types) else "Its GPUs have none: leave it out"
        raise InputError(f"the cluster has no GPU of the type {unknown[0]!r}. {known}.")
    return types or [UNTYPED]
