"""Telling users about their wasteful jobs."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import polars as pl

from fallow.analysis.findings.facts import run_facts
from fallow.api.inputs import read_histories
from fallow.api.measurements import measured_runs
from fallow.config.notifying import Notifying
from fallow.ingest.choosing import of_cluster, only_one
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.live import ask_for_jobs
from fallow.ingest.site import full_filter
from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.jobs.history import History, combine
from fallow.model.jobs.table import UNFINISHED, owned_by
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions
from fallow.model.units import counted
from fallow.notify.cancelling import Canceller
from fallow.notify.digests import plan_digests
from fallow.notify.escalation import cancelled_letter, escalate, plan_warnings
from fallow.notify.idleness import Spell, Watchlist
from fallow.notify.letters import Letter, idle_exemptions, is_exempt
from fallow.notify.mail_log import Kind, MailLog, open_mail_log
from fallow.notify.post import Dispatcher, Post, Status
from fallow.notify.present import NodeStates
from fallow.report.mail import TEMPLATES, as_message, default_template, worded
from fallow.store.damage import on_damage
from fallow.system.access import PUBLIC
from fallow.system.files import write_text

STATE_FILE = "notified.jsonl"
_DIGEST_SPAN = timedelta(days=7)
# A finished job's last samples, and its periods, reach the store with the monitor's next write.
_SETTLED = timedelta(minutes=30)
c = pl.col


@dataclass(frozen=True)
class Mail:
    """One mail and its status. A mail of the kind `cancelled` also represents the cancelling of its job."""

    kind: Kind
    user: str
    address: str | None
    job_ids: tuple[str, ...]
    gpu_hours: float | None
    subject: str
    body: str
    status: Status = "planned"
    problem: str | None = None


@dataclass(frozen=True)
class Notified:
    dry_run: bool
    mails: tuple[Mail, ...]
    cancelled_job_ids: tuple[str, ...]
    notices: tuple[Notice, ...]

    @property
    def failed(self) -> bool:
        return any(mail.status in ("refused", "unconfirmed", "not_cancelled") for mail in self.mails)


def notify_users(
    sources: Sources = None,
    *,
    send: bool = False,
    state: Path | str | None = None,
    cluster: ClusterOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    now: datetime | None = None,
) -> Notified:
    """Work out who is to be told what, by the settings under [notify]. Only `send` mails or cancels anything."""
    inputs = Inputs.of(sources, cluster=cluster, where=where, reading=reading, now=now)
    options, where, clock = inputs.settings.notify, inputs.where, inputs.now
    where = replace(where, since=where.since or (where.until or clock()) - _DIGEST_SPAN)
    inputs = replace(inputs, where=where)
    histories = read_histories(inputs)
    # Digests go by each cluster's own history. Only one cluster's Slurm can be asked what is running.
    history = only_one(histories) if options.warn_idle_after or not histories[1:] else combine(histories)
    path = state or options.state or next((store / STATE_FILE for store in history.stores), None)
    _check(options, history, path, send=send)
    notices = [notice for notice in history.notices if notice.level == "warning"]
    if not send and (unused := idle_exemptions(options, history.jobs)):
        notices.append(Notice("warning", "Some exemptions match no recent job. Check their spelling.", tuple(unused)))
    with open_mail_log(Path(path) if path else None, writing=send) as mail_log, on_damage(notices.append):
        finished = pl.concat((_finished(inputs, own, notices) for own in histories), how="vertical_relaxed")
        digests = list(plan_digests(finished, mail_log, options, clock()))
        present = NodeStates(history.stores, clock)
        canceller = Canceller(
            mail_log,
            present,
            lambda ids: ask_for_jobs(ids).jobs.filter(of_cluster(history)),
            clock,
            notices.append,
            acts=send,
        )
        untold = canceller.untold()
        new, unheeded = _idle_jobs(history, full_filter(inputs, history), mail_log, options, notices, clock())
        letters = [*plan_warnings(present.not_working(new, notices.append), options), *untold, *digests]
        doomed = [cancelled_letter(spell.job["user"], spell.run, spell.idle_s()) for spell in unheeded]
        # Render every mail first, so that a broken template stops the run before it has done anything.
        job_page = partial(inputs.settings.portal.job_page, cluster_name=history.cluster_name)
        drafts = {(letter.kind, letter.runs): _mail(letter, options, job_page) for letter in (*letters, *doomed)}

        def deliver(batch: list[Letter]) -> list[Mail]:
            mails = [drafts[letter.kind, letter.runs] for letter in batch]
            return _sent(batch, mails, mail_log, options, clock) if send else mails

        # Cancelling waits for the nodes, so it comes after the warnings, whose evidence would grow old meanwhile.
        mails = deliver(letters)
        outcomes = canceller.cancel(list(zip(unheeded, doomed, strict=True)))
        ended = [letter for letter, problem in outcomes if not problem]
        mails += deliver(ended)
        mails += [
            replace(drafts[letter.kind, letter.runs], status="not_cancelled", problem=why)
            for letter, why in outcomes
            if why
        ]
    return Notified(not send, tuple(mails), tuple(letter.job_ids[0] for letter in ended), tuple(notices))


def write_mail_templates(folder: Path | str) -> list[Path]:
    """Write the mails' templates for editing. Those that are there stay as they are."""
    with attempting(f"make the folder {folder}"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [path for name in TEMPLATES if not (path := Path(folder, name)).exists()]
    for path in paths:
        write_text(path, default_template(path.name), PUBLIC)
    return paths


def _check(options: Notifying, history: History, state: Path | str | None, *, send: bool) -> None:
    if options.cancel_after_warning and not options.warn_idle_after:
        raise InputError("cancel_after_warning needs warn_idle_after: no job is cancelled without a warning.")
    if options.warn_idle_after and not history.stores:
        raise InputError("warn_idle_after needs the monitor's samples. Name a store.")
    if send and not (options.sender and (options.domain or options.addresses)):
        raise InputError("--send needs sender, and domain or addresses, under [notify] in the settings.")
    if send and not state:
        raise InputError("--send needs a place to record who was told what. Name a store, or a file with --state-file.")
    if send and "generated" in history.traits:
        raise InputError("this history is generated, so there is nobody to mail.")


def _mail(letter: Letter, options: Notifying, job_page: Callable[[str], str | None]) -> Mail:
    address, (subject, body) = options.address_of(letter.user), worded(letter, options.templates, job_page)
    mail = Mail(letter.kind, letter.user, address, letter.job_ids, letter.gpu_hours, subject, body)
    advice = "set domain, or name the user under addresses"
    return mail if address else replace(mail, status="no_address", problem=advice)


def _sent(
    letters: list[Letter], drafts: list[Mail], mail_log: MailLog, options: Notifying, clock: Callable[[], datetime]
) -> list[Mail]:
    mails = []
    with closing(Post(options)) as post:
        dispatcher = Dispatcher(mail_log, post, clock)
        for letter, mail in zip(letters, drafts, strict=True):
            status, problem = mail.status, mail.problem
            if mail.address:
                message = as_message(mail.subject, mail.body, mail.address, options, clock())
                status, problem = dispatcher.mail(letter, message, mail.address)
            mails.append(replace(mail, status=status, problem=problem))
    return mails


def _finished(inputs: Inputs, history: History, notices: list[Notice]) -> pl.DataFrame:
    where, now = full_filter(inputs, history), inputs.now()
    latest = min(where.until or now, now - _SETTLED * bool(history.stores))
    wanted = ~UNFINISHED & c("start").is_not_null() & c("end").is_between(where.since, latest) & owned_by(where)
    jobs = history.jobs.filter(wanted)
    if jobs.is_empty():
        advice = "Import the latest history first, or give --since."
        notices.append(
            Notice("note", f"No chosen job ended from {where.since:%Y-%m-%d} to {latest:%Y-%m-%d %H:%M}. {advice}")
        )
    stated = stated_cluster(inputs, history)
    measured = measured_runs(history, history.jobs, jobs)
    return run_facts(history.jobs, measured, stated, inputs.settings.findings, wanted).drop_nulls("record")


def _idle_jobs(
    history: History, where: Filter, mail_log: MailLog, options: Notifying, notices: list[Notice], now: datetime
) -> tuple[list[Spell], list[Spell]]:
    """The idle jobs to warn about, and those to cancel if their nodes confirm that they are idle."""
    if not options.warn_idle_after:
        return [], []
    watchlist = Watchlist(history.stores, now, options.seconds("stale_after") or 0)
    if watchlist.recent.is_empty():
        notices.append(Notice("note", "The store has no recent sample of any job, so none can be called idle."))
    jobs, is_live = _running(watchlist.quiet_ids(), history, notices)
    spells = watchlist.spells(jobs, owned_by(where) & ~is_exempt(options) & c("user").is_not_null())
    new, unheeded = escalate(spells, mail_log, options)
    return new, unheeded if is_live else []


def _running(ids: list[str], history: History, notices: list[Notice]) -> tuple[pl.DataFrame, bool]:
    """The running jobs, and whether Slurm itself has just confirmed them."""
    is_running = UNFINISHED & (c("state") == "RUNNING") & c("start").is_not_null()
    try:
        return (ask_for_jobs(ids).jobs.filter(is_running, of_cluster(history)) if ids else history.jobs.clear()), True
    except FallowError as error:
        text = f"Slurm could not be asked about {counted(len(ids), 'quiet job')}. Warnings go by the store's history"
        notices.append(Notice("warning", f"{text}, and nothing is cancelled.", (str(error),)))
        return history.jobs.filter(is_running), False
