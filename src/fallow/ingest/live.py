"""Asking a live Slurm for its history and configuration."""

import os
import re
from datetime import datetime, timedelta
from functools import partial

from fallow.formats.collection import (
    ASSOCIATIONS,
    CONFIG,
    EVENTS,
    JOBS,
    NODES,
    OPEN_RESERVATIONS,
    PARTITIONS,
    QOS,
    RESERVATIONS,
    SIZES,
    Manifest,
)
from fallow.formats.jobs.sacct import read_text_table
from fallow.formats.text.files import decode
from fallow.model.errors import FallowError, InputError
from fallow.model.jobs.history import History
from fallow.model.notices import Notice
from fallow.model.options import Filter, ReadOptions
from fallow.model.progress import report_progress
from fallow.slurm import listings, sacct
from fallow.slurm.commands import installed, run

DEFAULT_SPAN = timedelta(days=30)
_QUICK_S = 120


def ask_slurm(where: Filter, *, now: datetime) -> tuple[Manifest, dict[str, bytes]]:
    """Collects history and configuration. Only sacct must succeed: any other failure becomes a notice."""
    if not installed("sacct"):
        raise InputError(
            "no job log was named, and sacct is not on this machine. Name a file, or run `fallow collect --out FILE` "
            "on the cluster. `fallow demo` needs neither."
        )
    until = min(where.until or now, now)
    since = where.since or until - DEFAULT_SPAN
    if since >= until:
        raise InputError("--since lies in the future.")
    notices: list[Notice] = []

    attempt = partial(_attempt, notices)
    offered = decode(run(["sacct", "--helpformat"])).split()
    # sacct leaves out the second at which a period ends.
    commands = list(sacct.history_commands(offered, since, until + timedelta(seconds=1)))
    # Held jobs are in no time window, so they are asked for by id.
    waiting = attempt("squeue", "-h", "-a", "-t", "PENDING", "-o", "%F") if until == now else b""
    commands += sacct.job_commands(offered, sorted(set(decode(waiting).split())))
    replies = []
    for nth, command in enumerate(commands):
        report_progress("Asking sacct", nth / len(commands))
        replies.append(run([*command, "-n"] if nth else command))
    period = f"Start={sacct.slurm_time(since)}", f"End={sacct.slurm_time(until)}"
    files = {
        JOBS: b"".join(replies),
        **ask_configuration(notices),
        OPEN_RESERVATIONS: attempt("scontrol", "show", "reservations"),
        EVENTS: attempt(*listings.EVENTS, *period),
        # Up to now, so that the list of nodes can be traced back to the period.
        SIZES: attempt(*listings.SIZES, period[0], f"End={sacct.slurm_time(now + timedelta(seconds=1))}"),
        RESERVATIONS: attempt(*listings.RESERVATIONS, *period),
    }
    settings = decode(files[CONFIG] + attempt("sacctmgr", "show", "config"))
    notices += privacy_notices(settings, user_id=os.getuid())
    return Manifest(now, since, until, tuple(notices)), {name: content for name, content in files.items() if content}


def ask_for_jobs(job_ids: list[str]) -> History:
    """Every run that Slurm's accounting has of these jobs."""
    offered = decode(run(["sacct", "--helpformat"], _QUICK_S)).split()
    commands = enumerate(sacct.job_commands(offered, job_ids))
    table = b"".join(run([*command, "-n"] if nth else command, _QUICK_S) for nth, command in commands)
    return read_text_table(table, "live Slurm", ReadOptions(timezone="UTC")) if table.count(b"\n") > 1 else History()


def ask_configuration(notices: list[Notice]) -> dict[str, bytes]:
    attempt = partial(_attempt, notices)
    return {
        CONFIG: attempt(*listings.CONFIG),
        NODES: attempt(*listings.NODES),
        PARTITIONS: attempt(*listings.PARTITIONS),
        QOS: attempt(*listings.QOS),
        ASSOCIATIONS: attempt(*listings.ASSOCIATIONS),
    }


def ask_slurm_user() -> int | None:
    """The uid under which slurmctld runs."""
    return _slurm_user(decode(_attempt([], *listings.CONFIG)))


def _slurm_user(settings: str) -> int | None:
    found = re.search(r"(?m)^SlurmUser\s*=\s*\S*\((\d+)\)", settings)
    return int(found[1]) if found else None


def _attempt(notices: list[Notice], *command: str) -> bytes:
    try:
        return run(list(command), _QUICK_S)
    except FallowError as error:
        notices.append(Notice("note", f"`{' '.join(command[:4])}` failed, so its output is missing.", (str(error),)))
        return b""


def privacy_notices(settings: str, *, user_id: int) -> list[Notice]:
    """`settings` is the output of `scontrol show config` and `sacctmgr show config`; either can hide jobs."""
    hidden = {
        item for line in re.findall(r"(?m)^PrivateData\s*=\s*(\S+)", settings) for item in line.lower().split(",")
    }
    privileged = user_id in (0, _slurm_user(settings))
    notices = []
    if "jobs" in hidden and privileged:
        notices.append(Notice("note", "PrivateData hides jobs from ordinary users, but not from this one."))
    elif "jobs" in hidden:
        text = (
            "PrivateData hides other users' jobs from everyone but Slurm's operators, so this history may hold only "
            "your own, and the cluster would look emptier than it was. Run `fallow collect` as root or an operator."
        )
        notices.append(Notice("warning", text))
    if "events" in hidden and not privileged:
        notices.append(Notice("note", "PrivateData hides nodes' down time from everyone but Slurm's operators."))
    return notices
