"""From a cluster, and its history if there is one, to rates, lines and bills."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal

import polars as pl

from fallow.analysis.efficiency import Efficiency
from fallow.config import Settings
from fallow.model.cluster import UNTYPED, Cluster, is_mig
from fallow.model.errors import InputError
from fallow.model.jobs import RECORDED_BILLING, has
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
from fallow.sharing.mig import COMPUTE_SLICES, may_have_mig
from fallow.slurm.billing import GPU, SHARD, Weights, gpu_weight, mode_of, weights_text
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
        self._offers = tariffs.offers_of(cluster, site, self._runs, self._mode) if cluster else []
        self._unit = tariffs.service_unit(self._offers, CPU_SIDE)

    def conclude(self, budgets: Mapping[str, float] | None = None) -> Pricing:
        today = {kind: self._rate_today(kind) for kind in self._types}
        rates = tuple(self._rate(kind, today) for kind in self._types)
        proposed = {rate.gpu_type: rate.su_per_gpu_hour for rate in rates if rate.su_per_gpu_hour}
        given = {kind: rate for kind, rate in today.items() if rate}
        current = {offer.name: self._weights_today(offer, given) for offer in self._offers}
        tariff = {offer.name: self._reweighted(offer, proposed) for offer in self._offers}
        result = Pricing(rates[0].su_per_gpu_hour, rates, self._mode, sides=tuple(self._sides))
        runs = None if self._runs is None else self._billed(self._runs, current, tariff)
        if runs is not None and self._scope:
            result = self._with_period(result, self._scope)
            if proposed:
                result = self._with_bills(result, runs, tariff, budgets, is_changed=proposed != given)
                result = replace(result, outlook=self._outlook(result, runs, proposed, budgets))
        result = self._with_lines(result, tariff, proposed) if proposed else result
        return replace(result, audit=self._audit(runs), notices=tuple(dict.fromkeys(self._notices)))

    def _tell(self, level: Literal["warning", "note"], text: str, names: Iterable[str] = ()) -> None:
        self._notices.append(Notice(level, text, tuple(filter(None, names))[:MAX_EXAMPLES]))

    def _measured_sides(self, jobs: pl.DataFrame, scope: Scope) -> list[Side]:
        gpu_hours = (c("gpus") * c("run_s")).fill_null(0)
        unplaced, total = jobs.select(gpu_hours.filter(c("side").is_null()).sum(), total=gpu_hours.sum()).row(0)
        if not (scope.period and has(jobs, "start")):
            text = "The log has no start times, so duty cycles are unknown and no step is proposed."
        elif not total:
            text = "No job in the log had a GPU, so no step is proposed. Does AccountingStorageTRES list gres/gpu?"
        elif unplaced > _NOTABLE * total:
            text = "The log does not say which type of GPU many jobs had, so no step is proposed. Add NodeList to it."
        else:
            if scope.cluster and scope.cluster.origin == "inferred":
                text = "Duty cycles rest on an inferred cluster, which may look too full. Give --cluster."
                self._tell("warning", text)
            if scope.only_partitions:
                self._tell("warning", "With --partition, GPUs are balanced only against what those partitions have.")
            return measure_sides(jobs, scope)
        self._tell("note", text)
        return []

    def _rate_today(self, gpu_type: str) -> float | None:
        offer = tariffs.main_offer(self._offers, gpu_type)
        if offer and offer.earlier is not None:
            offer = replace(offer, weights=offer.earlier)
        known = tariffs.rate_in(offer, gpu_type, self._mode, self._unit)
        if (rate := of_type(self._options.rates, gpu_type) or known) is not None:
            return rate
        if self._earlier and (rate := self._earlier[-1].proposed.get(gpu_type)):
            text = "Nothing says which rate was in force, so the ledger's last proposal is assumed. Else give --rate."
            self._tell("warning", text, [gpu_type])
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
            self._tell("note", text, [gpu_type])
        nodes = tuple(node for node in self._cluster.nodes if gpu_type in node.gres) if self._cluster else ()
        shards = Cluster("file", nodes).shards_per_gpu or 8
        shard, part = (rounded(rate / count, 4) if rate else None for count in (shards, COMPUTE_SLICES))
        return Rate(
            gpu_type,
            rate,
            today[gpu_type],
            "step" if stepped else "first_rate" if rate else None,
            shard,
            part if may_have_mig(gpu_type) else None,
            first,
            step,
        )

    def _hold(self, gpu_type: str, now: Period) -> Verdict | None:
        assert self._scope
        jobs = [side.jobs for side in (now.side(gpu_type), *now.others(gpu_type)) if side]
        if sum(end - begin for begin, end in self._scope.covers) < SHORTEST_S or sum(jobs) < FEWEST_JOBS * len(jobs):
            return "too_short"
        offer, work = tariffs.main_offer(self._offers, gpu_type), self._efficiency
        if offer and offer.were_other and offer.earlier is None and not of_type(self._options.rates, gpu_type):
            return "weights_changed"
        if (
            work
            and work.measured_pct >= 50
            and sum(map(work.share_of_measured_pct, ("idle", "few_sms"))) >= _UNUSED_PCT
        ):
            return "allocated_unused"
        return None

    def _reweighted(self, offer: tariffs.Offer, rates: Mapping[str, float]) -> Weights:
        return tariffs.reweighted(offer, self._offers, rates, self._mode, self._unit)

    def _weights_today(self, offer: tariffs.Offer, rates: Mapping[str, float]) -> Weights:
        return self._reweighted(offer, rates) if offer.source == "unknown" or self._options.rates else offer.weights

    def _billed(self, runs: pl.DataFrame, current: bills.Tariff, proposed: bills.Tariff) -> pl.DataFrame:
        """What Slurm recorded is the best word on today's bill, unless the caller states the rates."""
        runs = bills.with_amounts(runs, (current, proposed, {offer.name: offer.weights for offer in self._offers}))
        if not self._options.rates and (changed := [offer.name for offer in self._offers if offer.were_other]):
            text = "Slurm recorded another billing than today's weights give, and the recorded one counts as today's."
            self._tell("warning", text, changed)
        is_stated = c("partition").is_in(list(current)) & bool(self._options.rates)
        computed = bills.billable(current, self._mode).floor()
        return runs.with_columns(current=pl.coalesce(pl.when(~is_stated).then(RECORDED_BILLING), computed))

    def _with_period(self, result: Pricing, scope: Scope) -> Pricing:
        since, until = (datetime.fromtimestamp(edge, UTC) for edge in scope.period) if scope.period else (None, None)
        inferred = scope.cluster and scope.cluster.origin == "inferred"
        basis = "generated" if "generated" in scope.traits else "assumed" if inferred else "measured"
        return replace(result, since=since, until=until, traits=scope.traits, basis=basis)

    def _with_bills(
        self,
        result: Pricing,
        runs: pl.DataFrame,
        tariff: bills.Tariff,
        budgets: Mapping[str, float] | None,
        *,
        is_changed: bool,
    ) -> Pricing:
        """The neutral variant scales charges and not weights, since Slurm would truncate a core at 0.9 to nothing."""
        assert self._scope
        if gone := sorted(set(runs["partition"].unique()) - set(tariff)):
            self._tell("warning", "Some jobs ran in no partition that the cluster has now. Their bills stay.", gone)
        is_offered = c("partition").is_in(list(tariff))
        runs = runs.with_columns(
            proposed=pl.when(is_offered).then(bills.billable(tariff, self._mode).floor()).otherwise("current")
        )
        current_su, proposed_su = (bills.total_su(runs, c(side)) for side in ("current", "proposed"))
        if is_changed and current_su == proposed_su and self._mode == "max_tres":
            self._tell("warning", "The new rates change no bill: under MAX_TRES, jobs' CPUs or memory weigh more.")
        neutral = None
        if current_su and proposed_su:
            neutral = Neutral(rounded(current_su / proposed_su, 4), self._options.revenue_neutral)
            runs = runs.with_columns(c("proposed") * (neutral.factor if neutral.is_applied else 1))
        if absent := sorted(set(budgets or ()) - set(runs["account"].unique())):
            self._tell("note", "Some budgets' accounts ran no job.", absent)
        return replace(result, bills=bills.draw_bills(runs, self._scope, budgets), revenue_neutral=neutral)

    def _outlook(
        self, result: Pricing, runs: pl.DataFrame, proposed: Mapping[str, float], budgets: Mapping[str, float] | None
    ) -> Outlook | None:
        if not (
            self._scope
            and any(
                rate.step and rate.step.verdict not in ("too_short", "nothing_to_balance", "weights_changed")
                for rate in result.rates
            )
        ):
            return None
        today = {rate.gpu_type: rate.current_su_per_gpu_hour or 0 for rate in result.rates}
        speedups = {r.gpu_type: r.first_rate.unadjusted.su_per_gpu_hour for r in result.rates if r.first_rate}
        spent = dict(runs.group_by("account").agg((c("current") * c("charged_hours")).sum()).rows())
        slack = {name: budget / spent[name] for name, budget in (budgets or {}).items() if spent.get(name)}
        return look_ahead(runs, self._scope, self._sides, today, proposed, speedups, slack)

    def _with_lines(self, result: Pricing, tariff: bills.Tariff, rates: Mapping[str, float]) -> Pricing:
        if unknown := [offer.name for offer in self._offers if offer.source == "unknown"]:
            text = (
                "Some partitions' weights are unknown, so their lines make a core cost 1 and memory nothing. Give "
                "--slurm-config with slurm.conf, or study a file from `fallow collect`."
            )
            self._tell("warning", text, unknown)
        for kind, rate in rates.items():
            offer = tariffs.main_offer(self._offers, kind)
            if offer and gpu_weight(tariff[offer.name], kind, self._mode) > 1.01 * rate * self._unit:
                self._tell(
                    "warning", "A type cannot cost less than its partition's untyped GPUs. Give them one.", [kind]
                )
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
        return replace(result, partitions=partitions, lines=lines, missing_tres=tuple(sorted(named - set(tracked))))

    def _audit(self, runs: pl.DataFrame | None) -> tuple[audit.Flaw, ...]:
        known = [offer for offer in self._offers if offer.source != "unknown"]
        flaws: list[audit.Flaw] = []
        if runs is not None:
            runs = runs.with_columns(exact=bills.billable({offer.name: offer.weights for offer in known}, self._mode))
        for offer in known:
            assert self._cluster
            flaws += audit.audit_weights(offer, self._mode)
            flaws += audit.audit_blocking(offer, self._mode, runs, self._cluster, self._settings.findings)
        if runs is not None:
            theirs = runs.filter(c("partition").is_in([offer.name for offer in known]))
            flaws += audit.audit_truncation(theirs)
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
