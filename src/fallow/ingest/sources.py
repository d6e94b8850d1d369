"""From a command's SOURCE arguments to one history."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from fallow.config import load_settings
from fallow.formats.collection import collected_history
from fallow.formats.detect import read_file
from fallow.ingest.live import ask_slurm
from fallow.ingest.prometheus import is_url, prometheus_history
from fallow.model.coverage import estimate_coverage
from fallow.model.history import History, combine
from fallow.model.options import Filter, ReadOptions
from fallow.store.history import read_store

Source = Path | str


def load_history(sources: Sequence[Source], options: ReadOptions, where: Filter, *, now: datetime) -> History:
    """With no source: the configured store, or else live Slurm."""
    if not sources and (store := load_settings().store):
        return read_store(Path(store))
    if not sources:
        return live_history(where, now=now)
    return combine([_history_of(source, options, where, now) for source in sources])


def live_history(where: Filter, *, now: datetime) -> History:
    return collected_history(*ask_slurm(where, now=now), "live Slurm")


def _history_of(source: Source, options: ReadOptions, where: Filter, now: datetime) -> History:
    if is_url(source):
        return prometheus_history(str(source), where, now=now)
    if Path(source).is_dir():
        return read_store(Path(source))
    history = read_file(source, options)
    return history if history.covers else replace(history, estimated_covers=estimate_coverage(history.jobs))
