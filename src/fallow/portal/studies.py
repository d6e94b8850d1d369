"""What the workers do: study one run, read its samples, and show a result. They get only what a query has allowed."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from fallow.analysis.job.profile import MOST_GPUS_SHOWN
from fallow.analysis.job.study import JobStudy, timeline_of
from fallow.analysis.job.trace import close_up, longest_close_up_ms
from fallow.analysis.samples.matching import same_node
from fallow.analysis.samples.measured import Measured
from fallow.api.job import study_chosen
from fallow.api.measurements import measured_runs, unreadable
from fallow.ingest.inputs import Inputs
from fallow.model.cluster import Cluster
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.jobs.table import conform
from fallow.model.notices import Notice
from fallow.model.samples.usage import SERIES
from fallow.model.units import format_duration
from fallow.portal.index.records import Rows
from fallow.portal.viewers import Viewer
from fallow.report.job.study import job_page
from fallow.store.damage import on_damage
from fallow.store.measurements import measured_nodes
from fallow.store.raw import RawSamples, SpanMs

T = TypeVar("T")
STEPS = 1400
_IS_IT = pl.col("record") == 0
c = pl.col


@dataclass(frozen=True)
class Run:
    """`rows` has the run alone, and `history` has the other jobs that its verdicts need."""

    viewer: Viewer
    rows: Rows
    history: History
    cluster: Cluster | None
    models: pl.DataFrame

    def measured(self) -> tuple[History, Measured]:
        """Reads only the files of the run's own nodes, and only the rows of its id."""
        own = self.rows.records()
        others = self.history.jobs.join(own, on=["job_id", "start"], how="anti")
        history = replace(self.history, jobs=pl.concat([own, others]))
        seen = {node for store in history.stores for node in measured_nodes(store)}
        nodes = [node for node in seen if same_node(node, own["node_list"][0]) is not False]
        ids = pl.concat([own["job_id"], own["job_id_raw"]]).drop_nulls().implode()
        found = measured_runs(history, history.jobs, own, c("job_id").is_in(ids) | c("job_id_raw").is_in(ids), nodes)
        return history, replace(found, models=pl.concat([found.models, self.models]))


def show_study(run: Run, view: Callable[[JobStudy], T], longest_read_s: float) -> T:
    notices, inputs = list[Notice](), Inputs.of()
    with on_damage(notices.append):
        try:
            study = study_chosen(inputs, *run.measured(), _IS_IT, run.cluster, longest_read_s)
        except InputError as error:
            notices.append(unreadable(error))
            bare = replace(run, history=replace(run.history, stores=()))
            study = study_chosen(inputs, *bare.measured(), _IS_IT, run.cluster, longest_read_s)
    # Minutes stand in because no sample was read, and not because they have expired.
    trace = study.trace if longest_read_s else replace(study.trace, has_expired=False)
    return view(replace(study, trace=trace, notices=(*run.viewer.redacted(notices), *study.notices)))


def read_samples(run: Run, window: SpanMs, uuids: Sequence[str]) -> dict[str, Any]:
    """The window counts from the run's start. docs/output.md describes the fields."""
    history, measured = run.measured()
    own, start = measured.only(_IS_IT), history.jobs["start"][0]
    held = own.usage.drop_nulls("gpu_uuid").filter(c("gpu_uuid").is_in(uuids) if uuids else True)
    gpus = held.sort("node", "gpu_index").select("node", "gpu_uuid").unique(maintain_order=True).rows()
    if len(gpus) > MOST_GPUS_SHOWN:
        raise InputError(f"ask for at most {MOST_GPUS_SHOWN} of the job's {len(gpus)} GPUs, each by its UUID in `gpu`.")
    if window[1] - window[0] > (longest_ms := longest_close_up_ms(gpus)):
        raise InputError(f"ask for at most {format_duration(longest_ms / 1000)} of this job's samples at a time.")
    start_ms = round(start.timestamp() * 1000) if start else 0
    timeline = timeline_of(history, own, (start_ms + window[0], start_ms + window[1]))
    sample_ms, step_ms, buckets = close_up(gpus, timeline, RawSamples(history.stores), start_ms, window, STEPS)
    first, last = buckets.select(pl.min("at"), last=pl.max("at")).row(0) if buckets.height else (0, -1)
    steps, found = pl.DataFrame({"at": range(first, last + 1)}, {"at": pl.Int64}), []
    for nth, (node, uuid) in enumerate(gpus if buckets.height else ()):
        rows = steps.join(buckets.filter(gpu=nth), on="at", how="left", maintain_order="left")
        values = rows.select(pl.exclude("at", "gpu").cast(pl.Float64).round(1))
        series = {
            name: {which: values[f"{name} {which}"].to_list() for which in ("least", "mean", "most")}
            for name in SERIES
            if values[f"{name} mean"].count()
        }
        found.append({"node": node, "gpu_uuid": uuid, "series": series})
    return {
        "since_ms": first * step_ms,
        "step_ms": step_ms,
        "steps": steps.height,
        "sample_ms": sample_ms,
        "gpus": found,
    }


def show_table(rows: Rows, view: Callable[[pl.DataFrame], T]) -> T:
    return view(rows.table())


def show_result(path: Path, view: Callable[[Any], T]) -> T:
    return view(pickle.loads(path.read_bytes()))


def warm_up() -> None:
    """Loads the libraries and compiles the templates, so that the first visitor does not wait for that."""
    history = History(conform(pl.DataFrame({"job_id": ["1"]})))
    job_page(study_chosen(Inputs.of(), history, measured_runs(history, history.jobs, history.jobs), _IS_IT, None, 0))
