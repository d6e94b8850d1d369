"""The result of `fallow usage`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from fallow.analysis.usage.periods import Periods
from fallow.analysis.usage.totals import Totals
from fallow.model.jobs.history import Trait
from fallow.model.notices import Notice
from fallow.model.options import Filter, UsageKey


@dataclass(frozen=True)
class Usage:
    """`rows` has one for each group, with the columns in docs/output.md. The last three fields are for statements."""

    by: UsageKey
    rows: pl.DataFrame
    cluster_name: str | None
    since: datetime | None
    until: datetime | None
    filter: Filter
    traits: frozenset[Trait]
    notices: tuple[Notice, ...]
    totals: Totals = field(repr=False)
    periods: Periods = field(repr=False)
    parents: Mapping[str, str] = field(repr=False)
