"""Asking a live Slurm for its history and configuration."""

import os
import re
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from fallow.formats.cluster.submit_module import module_listing
from fallow.formats.collection import (
    ASSOCIATIONS,
    CONFIG,
    EVENTS,
    JOBS,
    MODULE,
    NODES,
    OPEN_RESERVATIONS,
    PARTITIONS,
    QOS,
    RESERVATIONS,
    SHARES,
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
    query = sacct.Query(decode(run(["sacct", "--helpformat"])).split())
    # sacct leaves out the second at which a period ends.
    commands = list(query.periods(since, until + timedelta(seconds=1)))
    # Held jobs are in no time window, so they are asked for by id.
    waiting = attempt("squeue", "-h", "-a", "-t", "PENDING", "-o", "%F") if until == now else b""
    commands += query.jobs(sorted(set(decode(waiting).split())))
    replies = []
    for nth, command in enumerate(commands):
        report_progress("Asking sacct", nth / len(commands))
        replies.append(query.without_commands(run([*command, "-n"] if nth else command)))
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
    if re.search(rb"(?m)^PriorityType\s*=.*multifactor", files[CONFIG]):
        files[SHARES] = attempt(*listings.SHARES)
    settings = decode(files[CONFIG] + attempt("sacctmgr", "show", "config"))
    notices += privacy_notices(settings, user_id=os.getuid())
    return Manifest(now, since, until, tuple(notices)), {name: content for name, content in files.items() if content}


def ask_for_jobs(job_ids: list[str]) -> History:
    """Every run that Slurm's accounting has of these jobs."""
    return _ask_sacct(lambda query: query.jobs(job_ids))


def ask_for_period(since: datetime, until: datetime) -> History:
    """The runs that waited or ran in a period, without the site's settings."""
    return _ask_sacct(lambda query: query.periods(since, until + timedelta(seconds=1)))


def _ask_sacct(commands: Callable[[sacct.Query], Iterable[list[str]]]) -> History:
    query = sacct.Query(decode(run(["sacct", "--helpformat"], _QUICK_S)).split())
    replies = (run([*command, "-n"] if nth else command, _QUICK_S) for nth, command in enumerate(commands(query)))
    table = b"".join(map(query.without_commands, replies))
    return read_text_table(table, "live Slurm", ReadOptions(timezone="UTC")) if table.count(b"\n") > 1 else History()


def ask_configuration(notices: list[Notice]) -> dict[str, bytes]:
    attempt = partial(_attempt, notices)
    config = attempt(*listings.CONFIG)
    return {
        CONFIG: config,
        MODULE: _installed_module(decode(config)).encode(),
        NODES: attempt(*listings.NODES),
        PARTITIONS: attempt(*listings.PARTITIONS),
        QOS: attempt(*listings.QOS),
        ASSOCIATIONS: attempt(*listings.ASSOCIATIONS),
    }


def _installed_module(config: str) -> str:
    """The settings of the submit module beside slurm.conf, if this machine has a copy and Slurm runs it."""
    conf = re.search(r"(?m)^SLURM_CONF\s*=\s*(/.*)", config)
    if not (conf and re.search(r"(?m)^JobSubmitPlugins\s*=.*lua", config)):
        return ""
    script, module = (Path(conf[1].strip()).with_name(name) for name in ("job_submit.lua", "fallow.lua"))
    try:
        is_called = re.search(rb"(?m)^(?!\s*--).*fallow\.lua", script.read_bytes())
        changed = max(path.stat().st_mtime for path in (script, module))
        return module_listing(decode(module.read_bytes()), int(changed)) if is_called else ""
    except OSError:
        return ""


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
