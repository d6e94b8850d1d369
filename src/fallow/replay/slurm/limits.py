"""Caps on what users, accounts and QOS run, as the engine's counters."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fallow.model.units import MINUTE
from fallow.replay.demands import distinct_rows
from fallow.replay.engine.slurm.inputs import Counters, Floats, Measure
from fallow.replay.slurm.associations import ROOT, Key, by_key, lineage
from fallow.replay.slurm.columns import TRES_COLUMNS
from fallow.slurm.site import JOBS, Association, Caps, Qos, Site

_ROWS = pl.Schema(
    {
        "kind": pl.Int64(),
        "counter": pl.String(),
        "amount": pl.Float64(),
        "measure": pl.UInt8(),
        "tested": pl.Boolean(),
        "decays": pl.Boolean(),
    }
)
_OWNER = ["user", "account", "partition", "qos"]


class _Cap(NamedTuple):
    counter: str
    limited: str
    resource: str
    most: int
    decays: bool


@dataclass(frozen=True)
class Limits:
    """`rows` say what a job of each kind adds to each counter. `caps` are by counter, for each configuration in turn.

    `spent` is what each had used when the period opened.
    """

    rows: pl.DataFrame
    caps: tuple[Mapping[str, float], ...]
    spent: Mapping[str, float]

    def plus(self, more: pl.DataFrame) -> "Limits":
        """With further rows, each of which has a `cap` that holds throughout."""
        caps = dict(more.select("counter", "cap").iter_rows())
        rows = pl.concat([self.rows, more.select(_ROWS.names()).cast(_ROWS)])
        return Limits(rows, tuple({**era, **caps} for era in self.caps), self.spent)


def site_limits(jobs: pl.DataFrame, sites: list[Site], usage: pl.DataFrame) -> tuple[pl.DataFrame, Limits, Limits]:
    """The jobs with their `kind` and `owner_kind`, and by those the limits on running and on gaining age."""
    known = [by_key(site) for site in sites]
    capped = any(map(_has_caps, sites))
    texts = [*_OWNER, "gpu_type"] if capped else ["user", "qos"]
    bills = capped and any("billing" in caps for site in sites for caps in _all_caps(site))
    numbers = ["size", "mig_slices", *(name for name in TRES_COLUMNS.values() if name != "billing" or bills)]
    kinds, kind = distinct_rows(
        jobs.select(
            pl.col(texts).fill_null(""),
            pl.col(numbers if capped else "size").fill_null(0),
            ran=pl.col("cancelled_s").is_null(),
        )
    )
    owners, owner_of_kind = distinct_rows(kinds.select(_OWNER if capped else "user"))
    running, accruing = dict[tuple[int, str], tuple[object, ...]](), dict[tuple[int, str], tuple[object, ...]]()
    caps, spent = list[dict[str, float]](), Counter[str]()
    for site, associations in zip(sites, known, strict=True):
        applying = [list(_applying(job, site, associations)) if capped else [] for job in owners.iter_rows(named=True)]
        caps.append(
            {cap.counter: cap.most * (MINUTE if "minutes" in cap.limited else 1) for own in applying for cap in own}
        )
        for number, own in enumerate(applying):
            accruing |= {(number, cap.counter): (1, 0, False, False) for cap in own if cap.limited == "accruing"}
        for number, job in enumerate(kinds.iter_rows(named=True) if capped else ()):
            factor = site.qos.get(job["qos"].lower(), Qos()).usage_factor
            for cap in applying[owner_of_kind[number]]:
                amount = _amount(job, cap.resource) * (factor if "minutes" in cap.limited else 1)
                # If a job ran despite a cap of 0, the cap was set later.
                if amount and cap.limited != "accruing" and (cap.most or not job["ran"]):
                    running[number, cap.counter] = amount, _measure(cap, site), cap.resource != JOBS, cap.decays
    for used in usage.with_columns(pl.col(pl.String).fill_null("")).iter_rows(named=True) if capped else ():
        for cap in _applying(used, sites[0], known[0]):
            name, _, gpu_type = cap.resource.partition(":")
            if cap.limited == "minutes" and gpu_type in ("", used["gpu_type"]):
                spent[cap.counter] += used[name]
    tables = (
        pl.DataFrame([(*key, *row) for key, row in rows.items()], _ROWS, orient="row") for rows in (running, accruing)
    )
    jobs = jobs.with_columns(kind=kind.astype(np.int32), owner_kind=owner_of_kind[kind].astype(np.int32))
    return jobs, Limits(next(tables), tuple(caps), spent), Limits(next(tables), tuple(caps), {})


def user_caps(jobs: pl.DataFrame, caps: Mapping[str, int] | int) -> pl.DataFrame:
    """Rows for `Limits.plus` that cap a user's total `size`: by user, or one cap for all in every QOS."""
    in_qos = isinstance(caps, int)
    cap = pl.lit(caps) if isinstance(caps, int) else pl.col("user").replace_strict(caps, default=None)
    kinds = jobs.select("kind", "user", "qos", "size").unique("kind").filter(pl.col("size") > 0)
    # Shards are parts of a GPU, so sizes count in hundredths. A cap on GPUs in Slurm does not count them.
    return kinds.select(
        "kind",
        counter=pl.format("in {} {}", pl.col("qos").fill_null(""), "user") if in_qos else "of " + pl.col("user"),
        cap=cap.cast(pl.Int64) * 100,
        amount=((pl.col("size").floor() if in_qos else pl.col("size")) * 100).round(),
        measure=pl.lit(int(Measure.AT_ONCE)),
        tested=pl.lit(in_qos),
        decays=False,
    ).drop_nulls()


