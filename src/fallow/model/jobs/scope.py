"""The part of a history that a study is about."""

from dataclasses import dataclass

import polars as pl

from fallow.model.cluster import Cluster, Node, Resource
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.history import Trait
from fallow.model.jobs.table import MIG_GPUS
from fallow.model.notices import Notice
from fallow.model.reservation import Reservation
from fallow.model.timeline import Timeline


@dataclass(frozen=True)
class Scope:
    """The jobs, cluster and period of a study. `jobs` has every job that competed for the cluster.

    Its boolean columns: `selected` (results are about this job), `counted` (selected, and arrived in the period asked
    for), `never_fits` (never ran, and is too large to), and those of `with_reruns`. Use is measured inside `covers`,
    whose start was asked for if `opening_is_known`, and is otherwise estimated.
    `cluster` is the hardware as the period ends, and each of `earlier_clusters` held up to its time.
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
    earlier_clusters: tuple[tuple[int, Cluster], ...] = ()
    reservations: tuple[Reservation, ...] = ()

    @property
    def eras(self) -> list[tuple[int, int, Cluster]]:
        """The start, end and hardware of each part of the period."""
        if not (self.cluster and self.period):
            return []
        return list(Timeline(self.cluster, self.earlier_clusters).eras(self.period))

    @property
    def retired_nodes(self) -> tuple[Node, ...]:
        """The nodes that the cluster had in the period, but not at its end."""
        kept = {node.name for node in self.cluster.nodes} if self.cluster else set()
        earlier = {node.name: node for *_, cluster in self.eras for node in cluster.nodes if node.name not in kept}
        return tuple(earlier.values()) if kept else ()

    @property
    def period(self) -> Span | None:
        return (self.covers[0][0], self.covers[-1][1]) if self.covers else None

    @property
    def capacity(self) -> float | None:
        return self.cluster.total(self.resource) if self.cluster else None

    @property
    def size(self) -> pl.Expr:
        return size_in(self.resource, self.cluster)


def size_in(resource: Resource, cluster: Cluster | None) -> pl.Expr:
    """How much of the resource a job holds. MIG slices are parts of a GPU, as are shards on a cluster that has them."""
    if resource == "jobs":
        return pl.repeat(1.0, pl.len())
    size = pl.col(resource).cast(pl.Float64)
    if resource == "gpus":
        size += MIG_GPUS.fill_null(0)
    if resource == "gpus" and cluster and cluster.shards_per_gpu:
        size += pl.col("shards").fill_null(0) / cluster.shards_per_gpu
    return size
