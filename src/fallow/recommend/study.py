"""Everything that a report says, as data."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import polars as pl

from fallow.analysis.efficiency import Efficiency
from fallow.analysis.limits import Limits
from fallow.analysis.mpi import MpiWaits
from fallow.analysis.shares import Lost
from fallow.analysis.use import Use
from fallow.analysis.waits import Waits
from fallow.model.cluster import Resource
from fallow.model.history import Trait
from fallow.model.notices import Notice
from fallow.model.options import Filter
from fallow.recommend.delivery import Delivery
from fallow.recommend.verdict import Comparison

if TYPE_CHECKING:
    from fallow.pricing.advice import Pricing


@dataclass(frozen=True)
class Study:
    """A part is None if the log cannot support it; `notices` then says why. Hours are hours of `resource`.

    `other_use` is the use of CPUs beside that of GPUs, or the reverse. `covers` lists the stretches of time in which
    use is measured. A study that judges a past change has a `delivery` in place of a `comparison`.
    """

    sources: tuple[str, ...]
    filter: Filter
    traits: frozenset[Trait]
    covers: tuple[tuple[datetime, datetime], ...]
    jobs: int
    users: int | None
    resource: Resource
    cluster_origin: str | None
    use: Use | None
    other_use: Use | None
    waits: Waits | None
    limits: Limits | None
    by_outcome: pl.DataFrame
    lost: Lost | None
    by_user: pl.DataFrame | None
    by_account: pl.DataFrame | None
    efficiency: Efficiency | None
    comparison: Comparison | None
    delivery: Delivery | None
    notices: tuple[Notice, ...]
    pricing: "Pricing | None" = None
    mpi: MpiWaits | None = None

    @property
    def period(self) -> tuple[datetime, datetime] | None:
        return (self.covers[0][0], self.covers[-1][1]) if self.covers else None
