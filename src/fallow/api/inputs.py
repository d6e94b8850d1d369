"""What every command does first: read its sources and settle its scope."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from fallow.analysis.gaps import missing_columns
from fallow.analysis.scoping import make_scope
from fallow.config import load_settings
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.sources import Source, load_history
from fallow.model.cluster import Resource
from fallow.model.errors import InputError
from fallow.model.history import History
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions
from fallow.model.scope import Scope
from fallow.model.units import time_zone
from fallow.replay.problem import never_fitting

# None stands for the configured store, or else live Slurm.
Sources = Source | Sequence[Source] | None


def as_list(sources: Sources) -> list[Source]:
    if sources is not None and not sources:
        raise InputError("the list of sources is empty.")
    return [sources] if isinstance(sources, str | Path) else list(sources or ())


def current(now: datetime | None) -> datetime:
    return now or datetime.now(UTC)


def read_history(sources: Sources, reading: ReadOptions | None, where: Filter, now: datetime | None) -> History:
    """For commands that study jobs."""
    history = read_sources(sources, reading, where, now)
    if history.recordings:
        raise InputError(
            "a source holds GPU samples, not jobs. Add it to a store with: fallow import SOURCE --store DIR"
        )
    return history


def read_sources(sources: Sources, reading: ReadOptions | None, where: Filter, now: datetime | None) -> History:
    return load_history(as_list(sources), with_settings(reading), where, now=current(now))


def with_settings(reading: ReadOptions | None) -> ReadOptions:
    reading = reading or ReadOptions()
    reading = replace(reading, timezone=reading.timezone or load_settings().timezone)
    if reading.timezone:
        time_zone(reading.timezone)
    return reading


def warn(notice: Notice) -> None:
    """Where a function returns a frame, which cannot carry notices."""
    if notice.level == "warning":
        warnings.warn(str(notice), stacklevel=3)


def scope_of(
    history: History, cluster: ClusterOptions | None, where: Filter, resource: Resource | None = None
) -> Scope:
    """The scope, with every notice so far."""
    scope = make_scope(history, stated_cluster(cluster or ClusterOptions(), history), where, resource)
    never_fits, too_large = never_fitting(scope.jobs, scope.cluster)
    notices = (*history.notices, *missing_columns(history.jobs), *scope.notices, *too_large)
    return replace(scope, jobs=scope.jobs.with_columns(never_fits=never_fits), notices=notices)
