"""What a user can choose about a launch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fallow.model.errors import InputError

Strategy = Literal["adaptive", "sleep"]


@dataclass(frozen=True)
class MpiOptions:
    """`record` is a folder that keeps the ranks' files. `store` takes the summary, inside a Slurm job."""

    mpicc: str | None = None
    record: Path | None = None
    store: Path | None = None


@dataclass(frozen=True)
class ReclaimOptions:
    """`guest` runs once beside each rank; the lines of `tasks` are shared out. `spin_s` and `nap_s` are for `sleep`."""

    guest: str | None = None
    tasks: Path | str | None = None
    strategy: Strategy = "adaptive"
    budget_pct: float = 2
    spin_s: float = 50e-6
    nap_s: float = 100e-6
    logs: Path | None = None
    guest_memory_mib: int | None = None
    retry_failed: bool = False

    def __post_init__(self) -> None:
        problems = {
            "give --guest or --tasks, not both": self.guest is not None and self.tasks is not None,
            "--guest is empty. Give a command, or leave it out": self.guest is not None and not self.guest.strip(),
            "--retry-failed needs --tasks": self.retry_failed and self.tasks is None,
            "--strategy is adaptive or sleep": self.strategy not in ("adaptive", "sleep"),
            "--budget-pct is a percentage from 0.1 to 100, such as 2%": not 0.1 <= self.budget_pct <= 100,
            "--spin is a time of at most an hour": not (math.isfinite(self.spin_s) and 0 <= self.spin_s <= 3600),
            "--nap is a time from 1us to 1s": not 1e-6 <= self.nap_s <= 1,
            "--guest-memory must be at least 16M": self.guest_memory_mib is not None and self.guest_memory_mib < 16,
        }
        for problem, holds in problems.items():
            if holds:
                raise InputError(f"{problem}.")
