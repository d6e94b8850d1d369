"""What every command does first: read its sources and settle its scope."""

import warnings
from dataclasses import replace

import polars as pl

from fallow.analysis.cluster.missing_data import missing_columns
from fallow.analysis.cluster.scoping import make_scope
from fallow.ingest.choosing import only_one
from fallow.ingest.clusters import stated_timeline
from fallow.ingest.inputs import Inputs
from fallow.ingest.site import full_filter, stated_reservations
from fallow.ingest.sources import load_histories
from fallow.model.cluster import Resource
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.jobs.scope import Scope
from fallow.model.notices import Notice
from fallow.replay.workload import never_fitting


def read_history(inputs: Inputs, wanted: pl.Expr | None = None) -> History:
    """Reads one cluster's history. A store may leave out jobs that are not `wanted`."""
    return only_one(read_histories(inputs, wanted))


def read_histories(inputs: Inputs, wanted: pl.Expr | None = None) -> list[History]:
    """Reads the chosen cluster's history, or each cluster's, for a command that studies jobs."""
    histories = load_histories(inputs, wanted)
    if histories[0].recordings:
        raise InputError(
            "a source holds GPU samples, not jobs. Add it to a store with: fallow import SOURCE --store DIR"
        )
    return histories


def warn(notice: Notice) -> None:
    """Issues a warning notice as a Python warning, for functions that return a frame, which cannot carry notices."""
    if notice.level == "warning":
        warnings.warn(str(notice), stacklevel=3)


def scope_of(inputs: Inputs, history: History, resource: Resource | None = None) -> Scope:
    """The scope, with every notice so far."""
    scope = make_scope(history, stated_timeline(inputs, history), inputs.where, full_filter(inputs, history), resource)
    never_fits, too_large = never_fitting(scope.jobs, scope.cluster)
    notices = (*history.notices, *missing_columns(history.jobs), *scope.notices, *too_large)
    jobs = scope.jobs.with_columns(never_fits=never_fits)
    return replace(scope, jobs=jobs, notices=notices, reservations=stated_reservations(inputs, history))
