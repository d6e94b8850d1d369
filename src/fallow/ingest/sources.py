"""From a command's SOURCE arguments to one history."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import polars as pl

from fallow.formats.collection import collected_history
from fallow.formats.detect import read_file
from fallow.formats.samples.nvidia_smi import GpuLog
from fallow.formats.text.files import can_reread
from fallow.ingest.inputs import Inputs, Source
from fallow.ingest.live import ask_slurm
from fallow.ingest.prometheus import is_url, prometheus_history
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import estimate_coverage
from fallow.model.jobs.history import History, combine
from fallow.model.notices import Notice
from fallow.model.options import ReadOptions
from fallow.model.samples.recording import Recording
from fallow.model.units import time_zone
from fallow.store.damage import on_damage
from fallow.store.history import read_store
from fallow.workers.pool import LOCAL, Check, WorkerPool, in_order


def load_history(inputs: Inputs, wanted: pl.Expr | None = None) -> History:
    """Reads the sources, or else the configured store, or else live Slurm. A lone store may give only `wanted` jobs."""
    sources = inputs.sources
    if not sources and (store := inputs.settings.store):
        return _stored(Path(store), wanted)
    if len(sources) == 1 and not is_url(sources[0]) and Path(sources[0]).is_dir():
        return _stored(Path(sources[0]), wanted)
    return combine([_history_of(source, inputs) for source in sources]) if sources else live_history(inputs)


def load_for_import(inputs: Inputs, pool: WorkerPool) -> History:
    """Reads the sources for an import. The pool reads the files, and samples stay on disk until they are stored."""
    sources, options = inputs.sources, inputs.reading
    if pool is not LOCAL and not options.timezone:
        options = replace(options, default_zone=options.default_zone or time_zone(None).key)
    files = [(str(source), Path(source).absolute()) for source in dict.fromkeys(sources) if _is_file(source)]
    read = in_order(pool, _survey, (options, len(files) > 1 or pool is not LOCAL), files, "Reading files")
    known = {name: history for (name, _), history in zip(files, read, strict=True)}
    return combine([known.get(str(source)) or _history_of(source, inputs) for source in inputs.sources])


@dataclass(frozen=True)
class _LogOnDisk:
    """An nvidia-smi log, which is read a second time rather than kept."""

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
    history = _with_coverage(read_file(path, options, name))
    kept = (
        _LogOnDisk(path, name, options, found.nodes) if forgets and isinstance(found, GpuLog) else found
        for found in history.recordings
    )
    return replace(history, recordings=tuple(kept))


def live_history(inputs: Inputs) -> History:
    return collected_history(*ask_slurm(inputs.where, now=inputs.now()), "live Slurm")


def _history_of(source: Source, inputs: Inputs) -> History:
    if is_url(source):
        return prometheus_history(str(source), inputs.where, now=inputs.now())
    if Path(source).is_dir():
        return _stored(Path(source))
    return _with_coverage(read_file(source, inputs.reading))


def _stored(folder: Path, wanted: pl.Expr | None = None) -> History:
    damage: list[Notice] = []
    with on_damage(damage.append):
        history = read_store(folder, wanted)
    return replace(history, notices=(*damage, *history.notices))


def _with_coverage(history: History) -> History:
    return history if history.covers else replace(history, estimated_covers=estimate_coverage(history.jobs))
