"""From a command's SOURCE arguments to one history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import polars as pl

from fallow.formats.collection import collected_history
from fallow.formats.detect import read_file
from fallow.formats.samples.dmon import DATED_COMMANDS
from fallow.formats.samples.gpu_log import GpuLog
from fallow.formats.text.files import can_reread
from fallow.ingest.choosing import by_cluster, chosen, only_one, split
from fallow.ingest.inputs import Inputs, Source
from fallow.ingest.live import ask_slurm
from fallow.ingest.prometheus import is_url, prometheus_history
from fallow.ingest.stores import stored_parts
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import estimate_coverage
from fallow.model.jobs.history import History
from fallow.model.options import ReadOptions
from fallow.model.samples.recording import Recording
from fallow.model.units import time_zone
from fallow.workers.pool import LOCAL, Check, WorkerPool, in_order


def load_history(inputs: Inputs, wanted: pl.Expr | None = None) -> History:
    """The history of one cluster: the chosen one, or the only one."""
    return only_one(load_histories(inputs, wanted))


def load_histories(inputs: Inputs, wanted: pl.Expr | None = None) -> list[History]:
    """Reads the sources, or else the configured store, or else live Slurm. A lone store may give only `wanted` jobs."""
    if store := lone_store(inputs):
        return histories_of(stored_parts(store, wanted), inputs)
    parts = [part for source in inputs.sources for part in _parts_of(source, inputs)]
    return histories_of(parts or split(_live_history(inputs)), inputs)


def lone_store(inputs: Inputs) -> Path | None:
    sources = inputs.sources
    if not sources and (store := inputs.settings.store):
        return Path(store)
    return Path(sources[0]) if len(sources) == 1 and not is_url(sources[0]) and Path(sources[0]).is_dir() else None


def histories_of(parts: Sequence[History], inputs: Inputs) -> list[History]:
    """The chosen cluster's history, or each one's."""
    return chosen(by_cluster(parts, inputs.where.cluster_name), inputs.where.cluster_name)


def load_for_import(inputs: Inputs, pool: WorkerPool) -> list[History]:
    """Reads the sources for an import. The pool reads the files, and samples stay on disk until they are stored."""
    if not inputs.sources:
        return histories_of(split(_live_history(inputs)), inputs)
    sources, options = inputs.sources, inputs.reading
    if pool is not LOCAL and not options.timezone:
        options = replace(options, default_zone=options.default_zone or time_zone(None).key)
    files = [(str(source), Path(source).absolute()) for source in dict.fromkeys(sources) if _is_file(source)]
    read = in_order(pool, _survey, (options, len(files) > 1 or pool is not LOCAL), files, "Reading files")
    known = {name: split(history) for (name, _), history in zip(files, read, strict=True)}
    parts = [part for source in inputs.sources for part in known.get(str(source)) or _parts_of(source, inputs)]
    return histories_of([_dated(part) for part in parts], inputs)


def _dated(history: History) -> History:
    if any(isinstance(found, GpuLog) and not found.is_dated for found in history.recordings):
        name = history.sources[0]
        raise InputError(
            f"{name} has no dates, so a store cannot place it. `fallow job {name}` reads it. "
            f"For a store, log with: {DATED_COMMANDS}"
        )
    return history


@dataclass(frozen=True)
class _LogOnDisk:
    """A GPU log, which is read a second time rather than kept."""

    path: Path
    name: str
    options: ReadOptions
    nodes: frozenset[str | None]

    def __iter__(self) -> Iterator[Recording]:
        return chain(*read_file(self.path, self.options, self.name).recordings)


def _is_file(source: Source) -> bool:
    return not is_url(source) and can_reread(source)


def _survey(settings: tuple[ReadOptions, bool], file: tuple[str, Path], _: Check) -> History:
    (options, forgets), (name, path) = settings, file
    if not path.exists():
        raise InputError(f"a worker cannot see {path}. Workers need the sources at the same paths as this machine.")
    history = _dated(_with_coverage(read_file(path, options, name)))
    kept = (
        _LogOnDisk(path, name, options, found.nodes) if forgets and isinstance(found, GpuLog) else found
        for found in history.recordings
    )
    return replace(history, recordings=tuple(kept))


def _live_history(inputs: Inputs) -> History:
    return collected_history(*ask_slurm(inputs.where, now=inputs.now()), "live Slurm")


def _parts_of(source: Source, inputs: Inputs) -> list[History]:
    if is_url(source):
        return [prometheus_history(str(source), inputs.where, now=inputs.now())]
    if Path(source).is_dir():
        return stored_parts(Path(source))
    return split(_with_coverage(read_file(source, inputs.reading)))


def _with_coverage(history: History) -> History:
    return history if history.covers else replace(history, estimated_covers=estimate_coverage(history.jobs))
