"""From idle spells to warnings, and from unheeded warnings to cancellations."""

from collections.abc import Iterable, Iterator

from fallow.config.notifying import Notifying
from fallow.notify.idleness import Spell
from fallow.notify.letters import Letter
from fallow.notify.mail_log import Entry, MailLog, RunKey, Seen


def escalate(spells: Iterable[Spell], mail_log: MailLog, settings: Notifying) -> tuple[list[Spell], list[Spell]]:
    """The spells to warn about, and those whose warning has gone unheeded, judged by the store's samples."""
    warnings = {run: entry for entry in mail_log.of_kind("warning") for run in entry.runs}
    least_s, grace_s = settings.seconds("warn_idle_after") or 0, settings.seconds("cancel_after_warning")
    new, unheeded = [], []
    for spell in spells:
        if spell.idle_s() < least_s:
            continue
        warning = warnings.get(spell.run)
        if not warning or not _stands(warning, spell, grace_s):
            new.append(spell)
        elif grace_s and _is_unheeded(warning, spell, grace_s):
            unheeded.append(spell)
    return new, unheeded


def plan_warnings(spells: Iterable[Spell], settings: Notifying) -> Iterator[Letter]:
    """Yields one warning letter for each user, about all of that user's idle jobs."""
    by_user: dict[str, list[Spell]] = {}
    for spell in spells:
        by_user.setdefault(spell.job["user"], []).append(spell)
    grace_s = settings.seconds("cancel_after_warning")
    for user, found in sorted(by_user.items()):
        jobs = [
            {name: spell.job[name] for name in ("job_id", "name", "account", "partition", "gpus")}
            | {"idle_s": spell.idle_s(), "until": spell.until}
            for spell in found
        ]
        values, seen = {"jobs": jobs, "cancel_after_s": grace_s}, tuple(Seen(spell.run, spell.until) for spell in found)
        yield Letter("warning", user, tuple(s.run for s in seen), values, cancel_after_s=grace_s, seen=seen)


def cancelled_letter(user: str, run: RunKey, idle_s: float) -> Letter:
    return Letter("cancelled", user, (run,), {"job_id": run.job_id, "idle_s": idle_s}, idle_s=idle_s)


def _stands(warning: Entry, spell: Spell, grace_s: float | None) -> bool:
    """Whether a warning still holds: the job has not worked since, and it mentioned cancelling if that is on.

    The job may have woken before the warning, in samples that had not yet reached the store.
    """
    until = next(seen.until for seen in warning.seen if seen.run == spell.run)
    has_worked = spell.last_active is not None and spell.last_active > until
    return not has_worked and (grace_s is None or warning.cancel_after_s is not None)


def _is_unheeded(warning: Entry, spell: Spell, grace_s: float) -> bool:
    """Whether the job stayed idle after a delivered warning. Never for a heterogeneous job: other parts may work."""
    waited = spell.idle_s(after=max(warning.time, spell.since)) >= max(grace_s, warning.cancel_after_s or 0)
    return waited and warning.status == "done" and "+" not in spell.job["job_id"]
