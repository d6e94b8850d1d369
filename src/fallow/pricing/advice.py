"""Everything that `fallow price` says, as data. docs/output.md describes the fields."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import polars as pl

from fallow.analysis.cluster.pools import PoolUse
from fallow.model.jobs.history import Trait
from fallow.model.notices import Notice
from fallow.pricing.audit import Flaw
from fallow.pricing.bills import Bills
from fallow.pricing.first import FirstRate
from fallow.pricing.forecast import Forecast
from fallow.pricing.steering import Step
from fallow.slurm.billing import Mode

ChosenBy = Literal["first_rate", "step"]


@dataclass(frozen=True)
class Rate:
    gpu_type: str
    su_per_gpu_hour: float | None
    current_su_per_gpu_hour: float | None
    chosen_by: ChosenBy | None
    su_per_shard_hour: float | None
    su_per_mig_slice_hour: float | None
    first_rate: FirstRate | None
    step: Step | None
    floor_su: float
    ceiling_su: float
    is_first_rate_refused: bool = False


@dataclass(frozen=True)
class PartitionWeights:
    partition: str
    current_weights: str | None
    current_from: str
    proposed_weights: str

    @property
    def line(self) -> str:
        return f'PartitionName={self.partition or "DEFAULT"} TRESBillingWeights="{self.proposed_weights}"'


@dataclass(frozen=True)
class Neutral:
    """The revenue-neutral variant: the proposed charges times `factor` add up to today's total."""

    factor: float
    is_applied: bool


@dataclass(frozen=True)
class Pricing:
    """The first of `rates` is that of the most common GPU. `history` has a row for each pool in each earlier period."""

    su_per_gpu_hour: float | None
    rates: tuple[Rate, ...]
    mode: Mode
    partitions: tuple[PartitionWeights, ...] = ()
    lines: tuple[str, ...] = ()
    missing_tres: tuple[str, ...] = ()
    audit: tuple[Flaw, ...] = ()
    since: datetime | None = None
    until: datetime | None = None
    traits: frozenset[Trait] = frozenset()
    basis: str | None = None
    sides: tuple[PoolUse, ...] = ()
    bills: Bills | None = None
    revenue_neutral: Neutral | None = None
    outlook: Forecast | None = None
    history: pl.DataFrame | None = None
    notices: tuple[Notice, ...] = ()

    def pool(self, name: str) -> PoolUse | None:
        return next((pool for pool in self.sides if pool.name == name), None)
