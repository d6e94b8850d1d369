"""Which MPI summaries count. Any user can put one in the store, so each is checked against its job's record."""

import pwd
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fallow.model.mpi import MpiSummary
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.units import HOUR, MINUTE
from fallow.store.mpi import SummaryFile

# The clocks of a node and of Slurm's controller may differ.
_SLACK_S = 2 * MINUTE
_ROUNDING_PCT = 0.01
_UNREADABLE = "the file is damaged, a symbolic link, closed to this user, or from a newer Fallow"
_NOT_OWNED = "the file's owner is not the job's user. A copy of a store must keep owners, as `cp -a` does"
_UNKNOWN_USER = "this machine does not know the job's user, so the file's owner cannot be checked"
_REPEATED = "the same launch is in another file"
_UNFIT = "the figures do not fit the job's CPUs, nodes or run time"
_ON_TRUST = (
    "This machine does not know the users behind {}, so their owners cannot be checked. They count because root or the "
    "store's owner owns the files."
)


@dataclass(frozen=True)
class JobBounds:
    """What Slurm's record allows a run's launches. Times are Unix seconds. None is unknown, and sets no limit."""

    job_id: str
    user: str | None
    start: float
    end: float | None
    cpus: int | None
    nodes: int | None

    def distance_s(self, moment: float) -> float:
        return max(self.start - moment, moment - (moment if self.end is None else self.end))


def credible(
    files: Iterable[SummaryFile], unreadable: list[Path], runs: dict[str, list[JobBounds]], now: float
) -> tuple[list[tuple[JobBounds, MpiSummary]], list[Notice]]:
    """The summaries that pass, each with its run. `runs` are keyed by raw id. Ids are reused, so start times decide."""
    kept: dict[MpiSummary, JobBounds] = {}
    ignored = defaultdict[str, list[Path]](list, {_UNREADABLE: unreadable})
    claimed, on_trust, user_id = Counter[tuple[JobBounds, str]](), 0, cache(_user_id)
    # The smallest first, so that an inflated one cannot use up the hours of the others.
    for file in sorted(files, key=lambda file: file.summary.core_hours):
        summary, start = file.summary, file.summary.start.timestamp()
        run = min(runs[summary.job_id], key=lambda run: run.distance_s(start))
        if run.distance_s(start) > _SLACK_S:
            continue
        owner = user_id(run.user)
        hours = {(run, "ranks"): summary.core_hours, (run, "guests"): summary.guest_core_hours or 0}
        if owner is None and file.owner not in (0, file.store_owner):
            ignored[_UNKNOWN_USER].append(file.path)
        elif owner not in (None, file.owner):
            ignored[_NOT_OWNED].append(file.path)
        elif summary in kept:
            ignored[_REPEATED].append(file.path)
        elif not _fits(summary, run, max(claimed[key] + more for key, more in hours.items()), now):
            ignored[_UNFIT].append(file.path)
        else:
            kept[summary] = run
            claimed.update(hours)
            on_trust += owner is None
    notices = [
        Notice("warning", f"Ignored {_summaries(len(paths))}: {why}.", tuple(map(str, sorted(paths)[:MAX_EXAMPLES])))
        for why, paths in ignored.items()
        if paths
    ]
    notices += [Notice("note", _ON_TRUST.format(_summaries(on_trust)))] * bool(on_trust)
    return [(run, summary) for summary, run in kept.items()], notices


def _fits(summary: MpiSummary, run: JobBounds, core_hours: float, now: float) -> bool:
    """Whether the summary is possible for the run. `core_hours` is the total of its launches, including this one."""
    end = (now if run.end is None else run.end) + _SLACK_S
    return (
        summary.start.timestamp() + summary.run_s <= end
        and summary.nodes <= min(summary.ranks, run.nodes or summary.nodes)
        and (run.cpus is None or (summary.ranks <= run.cpus and core_hours * HOUR <= run.cpus * (end - run.start)))
        and summary.wait_pct + summary.transfer_pct <= 100 + _ROUNDING_PCT
        and summary.reclaimable_pct <= summary.wait_pct + _ROUNDING_PCT
    )


def _user_id(user: str | None) -> int | None:
    """The user's uid, or None if unknown. sacct prints the uid itself for a user whose name it cannot find."""
    if not user:
        return None
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return int(user) if user.isdecimal() else None


def _summaries(count: int) -> str:
    return f"{count:,} MPI {'summary' if count == 1 else 'summaries'}"
