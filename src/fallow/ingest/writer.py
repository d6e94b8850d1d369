"""The short-lived process that moves the spool's closed segments into the store."""

import logging
import os
import sys
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import polars as pl
from polars.exceptions import PanicException

from fallow.analysis.samples.digest import digest
from fallow.analysis.samples.stretches import narrowed, without
from fallow.formats.samples.takes import Take
from fallow.ingest.periods import Stored, search_periods, stored_span
from fallow.model.errors import FallowError, InputError
from fallow.model.samples.recording import HASHED_PART_DIGITS, Recording
from fallow.model.samples.retention import FILE_MODES, Keeping
from fallow.monitor.daemon.spool import DAMAGED, closed_segments
from fallow.store.access import MARKER, readable_by
from fallow.store.clusters import cluster_folder
from fallow.store.expiry import expire
from fallow.store.folder import check_store, locked_store, opened_cluster
from fallow.store.measurements import add_digest, covered, locked_node
from fallow.system.access import enterable
from fallow.system.locks import take_lock

_log = logging.getLogger("fallow.writer")


def deliver(
    spool: Path, store: Path, node: str, keeping: Keeping, *, now: datetime, cluster_name: str | None = None
) -> None:
    """Stores the closed segments. Each leaves the spool only once fully stored, and storing it twice is harmless."""
    with (spool / "writer.lock").open("a") as lock, readable_by(keeping.readers):
        take_lock(lock, spool, wait=True)
        _open_store(spool, store)
        if not (cluster_folder(store, cluster_name) / MARKER).exists():
            opened_cluster(store, cluster_name)
        store = cluster_folder(store, cluster_name)
        # Expire before writing as well as after, because expired samples may be filling the store.
        _expire(store, node, keeping, now)
        segments = closed_segments(spool)
        stored = [span for path in segments for span in _store_segment(path, store)]
        _search_periods(store, stored)
        if segments and (keeping.raw_mib is not None or len(segments) > 1):
            _expire(store, node, keeping, now)


def _expire(store: Path, node: str, keeping: Keeping, now: datetime) -> None:
    try:
        with locked_node(store, node):
            expire(store, node, keeping, now=now)
    except OSError as error:
        _log.warning("Old samples could not be removed: %s", error)


def _search_periods(store: Path, stored: list[Stored]) -> None:
    """A failure is only logged: the samples are already stored, and the next delivery searches again."""
    try:
        search_periods(store, stored, jobs_go_on=True)
    except (Exception, PanicException) as error:
        _log.warning("Periods were not searched for: %s", error)


def _store_segment(path: Path, store: Path) -> list[Stored]:
    """Stores one segment and deletes it. An unreadable one is set aside, so that it does not hold up the rest."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return []
    try:
        take = Take(data, 0, str(path)) if data else None
        digests = [(recording, digest(recording)) for recording in take or ()]
    except (MemoryError, OSError):
        raise
    except (Exception, PanicException) as error:
        problem = error if isinstance(error, InputError) else f"{path} cannot be read ({error!r})."
        _log.warning("%s It is kept as %s.", problem, path.rename(path.with_suffix(DAMAGED)).name)
        return []
    for notice in take.notices if take else ():
        _log.warning("%s", notice)
    for recording, found in digests:
        assert recording.node
        with locked_node(store, recording.node):
            rest, part = _not_imported(store, recording), recording.part or path.stem
            add_digest(store, recording.node, recording.source, part, found if rest is recording else digest(rest))
    path.unlink(missing_ok=True)
    return [span for recording, _ in digests for span in stored_span(str(recording.node), recording)]


def _not_imported(store: Path, recording: Recording) -> Recording:
    """Drops the time that an import has already stored, which can happen before a monitor's first delivery.

    The monitor's own segments overlap only after its clock was set back, and are then different samples.
    """
    taken = covered(store, str(recording.node), recording.spans)
    imported = taken.filter(pl.col("part").str.len_chars() == HASHED_PART_DIGITS).drop("part")
    return narrowed(recording, without(recording.spans, imported))


def _open_store(spool: Path, store: Path) -> None:
    """Checks the store, creating it only on the first delivery. If it is missing later, its file system is not
    mounted, and samples written there would vanish under the mount."""
    reached = spool / "store"
    known = reached.exists() and reached.read_bytes() == os.fsencode(store)
    if not (store / MARKER).exists():
        if known or not store.parent.is_dir():
            advice = f" To start a new store there, remove {reached}." if known else ""
            raise FallowError(f"there is no store at {store}. Is its file system mounted?{advice}")
        with locked_store(store):
            pass
    check_store(store)
    if not known:
        reached.write_bytes(os.fsencode(store))


def main(spool: str, store: str, node: str, keeping: str, cluster_name: str = "") -> int:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    settings = msgspec.json.decode(keeping, type=Keeping)
    os.umask(0o777 & ~enterable(FILE_MODES[settings.readers]))
    # Run at a lower priority than the jobs, whatever the monitor's own priority.
    os.nice(max(0, 10 - os.nice(0)))
    try:
        deliver(Path(spool), Path(store), node, settings, now=datetime.now(UTC), cluster_name=cluster_name)
    except (FallowError, OSError) as error:
        _log.warning("Samples wait in the spool: %s", error)
        return 1
    return 0


if __name__ == "__main__":
    # Everything is on disk by now, and a normal interpreter shutdown would add a tenth to the cost.
    os._exit(main(*sys.argv[1:]))
