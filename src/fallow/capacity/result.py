"""Everything that `fallow capacity` says, as data. docs/output.md describes the fields."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import polars as pl

from fallow.analysis.cluster.demand import Trend
from fallow.config import Costs
from fallow.model.jobs.history import Trait
from fallow.model.notices import Notice
from fallow.recommend.evaluation.job_changes import JobChanges
from fallow.recommend.evaluation.support import Doubt
from fallow.replay.calibration.fit import Grade
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.sharing.effects import Effects

Verdict = Literal["buy", "enough", "unreachable", "unknown"]
Scarce = Literal["gpus", "cpus", "memory", "cpus_and_memory", "limits", "downtime"]
Obstacle = Literal["poor_fit", "too_large", "limits", "downtime", "scheduler", "bursts"]


@dataclass(frozen=True)
class Purchase:
    gpu_type: str
    gpus: int
    nodes: int
    by: datetime | None = None


@dataclass(frozen=True)
class Move:
    """The `source` type's jobs may also start on the `target`. `fit` says how it is known which fit its memory."""

    source: str
    target: str
    slowdown: float
    fit: Literal["all", "measured", "assumed"]
    target_memory_mib: float | None


@dataclass(frozen=True)
class FreeStep:
    """`job_changes` and `sharing` are what it costs users, in the later half of the log."""

    change: ChangeSet
    is_decision: bool
    job_changes: JobChanges
    sharing: Effects | None


@dataclass(frozen=True)
class Option:
    """One way to the target. Waits are of the type whose jobs wait longest, after the growth."""

    basis: Literal["simulated", "assumed"]
    purchases: tuple[Purchase, ...]
    meets_target: bool
    mean_wait_s: float | None
    wait_without_purchase_s: float | None
    is_queue_growing: bool
    price: float | None
    power_kw: float | None
    cost_a_year: float | None
    steps: tuple[FreeStep, ...] = ()
    moves: tuple[Move, ...] = ()
    moved_jobs: float | None = None
    added_run_s: float | None = None
    saves: bool | None = None


@dataclass(frozen=True)
class TypeAdvice:
    """`add_gpus` is None where an `obstacle` allows no number."""

    gpu_type: str
    gpus: int
    node_gpus: int
    used_pct: float | None
    mean_wait_s: float | None
    add_gpus: int | None = None
    add_gpus_range: tuple[int, int | None] | None = None
    replayed_mean_wait_s: float | None = None
    grade: Grade | None = None
    trend: Trend | None = None
    waits_for: Scarce | None = None
    relieved_mean_wait_s: float | None = None
    obstacle: Obstacle | None = None
    least_wait_s: float | None = None
    like: str | None = None
    speedup: float | None = None
    memory_mib: float | None = None
    replaced_by: str | None = None
    slowdown: float | None = None
    curve: pl.DataFrame | None = None


@dataclass(frozen=True)
class Capacity:
    """`by_gpu_type` and `schedule` are for the first of the `options`. With a `doubt` there are none."""

    verdict: Verdict
    target_wait_s: float
    growth_pct: float
    years: float
    load_pct: float
    since: datetime
    until: datetime
    traits: frozenset[Trait]
    basis: Literal["simulated", "assumed"]
    costs: Costs
    grade: Grade | None
    by_gpu_type: tuple[TypeAdvice, ...]
    schedule: tuple[Purchase, ...] = ()
    free_options: tuple[Option, ...] = ()
    options: tuple[Option, ...] = ()
    counts_power: bool = False
    doubt: Doubt | None = None
    remedies: tuple[str, ...] = ()
    notices: tuple[Notice, ...] = ()
