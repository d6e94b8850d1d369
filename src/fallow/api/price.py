"""Pricing a GPU-hour."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fallow.analysis.cluster.anonymize import all_aliases
from fallow.analysis.cluster.efficiency import measure_efficiency
from fallow.analysis.cluster.use import measure_use
from fallow.api.inputs import read_history, scope_of
from fallow.api.measurements import measured_if_readable
from fallow.formats.cluster.budgets import read_budgets
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.site import stated_site
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.jobs.scope import Scope
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions
from fallow.model.units import DAY
from fallow.pricing import ledger
from fallow.pricing.advice import Pricing
from fallow.pricing.anonymize import renamed, without_lines
from fallow.pricing.options import PriceOptions
from fallow.pricing.study import PriceStudy
from fallow.report.price.rates import rationale_page
from fallow.system.files import write_text


def price_gpus(
    sources: Sources = None,
    options: PriceOptions | None = None,
    *,
    cluster: ClusterOptions | None = None,
    slurm: SlurmOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    anonymize: bool = False,
    now: datetime | None = None,
) -> Pricing:
    """Rates, the next step, Slurm's lines and who pays. With a ledger, the period is added to it.

    A speed-up or a cost needs no history, and none is read unless a source, a period, a ledger or budgets ask for it.
    With `anonymize`, the result has aliases for the site's names, and no lines for Slurm. Inputs keep their real names.
    """
    options = options or PriceOptions()
    inputs = Inputs.of(sources, cluster=cluster, slurm=slurm, where=where, reading=reading, now=now)
    where, settings = inputs.where, inputs.settings
    if not (sources or options.ledger or options.budgets or where != Filter()) and (
        options.speedups or options.gpu_costs
    ):
        return _without_history(inputs, options, anonymize=anonymize)
    if options.ledger and where.partitions:
        raise InputError("a ledger is for the whole cluster. Leave out --partition or --ledger.")
    budgets = read_budgets(Path(options.budgets)) if options.budgets else None
    entries = ledger.read_ledger(Path(options.ledger)) if options.ledger else []
    asked = replace(where, since=entries[-1].since) if entries and not where.since else where
    inputs = replace(inputs, where=asked)
    history = read_history(inputs)
    last_end = history.jobs.select(pl.coalesce("end", "start").max()).item()
    if asked is not where and last_end and last_end <= entries[-1].since:
        raise InputError(f"the log ends before the last period of {options.ledger} begins. Give a later one.")
    scope = scope_of(inputs, history)
    # Judge the time since the ledger's last period. If that is under a day, the last period is judged again.
    if asked is not where and scope.period and scope.period[1] > entries[-1].until.timestamp() + DAY:
        scope = scope_of(replace(inputs, where=replace(where, since=entries[-1].until)), history)
    if scope.cluster is None:
        raise InputError("the log does not say what jobs held. Describe the cluster with --cluster.")
    earlier = _earlier(entries, scope, options)
    unreadable: list[Notice] = []
    measured = measured_if_readable(inputs, history, scope.jobs, unreadable.append, covers=scope.covers)
    use = measure_use(scope, "gpus") if measured.facts.height or scope.jobs["gpu_busy_pct"].count() else None
    limits, costs = settings.findings, settings.costs
    efficiency = measure_efficiency(scope, use, measured, limits, costs, anonymous=False) if use else None
    site = stated_site(inputs, history, scope.cluster)
    result = PriceStudy(scope.cluster, site, options, settings, scope, efficiency, earlier).conclude(budgets)
    recorded = _record(result, earlier, Path(options.ledger)) if options.ledger else ()
    result = replace(result, notices=(*scope.notices, *unreadable, *result.notices, *recorded))
    if anonymize:
        return renamed(result, all_aliases(scope, scope.cluster, options.named_types))
    return without_lines(result) if history.is_anonymized else result


def write_rationale(result: Pricing, out: Path | str) -> None:
    """Write the rates and their reasons as one HTML page that opens offline."""
    write_text(out, rationale_page(result))


def _without_history(inputs: Inputs, options: PriceOptions, *, anonymize: bool) -> Pricing:
    if options.revenue_neutral:
        raise InputError("--revenue-neutral needs a history to bill. Name a SOURCE.")
    cluster = stated_cluster(inputs, History())
    result = PriceStudy(cluster, stated_site(inputs, History(), cluster), options, inputs.settings).conclude()
    return renamed(result, all_aliases(None, cluster, options.named_types)) if anonymize else result


def _earlier(entries: list[ledger.Entry], scope: Scope, options: PriceOptions) -> list[ledger.Entry]:
    if not (options.ledger and scope.period):
        return entries
    return ledger.before(entries, datetime.fromtimestamp(scope.period[0], UTC), options.ledger)


def _record(result: Pricing, earlier: list[ledger.Entry], path: Path) -> tuple[Notice, ...]:
    verdicts = {rate.step.verdict for rate in result.rates if rate.step}
    if not (result.since and result.until and verdicts - {"too_short"}) or "weights_changed" in verdicts:
        return (Notice("warning", "The period could not be judged, so it is not added to the ledger."),)
    today = {rate.gpu_type: rate.current_su_per_gpu_hour for rate in result.rates if rate.current_su_per_gpu_hour}
    proposed = {rate.gpu_type: rate.su_per_gpu_hour for rate in result.rates if rate.su_per_gpu_hour}
    pools = tuple(map(ledger.PoolRecord.of, result.sides))
    ledger.write_ledger(path, [*earlier, ledger.Entry(result.since, result.until, today, proposed, pools)])
    return ()
