"""Summing runs by whose they were and when, a month at a time, and comparing each group with the period before."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import polars as pl

from fallow.analysis.cluster.pools import CPU_POOL, with_pools
from fallow.analysis.usage.periods import Periods
from fallow.analysis.usage.runs import AMOUNTS, Edges
from fallow.model.cluster import Cluster
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.history import History
from fallow.model.jobs.runs import with_reruns
from fallow.model.jobs.table import ARRIVAL, BEGAN, STOPPED, SUBMITTED, UNFINISHED, WAIT
from fallow.model.options import UsageKey
from fallow.model.samples.usage import total
from fallow.model.timeline import ALWAYS
from fallow.model.units import DAY

c = pl.col
KEYS = ("user", "account", "partition", "qos", "gpu_type")
COMPARED = ("gpu_hours", "cpu_hours", "wasted_gpu_hours", "lost_gpu_hours", "mean_wait_s", "energy_kwh", "billing_su")
WORST_JOBS = 5
SUMS = (pl.sum("jobs", "wait_s", "waits"), *(total(c(name)) for name in AMOUNTS))
# Figures that cover only some of the hours. They are compared if they cover nearly the same share in both periods.
_MEASURED_IN, _ALIKE = {"wasted_gpu_hours": "measured_gpu_hours", "energy_kwh": "metered_gpu_hours"}, 0.9
ENTERED = pl.coalesce(SUBMITTED, BEGAN)
LEFT = pl.when(UNFINISHED).then(ALWAYS[1]).otherwise(pl.max_horizontal(c("end").dt.epoch("s"), STOPPED, ENTERED))
# What a job could have given back: what it wasted, or if that was not measured, what it lost by failing.
_AT_STAKE = pl.coalesce("wasted_gpu_hours", "lost_gpu_hours")


@dataclass(frozen=True)
class JobBatch:
    """Some jobs, and those of other clusters in the same store. Later batches have none submitted before `until`."""

    jobs: pl.DataFrame
    others: pl.DataFrame | None
    until: int


@dataclass(frozen=True)
class Totals:
    """`rows` has the sums for each user, account, partition, QOS, GPU type, `month` and period, by `is_current`.

    `worst_jobs` has each account's runs with most at stake in the current period, and `span` is that period, from the
    first job to the last where it is open.
    """

    rows: pl.DataFrame
    worst_jobs: pl.DataFrame
    span: Span | None


# Adds the AMOUNTS in a span to some jobs, given other clusters' jobs.
Measure = Callable[[pl.DataFrame, pl.DataFrame | None, Span], pl.DataFrame]


def sum_usage(
    batches: Iterable[JobBatch], periods: Periods, chosen: pl.Expr, measure: Measure, cluster: Cluster | None
) -> Totals:
    """Memory holds only the jobs that wait or run in one month."""
    rows, worst, period_starts = [], [], {True: periods.current[0], False: (periods.previous or ALWAYS)[0]}
    edges: list[int] = []
    # A window without jobs gives the tables their columns.
    nothing = (0, 1), "", with_reruns(History().jobs), None
    for span, month, jobs, others in chain([nothing], _months(iter(batches), periods)):
        is_current = span[0] >= periods.current[0]
        if jobs.height:
            edges += jobs.select(first=ENTERED.min(), last=pl.max_horizontal(ENTERED, STOPPED).max()).row(0)
        runs = counted_within(measure(jobs, others, span).filter(chosen), span, cluster)
        # A job counts once in a period: where it arrives, or at the start if it was there already.
        runs = runs.with_columns(jobs=c("jobs") | (c("carried") & (span[0] == period_starts[is_current])))
        runs = runs.filter(c("jobs") | c("waits") | ((span[1] > BEGAN) & (span[0] < STOPPED)))
        rows.append(runs.group_by(KEYS).agg(SUMS).with_columns(month=pl.lit(month), is_current=is_current))
        candidates = runs.filter(_AT_STAKE > 0, is_current).sort(_AT_STAKE, descending=True, maintain_order=True)
        # A run that crosses months may be among the worst only in all.
        crosses = (span[0] > BEGAN) | (span[1] < STOPPED)
        kept = candidates.filter(crosses | (pl.int_range(pl.len()).over("account") < WORST_JOBS))
        worst.append(kept.select("account", "job_id", "user", "state", "start", *AMOUNTS))
    runs = (
        pl.concat(worst).group_by("account", "job_id", "user", "state", "start").agg(total(c(name)) for name in AMOUNTS)
    )
    runs = runs.sort(_AT_STAKE, "job_id", descending=[True, False])
    return Totals(pl.concat(rows), runs, periods.closed((min(edges), max(edges)) if edges else None))


def counted_within(runs: pl.DataFrame, span: Edges, cluster: Cluster | None) -> pl.DataFrame:
    """Adds `jobs` for one that arrives in the span, `carried` for one that was there already, and its wait."""
    wait_s = pl.when(ARRIVAL.is_between(span[0], span[1], "left")).then(WAIT)
    return _with_gpu_type(runs, cluster).with_columns(
        jobs=ENTERED.is_between(span[0], span[1], "left") & ~c("is_rerun"),
        carried=ENTERED.lt(span[0]) & LEFT.gt(span[0]),
        wait_s=wait_s,
        waits=wait_s.is_not_null(),
    )


def _months(
    batches: Iterator[JobBatch], periods: Periods
) -> Iterator[tuple[Span, str, pl.DataFrame, pl.DataFrame | None]]:
    """Each window of the periods, with the jobs that were there in it."""
    begin = (periods.previous or periods.current)[0]
    held = JobBatch(with_reruns(History().jobs), None, ALWAYS[0])
    # Runs are kept for a day after their end, because one that is still to come may be a rerun.
    while held.jobs.is_empty() and (batch := next(batches, None)):
        held = _joined(held, batch, begin - DAY)
    if (first := held.jobs.select(ENTERED.min()).item()) is None:
        return
    for span, month in periods.windows(first):
        while held.until < span[1] and (batch := next(batches, None)):
            held = _joined(held, batch, span[0] - DAY)
        if (jobs := held.jobs.filter(span[1] > ENTERED, span[0] <= LEFT)).height:
            yield span, month, jobs, held.others
        if (
            held.until == ALWAYS[1]
            and not held.jobs.select((pl.max_horizontal(STOPPED, BEGAN, ENTERED) >= span[1]).any()).item()
        ):
            return


def _joined(held: JobBatch, batch: JobBatch, since: int) -> JobBatch:
    """The held jobs that were still there at `since`, and the next batch."""
    jobs, others = held.jobs.filter(since <= LEFT), batch.others
    jobs = pl.concat([jobs.rename({"is_rerun": "known"}).drop("was_rerun"), batch.jobs], how="diagonal")
    jobs = with_reruns(jobs).with_columns(is_rerun=pl.coalesce("known", "is_rerun")).drop("known").filter(since <= LEFT)
    if others is not None and held.others is not None:
        others = pl.concat([held.others.filter((c("end").dt.epoch("s") >= since).fill_null(True)), others])
    return JobBatch(jobs, others, batch.until)


def _with_gpu_type(runs: pl.DataFrame, cluster: Cluster | None) -> pl.DataFrame:
    """Fills in the type of GPU from where a job ran, or else from its samples."""
    on_nodes = with_pools(runs, cluster)["side"] if cluster and cluster.total("gpus") else None
    placed = pl.lit(on_nodes, pl.String).replace({CPU_POOL: None, "": None})
    has_gpus = pl.sum_horizontal("gpus", "mig_slices", "shards") > 0
    return runs.with_columns(gpu_type=pl.when(has_gpus).then(pl.coalesce("gpu_type", placed, "gpu_model")))


def usage_table(rows: pl.DataFrame, key: UsageKey | None, periods: Periods) -> pl.DataFrame:
    """A row for each value of `key`, or one for all, with the figures of the period before and the changes."""
    rows = rows.with_columns(name=c(key) if key else pl.lit("all"))
    now, before = figures_by_name(rows.filter("is_current")), figures_by_name(rows.filter(~c("is_current")))
    is_known = pl.lit(periods.previous is not None and periods.is_whole(periods.previous))
    is_whole = pl.lit(periods.is_whole(periods.current))
    if key == "month":
        now, before = _months_before(now, figures_by_name(rows), periods)
        is_known, is_whole = c("is_known"), c("is_whole")
    shares = {name: c(hours) / c("gpu_hours") for name, hours in _MEASURED_IN.items()}
    earlier_shares = (share.alias(f"share of {name}") for name, share in shares.items())
    before = before.select("name", c(*COMPARED, "wasted_pct").name.prefix("previous_"), *earlier_shares, was_there=True)
    table = now.join(before, on="name", how="left", nulls_equal=True)
    for name in (*COMPARED, "wasted_pct"):
        is_total, previous = name not in ("mean_wait_s", "wasted_pct"), c(f"previous_{name}")
        # A total of a part of a period says nothing. A group that was not there had none.
        if is_total:
            none = pl.when(c("was_there").is_null(), c(name).is_not_null(), name not in _MEASURED_IN).then(0.0)
            table = table.with_columns(pl.when(is_known).then(pl.coalesce(previous, none)).alias(f"previous_{name}"))
        if name in COMPARED:
            # Measuring more of the hours is no rise in waste.
            is_alike = (shares[name] / c(f"share of {name}")).is_between(_ALIKE, 1 / _ALIKE) if name in shares else True
            change = pl.when(previous > 0, is_whole | (not is_total), is_alike).then(100 * (c(name) / previous - 1))
            table = table.with_columns(change.alias(change_column(name)))
    table = table.drop(pl.selectors.starts_with("share of"), "was_there", "is_known", "is_whole", strict=False)
    if key == "month":
        return table.sort("name")
    order = "wasted_gpu_hours", "lost_gpu_hours", "gpu_hours", "idle_core_hours", "cpu_hours"
    table = table.sort("name", nulls_last=True)
    return table.sort(c(order).fill_null(0).round(6), descending=True, maintain_order=True)


def change_column(name: str) -> str:
    return f"{name.removesuffix('_s').removesuffix('_kwh').removesuffix('_su')}_change_pct"


def figures_by_name(rows: pl.DataFrame) -> pl.DataFrame:
    # Sorted before each sum, so that its last digit is the same on every run.
    sums = rows.group_by("name").agg(
        pl.sum("jobs").cast(pl.Int64),
        *(total(c(name).sort()) for name in AMOUNTS),
        mean_wait_s=(pl.sum("wait_s") / pl.sum("waits")).fill_nan(None),
    )
    return sums.with_columns(wasted_pct=(100 * c("wasted_gpu_hours") / c("measured_gpu_hours")).fill_nan(None))


def _months_before(now: pl.DataFrame, every: pl.DataFrame, periods: Periods) -> tuple[pl.DataFrame, pl.DataFrame]:
    """`now` with which of its months, and of those before them, are whole; and `every` month under the next's name."""
    read = (periods.previous or periods.current)[0], periods.current[1]
    marks = [
        (
            periods.is_whole(periods.month(name)[0], periods.current),
            periods.is_whole(periods.month(name, back=1)[0], read),
        )
        for name in now["name"]
    ]
    now = now.hstack(pl.DataFrame(marks, {"is_whole": pl.Boolean, "is_known": pl.Boolean}, orient="row"))
    following = pl.Series([periods.month(name, back=-1)[1] for name in every["name"]], dtype=pl.String)
    return now, every.with_columns(name=following)
