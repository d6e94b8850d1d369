"""What the history's jobs cost under a set of weights, and whose they were."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

from fallow.analysis.cluster.hours_by_owner import hours_in_period
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import BEGAN, RAN, STOPPED, TIME, has
from fallow.model.steps import Steps
from fallow.model.units import DAY, HOUR
from fallow.slurm.billing import DEFAULT, GPU, SHARD, Mode, Weights, combined, values_of
from fallow.slurm.site import Site

c = pl.col
# A `Tariff` has weights by partition. This key stands for any partition that it does not name.
OTHERS = ""
Tariff = Mapping[str, Weights]
_COLUMNS = {"cpu": "cpus", "mem": "mem_mib", "node": "nodes", SHARD: "shards"}
_BILLED = (
    *("user", "account", "partition", "qos", "submit", "eligible", "start", "run_s", "nodes", "cpus", "mem_mib"),
    *("gpus", "mig_slices", "shards", "gpu_type", "node_list", "alloc_tres", "selected", "side", "size"),
)
_FARTHEST_S = 3650 * DAY


@dataclass(frozen=True)
class Bills:
    """Rows have `name`, `jobs`, `current_su`, `proposed_su`, `change_su` and `change_pct`, the largest rise first."""

    current_su: float
    proposed_su: float
    by_account: pl.DataFrame | None
    by_user: pl.DataFrame | None


def billed_runs(jobs: pl.DataFrame, scope: Scope, site: Site) -> pl.DataFrame:
    """The period's runs. `hours` are those inside it, and `charged_hours` are times the QOS's usage factor."""
    factors = {name: qos.usage_factor for name, qos in site.qos.items() if qos.usage_factor != 1}
    factor = c("qos").str.to_lowercase().replace_strict(factors, default=1, return_dtype=pl.Float64) if factors else 1
    hours = hours_in_period(scope, "jobs")
    runs = jobs.select(_BILLED).filter(RAN)
    return runs.with_columns(c("partition").fill_null(OTHERS), hours=hours, charged_hours=hours * factor)


def amount(tres: str) -> pl.Expr:
    """A job's amount of a TRES. As in Slurm, MIG slices are GPUs, and GPUs count by type too. Needs `side`."""
    devices = pl.sum_horizontal("gpus", "mig_slices")
    if tres in _COLUMNS or tres == GPU:
        return (devices if tres == GPU else c(_COLUMNS[tres])).fill_null(0)
    listed = c("alloc_tres").str.extract_groups(rf"(?i)(?:^|,){pl.escape_regex(tres)}=([\d.]+)([KMGTP]?)").struct
    powers = {"": 0, **{unit: nth + 1 - 2 * tres.startswith("bb/") for nth, unit in enumerate("KMGTP")}}
    found = listed[0].cast(pl.Float64, strict=False) * 1024.0 ** listed[1].replace_strict(powers, default=0)
    if not tres.startswith(f"{GPU}:"):
        return found.fill_null(0)
    is_of_type = pl.coalesce("gpu_type", "side") == tres.removeprefix(f"{GPU}:")
    return pl.coalesce(found, pl.when(is_of_type).then(devices), 0)


def with_amounts(runs: pl.DataFrame, tariffs: Iterable[Tariff]) -> pl.DataFrame:
    """Add a column for each resource that has a weight, under Slurm's name for it."""
    names = {"cpu", *(tres for tariff in tariffs for weights in tariff.values() for tres in values_of(weights))}
    return runs.with_columns(amount(tres).cast(pl.Float64).alias(_column(tres)) for tres in names)


def billable(tariff: Tariff, mode: Mode) -> pl.Expr:
    """A run's exact billing, from the columns of `with_amounts`. Slurm records it rounded down."""
    values = {partition: values_of(weights) for partition, weights in {OTHERS: DEFAULT, **tariff}.items()}
    nth = c("partition").replace_strict(list(values), range(len(values)), default=0, return_dtype=pl.UInt32)
    every = values_of(tuple(weight for weights in (DEFAULT, *tariff.values()) for weight in weights))
    terms = {
        tres: c(_column(tres)) * pl.lit(pl.Series([own.get(tres, 0.0) for own in values.values()])).gather(nth)
        for tres in every
    }
    return combined(terms, mode, pl.max_horizontal, pl.lit(0.0))


def total_su(runs: pl.DataFrame, billing: pl.Expr) -> float:
    return round(float(runs.select((billing * c("charged_hours")).sum()).item()), 3)


def draw_bills(runs: pl.DataFrame, scope: Scope, budgets: Mapping[str, float] | None) -> Bills:
    """Sum up the bills by account and user. `runs` has each run's billing as `current` and `proposed`."""
    kept = ("account", "user", "current", "proposed", "hours", "charged_hours", "selected")
    runs = runs.select(*kept, began=BEGAN, stopped=STOPPED)
    mine = runs.filter("selected", c("hours") > 0)
    by_account, by_user = (_owed(mine, owner) if has(mine, owner) else None for owner in ("account", "user"))
    if by_account is not None and budgets is not None:
        by_account = by_account.join(_run_outs(runs, scope, budgets), on="name", how="left", maintain_order="left")
    return Bills(total_su(mine, c("current")), total_su(mine, c("proposed")), by_account, by_user)


def _column(tres: str) -> str:
    return f"tres {tres}"


def _owed(runs: pl.DataFrame, owner: str) -> pl.DataFrame:
    sums = {f"{when}_su": (c(when) * c("charged_hours")).sum().round(3) for when in ("current", "proposed")}
    change = c("proposed_su") - c("current_su")
    return (
        runs.group_by(name=owner)
        .agg(jobs=pl.len(), **sums)
        .with_columns(
            change_su=change.round(3), change_pct=pl.when(c("current_su") > 0).then(100 * change / c("current_su"))
        )
        .sort("change_su", "name", descending=[True, False])
    )


def _run_outs(runs: pl.DataFrame, scope: Scope, budgets: Mapping[str, float]) -> pl.DataFrame:
    """When each account's budget runs out, counted from the period's start. After its end, the mean pace goes on."""
    rows = []
    for (name,), own in runs.filter(c("account").is_in(list(budgets)), c("hours") > 0).group_by("account"):
        ends = (_run_out(own, c(when), scope, budgets[name]) for when in ("current", "proposed"))
        rows.append((name, budgets[name], *ends))
    schema = {"name": pl.String(), "budget_su": pl.Float64(), "current_runs_out": TIME, "proposed_runs_out": TIME}
    return pl.DataFrame(rows, schema, orient="row")


def _run_out(runs: pl.DataFrame, billing: pl.Expr, scope: Scope, budget_su: float) -> datetime | None:
    if not (scope.period and (spent_su := total_su(runs, billing))):
        return None
    begin, end = scope.period
    if spent_su < budget_su:
        left_s = (budget_su / spent_su - 1) * sum(until - since for since, until in scope.covers)
        return datetime.fromtimestamp(round(end + left_s), UTC) if left_s < _FARTHEST_S else None
    pace = billing * c("charged_hours") / (c("stopped").clip(begin, end) - c("began").clip(begin, end))
    # Steps rounds its levels, so they are scaled up to hourly amounts.
    steps = Steps.of(runs, c("began").clip(begin, end), c("stopped").clip(begin, end), pace * HOUR)
    spent = np.append(0, np.cumsum(steps.levels[:-1] * np.diff(steps.times))) / HOUR
    return datetime.fromtimestamp(round(np.interp(budget_su - 1e-9, spent, steps.times)), UTC)
