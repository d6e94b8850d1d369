"""Saving a live cluster's history."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fallow.formats.anonymous.collection import anonymous_collection
from fallow.formats.collection import collected_history, write_collection
from fallow.ingest.live import ask_slurm
from fallow.model.jobs.runs import with_reruns
from fallow.model.jobs.table import JOB_COUNT
from fallow.model.notices import Notice
from fallow.model.options import Filter
from fallow.system.files import check_writable, replacing


@dataclass(frozen=True)
class Collected:
    path: str
    since: datetime
    until: datetime
    jobs: int
    users: int
    nodes: int | None
    notices: tuple[Notice, ...]


def collect_history(
    out: Path | str,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    anonymize: bool = False,
    now: datetime | None = None,
) -> Collected:
    """Save jobs, configuration, nodes, limits, reservations and down time as one source. The default is 30 days.

    With `anonymize`, every name of the site's own is replaced or left out.
    """
    check_writable(Path(out))
    manifest, files = ask_slurm(Filter(since, until), now=now or datetime.now(UTC))
    if anonymize:
        manifest, files = anonymous_collection(manifest, files)
    with replacing(Path(out)) as stream:
        write_collection(stream, manifest, files)
    history = collected_history(manifest, files, str(out))
    return Collected(
        path=str(out),
        since=manifest.since,
        until=manifest.until,
        jobs=with_reruns(history.jobs).select(JOB_COUNT).item(),
        users=history.jobs["user"].drop_nulls().n_unique(),
        nodes=len(history.cluster.nodes) if history.cluster else None,
        notices=history.notices,
    )
