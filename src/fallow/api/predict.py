"""Refreshing the run-time table."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fallow.api.inputs import read_history
from fallow.api.measurements import jobs_with_needs
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.live import ask_slurm_user
from fallow.ingest.site import full_filter
from fallow.model.errors import InputError
from fallow.model.jobs.table import has, in_period, owned_by
from fallow.model.notices import Notice
from fallow.model.options import Filter, ReadOptions
from fallow.model.units import DAY, format_duration
from fallow.recommend.slurm_files.table import FILE_NAME, MARK, make_table
from fallow.system.access import PRIVATE, Access
from fallow.system.files import check_writable, write_text


@dataclass(frozen=True)
class Predicted:
    """The table has `rows` rows, from the jobs that had ended by `as_of`."""

    path: str
    rows: int
    as_of: datetime
    notices: tuple[Notice, ...]


def predict_run_times(
    sources: Sources = None,
    *,
    out: Path | str,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    now: datetime | None = None,
) -> Predicted:
    """Write the table that the submit module reads. If anything fails, the old one stays."""
    inputs = Inputs.of(sources, where=where, reading=reading, now=now)
    check_writable(Path(out), inputs=inputs.sources)
    if Path(out).is_file() and Path(out).stat().st_size and not _is_table(Path(out)):
        raise InputError(f"{out} exists and is not a run-time table. Name another file, or delete it first.")
    history = read_history(inputs)
    where, moment = full_filter(inputs, history), int(inputs.now().timestamp())
    if history.is_anonymized:
        raise InputError(f"{', '.join(history.sources)} is anonymised, so a table from it would match no real user.")
    notices = list(history.notices)
    jobs = jobs_with_needs(inputs, history, history.jobs, notices.append).filter(in_period(where), owned_by(where))
    table = make_table(jobs, now=moment)
    if table.as_of is None or not table.rows:
        raise InputError(f"{', '.join(history.sources)}: no job has ended, so there is nothing to predict from.")
    if moment - table.as_of > DAY:
        text = (
            f"The last job in the log ended {format_duration(moment - table.as_of)} ago, so predictions are that old."
        )
        notices.append(Notice("warning", f"{text} The module ignores those over a week old."))
    if missing := [
        words for name, words in (("user", "users"), ("time_limit_s", "time limits")) if not has(jobs, name)
    ]:
        notices.append(Notice("warning", f"The log has no {' or '.join(missing)}, so the table will match few jobs."))
    write_text(out, table.text, PRIVATE if Path(out).exists() else _for_slurmctld(notices))
    return Predicted(str(out), table.rows, datetime.fromtimestamp(table.as_of, UTC), tuple(notices))


def _for_slurmctld(notices: list[Notice]) -> int | Access:
    """The access for a new table. It names users, so others cannot read it. Only root can give it to SlurmUser."""
    owner = ask_slurm_user()
    if owner is not None and os.geteuid() in (0, owner):
        return Access(0o640, owner)
    notices.append(Notice("note", "The new table is closed to other users. Give it to your SlurmUser with `chown`."))
    return PRIVATE


def _is_table(path: Path) -> bool:
    """Whether the file is a run-time table. A damaged file with the usual name counts, so that cron replaces it."""
    with path.open("rb") as stream:
        return path.name == FILE_NAME or stream.read(len(MARK)) == MARK.encode()
