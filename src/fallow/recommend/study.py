"""Everything that a report says, as data."""

from dataclasses import dataclass
from datetime import datetime

import polars as pl

from fallow.analysis.limits import Limits
from fallow.analysis.use import Use
from fallow.analysis.waits import Waits
from fallow.model.cluster import Resource
from fallow.model.history import Trait
from fallow.model.notices import Notice
from fallow.recommend.verdict import Comparison


@dataclass(frozen=True)
class Study:
    """A part is None if the log cannot support it; `notices` then says why. Hours are hours of `resource`.

    `other_use` is the use of CPUs beside that of GPUs, or the reverse.
    """

    sources: tuple[str, ...]
    limited_to: tuple[str, ...]
    traits: frozenset[Trait]
    period: tuple[datetime, datetime] | None
    jobs: int
    users: int | None
    resource: Resource
    cluster_origin: str | None
    use: Use | None
    other_use: Use | None
    waits: Waits | None
    limits: Limits | None
    outcomes: pl.DataFrame
    by_user: pl.DataFrame | None
    by_account: pl.DataFrame | None
    comparison: Comparison | None
    notices: tuple[Notice, ...]
