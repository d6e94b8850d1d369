"""Turning rates into lines for slurm.conf, and into bills for the log's jobs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal

import polars as pl

from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import RECORDED_BILLING
from fallow.model.units import rounded
from fallow.pricing import bills
from fallow.pricing.advice import Neutral, PartitionWeights, Pricing
from fallow.pricing.options import PriceOptions
from fallow.pricing.tariffs import Offers
from fallow.slurm.billing import GPU, SHARD, gpu_weight, weights_text
from fallow.slurm.site import Site

# Takes a notice's level, its text, and the names that it is about.
Tell = Callable[[Literal["warning", "note"], str, Iterable[str]], None]
c = pl.col


class Charges:
    """`today` and `proposed` are rates by type of GPU."""

    def __init__(
        self,
        offers: Offers,
        today: Mapping[str, float],
        proposed: Mapping[str, float],
        options: PriceOptions,
        tell: Tell,
    ) -> None:
        self._offers, self._options, self._tell = offers, options, tell
        self._rates, self._is_changed = proposed, proposed != today
        self._current = {
            offer.name: offers.reweighted(offer, today) if offer.source == "unknown" or options.rates else offer.weights
            for offer in offers
        }
        self._proposed = {offer.name: offers.reweighted(offer, proposed) for offer in offers}

    def billed_today(self, runs: pl.DataFrame) -> pl.DataFrame:
        """Add each run's `current` billing: what Slurm recorded, unless the caller states today's rates."""
        actual = {offer.name: offer.weights for offer in self._offers}
        runs = bills.with_amounts(runs, (self._current, self._proposed, actual))
        if not self._options.rates and (changed := [offer.name for offer in self._offers if offer.were_other]):
            text = "Slurm recorded another billing than today's weights give, and the recorded one counts as today's."
            self._tell("warning", text, changed)
        is_stated = c("partition").is_in(list(self._current)) & bool(self._options.rates)
        computed = bills.billable(self._current, self._offers.mode).floor()
        return runs.with_columns(current=pl.coalesce(pl.when(~is_stated).then(RECORDED_BILLING), computed))

    def with_bills(
        self, result: Pricing, runs: pl.DataFrame, scope: Scope, budgets: Mapping[str, float] | None
    ) -> Pricing:
        """Add the bills. The neutral variant scales charges, not weights: Slurm would round a core at 0.9 down to 0."""
        tariff, mode = self._proposed, self._offers.mode
        if gone := sorted(set(runs["partition"].unique()) - set(tariff)):
            self._tell("warning", "Some jobs ran in no partition that the cluster has now. Their bills stay.", gone)
        is_offered = c("partition").is_in(list(tariff))
        runs = runs.with_columns(
            proposed=pl.when(is_offered).then(bills.billable(tariff, mode).floor()).otherwise("current")
        )
        current_su, proposed_su = (bills.total_su(runs, c(when)) for when in ("current", "proposed"))
        if self._is_changed and current_su == proposed_su and mode == "max_tres":
            self._tell("warning", "The new rates change no bill: under MAX_TRES, jobs' CPUs or memory weigh more.", ())
        neutral = None
        if current_su and proposed_su:
            neutral = Neutral(rounded(current_su / proposed_su, 4), self._options.revenue_neutral)
            runs = runs.with_columns(c("proposed") * (neutral.factor if neutral.is_applied else 1))
        if absent := sorted(set(budgets or ()) - set(runs["account"].unique())):
            self._tell("note", "Some budgets' accounts ran no job.", absent)
        return replace(result, bills=bills.draw_bills(runs, scope, budgets), revenue_neutral=neutral)

    def with_lines(self, result: Pricing, site: Site) -> Pricing:
        offers, tariff = self._offers, self._proposed
        if unknown := [offer.name for offer in offers if offer.source == "unknown"]:
            text = (
                "Some partitions' weights are unknown, so their lines make a core cost 1 and memory nothing. Give "
                "--slurm-config with slurm.conf, or study a file from `fallow collect`."
            )
            self._tell("warning", text, unknown)
        for kind, rate in self._rates.items():
            offer = offers.main(kind)
            if offer and gpu_weight(tariff[offer.name], kind, offers.mode) > 1.01 * rate * offers.unit:
                self._tell(
                    "warning", "A type cannot cost less than its partition's untyped GPUs. Give them one.", [kind]
                )
        today = {offer.name: weights_text(offer.weights) for offer in offers if offer.source != "unknown"}
        partitions = tuple(
            PartitionWeights(
                offer.name, today.get(offer.name), offer.source, weights_text(tariff[offer.name]) or "CPU=1"
            )
            for offer in offers
        )
        tracked = site.lines.get("accountingstoragetres", "").lower().split(",")
        named = {
            weight.tres for weights in tariff.values() for weight in weights if weight.tres.startswith((GPU, SHARD))
        }
        lines = tuple(partition.line for partition in partitions)
        return replace(result, partitions=partitions, lines=lines, missing_tres=tuple(sorted(named - set(tracked))))
