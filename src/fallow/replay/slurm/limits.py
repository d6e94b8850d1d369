"""Caps on what users, accounts and QOS run at once, as the engine's counters."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from fallow.replay.demands import distinct_rows
from fallow.replay.engine.slurm.inputs import Counters
from fallow.replay.slurm.associations import ROOT, Key, by_key, lineage
from fallow.slurm.site import JOBS, Association, Caps, Partition, Site

TRES_COLUMNS = {"cpu": "cpus", "mem": "mem_mib", "node": "nodes", "gres/gpu": "gpus"}
TRES_NAMES = {column: name for name, column in TRES_COLUMNS.items()}
_CAPS = pl.Schema(
    {"kind": pl.Int64(), "counter": pl.String(), "cap": pl.Int64(), "amount": pl.Int64(), "tested": pl.Boolean()}
)


def site_caps(jobs: pl.DataFrame, site: Site) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The jobs with their `kind`, and a row for each cap that applies to each kind."""
    capped = site.enforces_limits and (
        any(qos.total or qos.per_user or qos.per_account for qos in site.qos.values())
        or any(found.total or found.max_jobs is not None for found in site.associations)
    )
    texts = ["user", "account", "partition", "qos", "gpu_type"] if capped else ["user", "qos"]
    numbers = ["size", "mig_slices", *TRES_COLUMNS.values()] if capped else ["size"]
    kinds, kind = distinct_rows(jobs.select(pl.col(texts).fill_null(""), pl.col(numbers).fill_null(0)))
    known = by_key(site)
    rows = [
        (number, counter, cap, amount, resource != JOBS)
        for number, job in enumerate(kinds.iter_rows(named=True) if capped else ())
        for counter, resource, cap in _applying(job, site, known)
        # If a job ran despite a cap of 0, the cap was set later.
        if cap and (amount := _amount(job, resource))
    ]
    return jobs.with_columns(kind=kind), pl.DataFrame(rows, _CAPS, orient="row")


def user_caps(jobs: pl.DataFrame, caps: Mapping[str, int] | int) -> pl.DataFrame:
    """Rows like those of `site_caps` that cap a user's total `size`: by user, or one cap for all in every QOS."""
    in_qos = isinstance(caps, int)
    cap = pl.lit(caps) if isinstance(caps, int) else pl.col("user").replace_strict(caps, default=None)
    kinds = jobs.select("kind", "user", "qos", "size").unique("kind").filter(pl.col("size") > 0)
    # Shards are parts of a GPU, so sizes count in hundredths. A cap on GPUs in Slurm does not count them.
    return kinds.select(
        "kind",
        counter=pl.format("in {} {}", pl.col("qos").fill_null(""), "user") if in_qos else "of " + pl.col("user"),
        cap=cap.cast(pl.Int64) * 100,
        amount=((pl.col("size").floor() if in_qos else pl.col("size")) * 100).round().cast(pl.Int64),
        tested=pl.lit(in_qos),
    ).drop_nulls()


def as_counters(jobs: pl.DataFrame, caps: pl.DataFrame) -> Counters:
    """The caps as the engine's arrays. A job that is larger than its cap did run, so it takes the whole cap."""
    caps = caps.with_columns(pl.col("counter").rank("dense") - 1).sort("kind", "counter")
    counters = caps.unique("counter").sort("counter")
    kind = jobs["kind"].to_numpy().astype(np.int32)
    return Counters(
        cap=counters["cap"].to_numpy(),
        tested=counters["tested"].to_numpy().astype(np.uint8),
        kind=kind,
        offset=np.searchsorted(caps["kind"].to_numpy(), np.arange(kind.max() + 2)).astype(np.int32),
        counter=caps["counter"].to_numpy().astype(np.int32),
        amount=np.minimum(caps["amount"].to_numpy(), caps["cap"].to_numpy()),
    )


def _applying(job: Mapping[str, Any], site: Site, known: Mapping[Key, Association]) -> Iterator[tuple[str, str, int]]:
    """Yield (counter, resource, cap). The first cap of a sort wins: partition's QOS, job's QOS, then associations."""
    own = job["qos"].lower()
    names = [site.partitions.get(job["partition"].split(",")[0], Partition()).qos, own]
    settled: set[tuple[str, str]] = set()

    def unsettled(sort: str, owner: object, caps: Caps) -> list[tuple[str, str, int]]:
        return [(repr((sort, owner, name)), name, cap) for name, cap in caps.items() if (sort, name) not in settled]

    for name in reversed(names) if own in site.qos and site.qos[own].over_partition else names:
        if qos := site.qos.get(name or ""):
            sorts = {"total": qos.total, "user": qos.per_user, "account": qos.per_account}
            for sort, caps in sorts.items():
                yield from unsettled(sort, (name, job.get(sort)), caps)
                settled |= {(sort, resource) for resource in caps}
    line = list(lineage(known, job["account"] or ROOT, job["user"]))
    for found in line:
        yield from unsettled("total", ("association", found.account, found.user), found.total)
    if (most := next((found.max_jobs for found in line if found.max_jobs is not None), None)) is not None:
        yield from unsettled("user", ("association", job["account"], job["user"]), {JOBS: most})


def _amount(job: Mapping[str, Any], resource: str) -> int:
    if resource == JOBS:
        return 1
    name, _, gpu_type = resource.partition(":")
    amount: int = job[TRES_COLUMNS[name]] + (job["mig_slices"] if name == "gres/gpu" else 0)
    return amount if not gpu_type or gpu_type in job["gpu_type"].split(",") else 0