def as_counters(limits: Limits, kind: pl.Series, ran: pl.Series) -> tuple[Counters, list[Floats], Floats]:
    """The engine's counters, each configuration's caps on them, and what they had spent."""
    rows = limits.rows.with_columns(number=pl.col("counter").rank("dense") - 1).sort("kind", "number")
    counters = rows.unique("number").sort("number")
    kinds = kind.to_numpy()
    has_run = np.zeros(kinds.max() + 1, np.uint8)
    has_run[kinds] = ran.to_numpy()
    found = Counters(
        **{name: counters[name].to_numpy().astype(np.uint8) for name in ("measure", "tested", "decays")},
        kind=kinds,
        ran=has_run,
        offset=np.searchsorted(rows["kind"].to_numpy(), np.arange(len(has_run) + 1)).astype(np.int32),
        counter=rows["number"].to_numpy().astype(np.int32),
        amount=rows["amount"].to_numpy(),
    )
    names = counters["counter"].to_list()
    caps = [np.array([era.get(name, math.inf) for name in names], np.float64) for era in limits.caps]
    return found, caps, np.array([limits.spent.get(name, 0) for name in names], np.float64)


def _all_caps(site: Site) -> Iterator[Caps]:
    for qos in site.qos.values():
        yield from (qos.total, qos.per_user, qos.per_account, *qos.more_caps.values())
    for found in site.associations:
        yield from (found.total, *found.more_caps.values(), {} if found.max_jobs is None else {JOBS: found.max_jobs})


def _has_caps(site: Site) -> bool:
    return site.enforces_limits and any(_all_caps(site))


def _measure(cap: _Cap, site: Site) -> Measure:
    if cap.limited != "minutes":
        return Measure.RUN_TIME if cap.limited == "run_minutes" else Measure.AT_ONCE
    is_safe = not {"safe", "all"}.isdisjoint(item.lower() for item in site.list_setting("AccountingStorageEnforce"))
    return Measure.SAFE_BUDGET if is_safe else Measure.BUDGET


def _applying(job: Mapping[str, Any], site: Site, known: Mapping[Key, Association]) -> Iterator[_Cap]:
    """The caps on a job's owner. The first cap of a sort wins: partition's QOS, job's QOS, then associations."""
    if not site.enforces_limits:
        return
    settled: set[tuple[str, str, str]] = set()
    # Slurm counts usage only under multifactor priority.
    unenforced = ["minutes"] * (site.is_complete and not site.scheduling.multifactor)
    unenforced += ["accruing"] * ("ACCRUE_ALWAYS" in site.scheduling.priority_flags)

    def unsettled(limited: str, scope: str, owner: object, caps: Caps, *, decays: bool = True) -> list[_Cap]:
        return [
            _Cap(repr((limited, scope, owner, name)), limited, name, cap, decays)
            for name, cap in caps.items()
            if (limited, scope, name) not in settled and limited not in unenforced
        ]

    for name, qos in site.qos_of(job["partition"].split(",")[0], job["qos"]):
        at_once = {"total": qos.total, "user": qos.per_user, "account": qos.per_account}
        sorts = [*((("at_once", scope), caps) for scope, caps in at_once.items()), *qos.more_caps.items()]
        for (limited, scope), caps in sorts:
            yield from unsettled(limited, scope, (name, job.get(scope)), caps, decays="nodecay" not in qos.flags)
            settled |= {(limited, scope, resource) for resource in caps}
    for found in lineage(known, job["account"] or ROOT, job["user"]):
        most_jobs = {} if found.max_jobs is None else {JOBS: found.max_jobs}
        sorts = [(("at_once", "total"), found.total), (("at_once", "user"), most_jobs), *found.more_caps.items()]
        for (limited, scope), caps in sorts:
            # A user inherits the nearest cap for one user, and is under the totals of all accounts above.
            owner = (job["account"], job["user"]) if scope == "user" else (found.account, found.user)
            yield from unsettled(limited, scope, ("association", *owner), caps)
            settled |= {(limited, scope, resource) for resource in caps if scope == "user"}


def _amount(job: Mapping[str, Any], resource: str) -> float:
    if resource == JOBS:
        return 1
    name, _, gpu_type = resource.partition(":")
    amount: float = job[TRES_COLUMNS[name]] + (job["mig_slices"] if name == "gres/gpu" else 0)
    return amount if not gpu_type or gpu_type in job["gpu_type"].split(",") else 0
