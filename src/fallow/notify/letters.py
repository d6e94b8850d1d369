"""What is to be said to one user, before it is put into words."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from fallow.config.notifying import Notifying
from fallow.notify.ledger import Kind


@dataclass(frozen=True)
class Letter:
    """`values` are for the template of its kind, and `runs` are the keys of the runs that it speaks of.

    A warning has, for each, how far its samples went.
    """

    kind: Kind
    user: str
    runs: tuple[str, ...]
    values: dict[str, Any]
    gpu_hours: float | None = None
    idle_s: float | None = None
    cancel_after_s: float | None = None
    seen_until: tuple[datetime, ...] = ()

    @property
    def job_ids(self) -> tuple[str, ...]:
        return tuple(run.rpartition("@")[0] for run in self.runs)


def is_exempt(settings: Notifying) -> pl.Expr:
    """An array's number exempts all its tasks."""
    lists = (
        (pl.col("user"), settings.exempt_users),
        (pl.col("account"), settings.exempt_accounts),
        (pl.col("partition"), settings.exempt_partitions),
        (pl.col("qos"), settings.exempt_qos),
        (pl.col("job_id"), settings.exempt_jobs),
        (pl.col("job_id_raw"), settings.exempt_jobs),
        (pl.col("job_id").str.extract("^([0-9]+)"), settings.exempt_jobs),
    )
    return pl.any_horizontal(False, *(value.is_in(names).fill_null(False) for value, names in lists if names))
