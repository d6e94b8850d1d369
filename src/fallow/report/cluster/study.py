"""Everything that a report says, as data."""

from dataclasses import dataclass
from datetime import datetime

import polars as pl

from fallow.analysis.cluster.cores import Cores
from fallow.analysis.cluster.efficiency import Efficiency
from fallow.analysis.cluster.hours_by_owner import Lost
from fallow.analysis.cluster.preemption import Preemptible
from fallow.analysis.cluster.time_limits import Limits
from fallow.analysis.cluster.use import Use
from fallow.analysis.cluster.waits import Waits
from fallow.analysis.mpi.waits import MpiWaits
from fallow.model.cluster import Resource
from fallow.model.jobs.history import Trait
from fallow.model.notices import Notice
from fallow.model.options import Filter
from fallow.pricing.advice import Pricing
from fallow.recommend.comparison import Comparison
from fallow.recommend.evaluation.delivery import Delivery
from fallow.recommend.plan import Plan


@dataclass(frozen=True)
class Study:
    """A report's results. A part is None if the log cannot support it, and `notices` says why. Hours are of `resource`.

    `other_use` is the use of CPUs beside that of GPUs, or the reverse. `covers` lists the stretches of time in which
    use is measured. A study that judges a past change has a `delivery` in place of a `comparison`.
    """

    sources: tuple[str, ...]
    filter: Filter
    traits: frozenset[Trait]
    covers: tuple[tuple[datetime, datetime], ...]
    cluster_name: str | None
    jobs: int
    runs: int
    users: int | None
    resource: Resource
    cluster_origin: str | None
    use: Use | None
    other_use: Use | None
    by_gpu_type: pl.DataFrame | None
    by_partition: pl.DataFrame | None
    preemptible: Preemptible | None
    waits: Waits | None
    limits: Limits | None
    by_outcome: pl.DataFrame
    lost: Lost | None
    by_user: pl.DataFrame | None
    by_account: pl.DataFrame | None
    efficiency: Efficiency | None
    cores: Cores | None
    comparison: Comparison | None
    delivery: Delivery | None
    notices: tuple[Notice, ...]
    pricing: Pricing | None = None
    mpi: MpiWaits | None = None
    plan: Plan | None = None

    @property
    def period(self) -> tuple[datetime, datetime] | None:
        return (self.covers[0][0], self.covers[-1][1]) if self.covers else None

    @property
    def basis(self) -> str:
        """The label for figures that come straight from the log."""
        return "generated" if "generated" in self.traits else "simulated" if self.traits else "measured"

    @property
    def use_basis(self) -> str:
        assumed = self.cluster_origin == "inferred" or (self.use is not None and self.waits is None)
        return "assumed" if assumed else self.basis

    @property
    def is_of_group(self) -> bool:
        """Whether it is about some of the jobs that shared the hardware."""
        return bool(self.filter.users or self.filter.accounts or self.filter.qos)
