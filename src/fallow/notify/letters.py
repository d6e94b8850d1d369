"""What is to be said to one user, before it is put into words."""

import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from fallow.config.notifying import Notifying
from fallow.notify.mail_log import FORMAT_VERSION, Entry, Kind, RunKey, Seen


@dataclass(frozen=True)
class Letter:
    """`values` are for the template of its kind."""

    kind: Kind
    user: str
    runs: tuple[RunKey, ...]
    values: dict[str, Any]
    gpu_hours: float | None = None
    idle_s: float | None = None
    cancel_after_s: float | None = None
    seen: tuple[Seen, ...] = ()

    @property
    def job_ids(self) -> tuple[str, ...]:
        return tuple(run.job_id for run in self.runs)

    def begun(self, kind: Kind, time: datetime, address: str | None = None) -> Entry:
        """The entry to add to the mail log before this letter is mailed or acted on."""
        facts = self.user, self.runs, address, self.idle_s, self.cancel_after_s, self.seen
        return Entry(FORMAT_VERSION, secrets.token_hex(8), kind, "begun", time, *facts)


# An array's number exempts all its tasks.
_EXEMPT_BY = {
    "users": [pl.col("user")],
    "accounts": [pl.col("account")],
    "partitions": [pl.col("partition")],
    "qos": [pl.col("qos")],
    "jobs": [pl.col("job_id"), pl.col("job_id_raw"), pl.col("job_id").str.extract("^([0-9]+)")],
}


def is_exempt(settings: Notifying) -> pl.Expr:
    return pl.any_horizontal(False, *_exemptions(settings).values())


def idle_exemptions(settings: Notifying, jobs: pl.DataFrame) -> list[str]:
    """The exemptions that match none of the jobs, and so may be misspelt."""
    return [name for name, matches in _exemptions(settings).items() if not jobs.select(matches.any()).item()]


def _exemptions(settings: Notifying) -> dict[str, pl.Expr]:
    return {
        f"exempt_{kind}: {name}": pl.any_horizontal(
            column.str.to_lowercase().eq_missing(str(name).strip().lower()) for column in columns
        )
        for kind, columns in _EXEMPT_BY.items()
        for name in getattr(settings, f"exempt_{kind}")
    }
