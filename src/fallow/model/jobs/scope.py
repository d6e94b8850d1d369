"""The part of a history that a study is about."""

from dataclasses import dataclass

import polars as pl

from fallow.model.cluster import Cluster, Resource
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.history import Trait
from fallow.model.notices import Notice


@dataclass(frozen=True)
class Scope:
    """The jobs, cluster and period of a study. `jobs` has every job that competed for the cluster.

    Its boolean columns: `selected` (results are about this job), `counted` (selected, and arrived in the period asked
    for) and `never_fits` (never ran, and is too large to). Use is measured inside `covers`, whose start was asked for
    if `opening_is_known`, and is otherwise estimated.
    With `knows_outages`, Slurm was asked for down time, so an empty `outages` means that there was none.
    """

    jobs: pl.DataFrame
    outages: pl.DataFrame
    knows_outages: bool
    cluster: Cluster | None
    resource: Resource
    covers: tuple[Span, ...]
    opening_is_known: bool
    traits: frozenset[Trait]
    notices: tuple[Notice, ...]
    only_partitions: tuple[str, ...] = ()

    @property
    def period(self) -> Span | None:
        return (self.covers[0][0], self.covers[-1][1]) if self.covers else None

    @property
    def capacity(self) -> int | None:
        return self.cluster.total(self.resource) if self.cluster else None

    @property
    def size(self) -> pl.Expr:
        return size_in(self.resource, self.cluster)


def size_in(resource: Resource, cluster: Cluster | None) -> pl.Expr:
    """How much of the resource a job holds. Shards count as parts of a GPU where the cluster says how many make one."""
    if resource == "jobs":
        return pl.repeat(1.0, pl.len())
    size = pl.col(resource).cast(pl.Float64)
    if resource == "gpus" and cluster and cluster.shards_per_gpu:
        size += pl.col("shards").fill_null(0) / cluster.shards_per_gpu
    return size
