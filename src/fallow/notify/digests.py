"""One letter for each user, about finished jobs that they have not been told of."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import polars as pl

from fallow.analysis.findings.rules import RULES, findings_of, with_stakes
from fallow.analysis.job.sbatch_advice import corrected_header, header_text
from fallow.config.notifying import Notifying
from fallow.model.errors import InputError
from fallow.notify.letters import Letter, is_exempt
from fallow.notify.mail_log import MailLog, RunKey

_JOBS_SHOWN = 5
# A digest may come this early, as a share of `digest_every`, because cron's runs are not exactly a day apart.
_EARLY = 0.95
c = pl.col


def plan_digests(facts: pl.DataFrame, mail_log: MailLog, settings: Notifying, now: datetime) -> Iterator[Letter]:
    """Yields the digests. Findings overlap, so only a job's largest counts. Small totals wait for a later digest."""
    if unknown := sorted(set(settings.exempt_rules) - {rule.name for rule in RULES}):
        known = ", ".join(rule.name for rule in RULES)
        raise InputError(f"exempt_rules: there is no rule {unknown[0]!r}. The rules are {known}.")
    sent = mail_log.of_kind("digest")
    pause_s = _EARLY * (settings.seconds("digest_every") or 0)
    resting = [entry.user for entry in sent if (now - entry.time).total_seconds() < pause_s]
    told = {run for entry in (*sent, *mail_log.of_kind("scancel")) for run in entry.runs}
    facts = with_stakes(facts, settings.exempt_rules).drop_nulls(["job_id", "user"])
    facts = facts.with_columns(
        gpu_stake=c("at_stake_gpu_hours").fill_null(0), core_stake=c("at_stake_core_hours").fill_null(0)
    )
    facts = facts.filter(c("gpu_stake") + c("core_stake") > 0, ~is_exempt(settings), ~c("user").is_in(resting))
    facts = facts.filter(c("state").ne_missing("NODE_FAIL"))
    facts = facts.filter(pl.Series([run not in told for run in _runs(facts)], dtype=pl.Boolean))
    # A job waits for a later digest until its user's total of GPU-hours, or of core-hours, is worth a mail.
    least = {"gpu_stake": settings.least_gpu_hours, "core_stake": settings.least_core_hours}
    facts = facts.filter(
        pl.any_horizontal((c(name) > 0) & (pl.sum(name).over("user") >= hours) for name, hours in least.items())
    )
    facts = facts.sort("user", "gpu_stake", "core_stake", "job_id", descending=[False, True, True, False])
    for (user,), jobs in facts.group_by("user", maintain_order=True):
        hours, core_hours = jobs.select(pl.sum(*least)).row(0)
        shown = [_described(job) for job in jobs.head(_JOBS_SHOWN).to_dicts()]
        values = {"gpu_hours": hours, "core_hours": core_hours, "job_count": jobs.height, "jobs": shown}
        yield Letter("digest", str(user), _runs(jobs), values, gpu_hours=hours)


def _runs(jobs: pl.DataFrame) -> tuple[RunKey, ...]:
    return tuple(RunKey(*row) for row in jobs.select("job_id", "start").iter_rows())


def _described(job: dict[str, Any]) -> dict[str, Any]:
    findings = findings_of(job)
    header = corrected_header(job, {finding.rule for finding in findings})
    changes = tuple(directive for directive in header if directive.was)
    return {name: job[name] for name in ("job_id", "name", "account", "partition", "end", "gpus", "cpus", "run_s")} | {
        "findings": [vars(finding) for finding in findings],
        "changes": header_text(changes).splitlines(),
    }
