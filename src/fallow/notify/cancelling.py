"""Cancelling idle jobs, and learning from Slurm whether that ended them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import polars as pl

from fallow.model.errors import FallowError
from fallow.model.jobs.table import UNFINISHED
from fallow.model.notices import Notice
from fallow.notify.escalation import cancelled_letter
from fallow.notify.idleness import Spell
from fallow.notify.letters import Letter
from fallow.notify.mail_log import Entry, MailLog, RunKey
from fallow.notify.present import NodeStates, NotConfirmedIdle
from fallow.slurm.commands import NoAnswerError, run

# Slurm's accounting hears of a job's end a moment after the controller.
ENDING_S, _POLL_S = 20, 1
# A job cancelled later than this after scancel was cancelled by someone else. MUNGE allows this much clock skew.
_OWN_DOING = timedelta(minutes=5)
_NOT_YET = "Slurm does not show it as ended yet. If scancel did end it, a later run tells its owner"


@dataclass(frozen=True)
class Canceller:
    """`ask` gives Slurm's records of some job ids. Without `acts`, it makes the same checks and changes nothing."""

    mail_log: MailLog
    present: NodeStates
    ask: Callable[[list[str]], pl.DataFrame]
    clock: Callable[[], datetime]
    on_notice: Callable[[Notice], None]
    acts: bool

    def untold(self) -> list[Letter]:
        """Letters for the jobs that earlier runs cancelled, which have now ended, and whose owners were not told."""
        told = {entry.runs[0] for entry in self.mail_log.of_kind("cancelled")}
        last = {entry.runs[0]: entry for entry in self.mail_log.of_kind("scancel") if entry.runs[0] not in told}
        try:
            ended = self._ended(list(last))
        except FallowError as error:
            text = "Slurm could not be asked whether cancelled jobs have ended, so their owners are not told yet."
            self.on_notice(Notice("warning", text, (str(error),)))
            return []
        return [
            cancelled_letter(last[found].user, found, last[found].idle_s or 0)
            for found, record in ended.items()
            if self._was_ended_by(last[found], record)
        ]

    def cancel(self, doomed: Sequence[tuple[Spell, Letter]]) -> list[tuple[Letter, str | None]]:
        """Cancels the jobs. Returns each letter whose scancel ran, or would run, with None or why the job goes on.

        A job that is spared, or that ends by itself first, gets a notice instead.
        """
        outcomes: list[tuple[Letter, str | None]] = []
        signalled: dict[RunKey, tuple[Letter, Entry]] = {}
        for nth, (spell, letter) in enumerate(doomed):
            try:
                self.present.await_idle(spell, [later for later, _ in doomed[nth + 1 :]])
                self._confirm_running(spell)
                self.present.confirm_idle(spell)
            except NotConfirmedIdle as doubt:
                self._spared(spell.run, str(doubt))
                continue
            if not self.acts:
                outcomes.append((letter, None))
            elif isinstance(result := self._scancel(spell, letter), Entry):
                signalled[spell.run] = letter, result
            elif result:
                outcomes.append((letter, result))
        ended = self._await_ends(list(signalled))
        for found, (letter, entry) in signalled.items():
            if found not in ended or self._was_ended_by(entry, ended[found]):
                outcomes.append((letter, None if found in ended else _NOT_YET))
        return outcomes

    def _confirm_running(self, spell: Spell) -> None:
        """Asks Slurm again whether the job runs, since it was last asked when this command began, minutes ago."""
        try:
            record = self._records([spell.run]).get(spell.run)
        except FallowError as error:
            raise NotConfirmedIdle(f"Slurm could not be asked about it: {str(error).rstrip('.')}") from error
        if not record or record["state"] != "RUNNING" or record["suspended_s"]:
            raise NotConfirmedIdle("it has just ended, or been requeued or suspended")

    def _scancel(self, spell: Spell, letter: Letter) -> Entry | str | None:
        """The mail log's entry if Slurm may have obeyed, the problem if it refused, and None if the job was spared."""
        self.mail_log.add(entry := letter.begun("scancel", self.clock()))
        try:
            # Confirm again, since writing the mail log can stall. scancel times out when the readings go stale.
            fresh_s = self.present.confirm_idle(spell)
            # The id is the printed one: a task's raw id can name its whole array.
            run(["scancel", "--state=RUNNING", f"--user={letter.user}", spell.run.job_id], fresh_s)
        except NoAnswerError as error:
            self.on_notice(Notice("warning", "scancel got no answer.", (str(error),), f"job {spell.run.job_id}"))
        except NotConfirmedIdle as doubt:
            self.mail_log.settle(entry, "refused", self.clock())
            self._spared(spell.run, str(doubt))
            return None
        except FallowError as error:
            self.mail_log.settle(entry, "refused", self.clock())
            return str(error)
        else:
            self.mail_log.settle(entry, "done", self.clock())
        return entry

    def _await_ends(self, runs: list[RunKey]) -> dict[RunKey, dict[str, Any]]:
        deadline, ended = time.monotonic() + ENDING_S, {}
        while True:
            with suppress(FallowError):
                ended = self._ended(runs)
            if len(ended) == len(runs) or time.monotonic() > deadline:
                return ended
            time.sleep(_POLL_S)

    def _ended(self, runs: list[RunKey]) -> dict[RunKey, dict[str, Any]]:
        return {found: record for found, record in self._records(runs).items() if record["has_ended"]}

    def _records(self, runs: list[RunKey]) -> dict[RunKey, dict[str, Any]]:
        if not runs:
            return {}
        jobs = self.ask(sorted({found.job_id for found in runs})).with_columns(has_ended=~UNFINISHED)
        records = {RunKey(record["job_id"], record["start"]): record for record in jobs.to_dicts()}
        return {found: records[found] for found in runs if found in records}

    def _was_ended_by(self, entry: Entry, record: dict[str, Any]) -> bool:
        """Whether this scancel ended the job. If not, it is logged as refused, and the job is left to a digest."""
        if record["state"] == "CANCELLED" and (record["end"] or entry.time) <= entry.time + _OWN_DOING:
            return True
        text = f"It ended as {record['state']}, and not by Fallow's scancel, so its owner gets no mail about that."
        self.on_notice(Notice("note", text, source=f"job {record['job_id']}"))
        for attempt in self.mail_log.of_kind("scancel") if self.acts else ():
            if attempt.runs == entry.runs:
                self.mail_log.settle(attempt, "refused", self.clock())
        return False

    def _spared(self, spared: RunKey, reason: str) -> None:
        self.on_notice(Notice("warning", "It is not cancelled.", (reason,), f"job {spared.job_id}"))
