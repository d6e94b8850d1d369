"""The baseline: the scenario that stands for today's scheduler, and what its model leaves out."""

from dataclasses import dataclass, replace

import polars as pl

from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.jobs.coverage import seconds_in
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import RAN, SUSPENDED, has
from fallow.model.notices import Notice
from fallow.model.units import counted
from fallow.replay.calibration.estimates import Inferred, calibrate
from fallow.replay.calibration.evidence import never_in_use
from fallow.replay.calibration.omissions import Input, absent_inputs, unmodelled
from fallow.replay.scenario import Scenario
from fallow.slurm.site import Site

# Shares of the cluster. Less than the first stays free by chance, between jobs.
_WORTH_ASKING, _CLEARLY_NEW = 0.03, 0.1


@dataclass(frozen=True)
class Model:
    """How the Slurm model was set up. The shares of reserved and preempted hours are None if the log cannot tell."""

    slurm_version: str | None
    configured: bool
    unmodelled: tuple[str, ...]
    reserved_pct: float | None
    preempted_pct: float | None
    inferred: Inferred | None
    absent_inputs: tuple[Input, ...] = ()


@dataclass(frozen=True)
class Baseline:
    """Today's scenario. Estimates and choices use only the earlier part: the jobs that arrive before `split`.

    `today` runs under the Slurm model or a textbook policy. Changes to it always run in the Slurm model.
    """

    today: Scenario
    model: Model
    split: int
    replays: int
    is_calibrated: bool = False
    # What calibration took out of service, though the record never shows it in use.
    unused: float = 0

    @property
    def absent_inputs(self) -> tuple[Input, ...] | None:
        return self.model.absent_inputs if self.today.policy.is_slurm else None

    @property
    def notices(self) -> list[Notice]:
        model, notes = self.model, []
        if not model.configured:
            text = "The site's whole slurm.conf was not given, so the model assumes Slurm's defaults for the rest."
            notes.append(Notice("note", f"{text} Give --slurm-config FILE, or study a file from `fallow collect`."))
        site = self.today.site
        if site.scheduling.has_weights and not (site.version or "prioritytype" in site.lines):
            text = "The priority weights are taken to be in force, but without PriorityType that needs Slurm 23.11."
            notes.append(Notice("warning", f"{text} Give --slurm-version."))
        if model.unmodelled:
            text = f"The model lacks {counted(len(model.unmodelled), 'setting')} that this log's jobs are subject to."
            notes.append(Notice("note", text, model.unmodelled))
        if early := int(self.today.jobs["chosen"].sum()) - int(self.today.jobs["counted"].sum()):
            text = f"The Slurm model's results leave out {counted(early, 'job')} that arrived before the period."
            notes.append(Notice("note", f"{text} A job that was running as it opened keeps its recorded start."))
        if self.today.earlier_settings:
            text = "The site's settings have changed since the period began. The fit follows those of each time"
            notes.append(Notice("note", f"{text}, and changes are tried on the latest."))
        if entered := sorted({held.name for held in self.today.reservations if held.known > held.start}):
            text = f"Other jobs started inside {counted(len(entered), 'reservation')} in the log."
            notes.append(Notice("note", f"{text} The model applies each only after the last of them.", tuple(entered)))
        if waited := self.today.jobs["entry_of"].n_unique() - self.today.jobs["job"].count():
            text = f"In the Slurm model, {counted(waited, 'job')} that never ran queue until their turn or their end."
            notes.append(Notice("note", text))
        return notes

    def calibrated(self, scope: Scope, *, daily: bool) -> "Baseline":
        today, inferred, replays = calibrate(self.today, scope, self.split, daily=daily)
        model = replace(self.model, inferred=inferred)
        has_gaps = today.outages is not self.today.outages and today.cluster.origin in ("file", "flags", "slurm")
        unused = _never_in_use(today) if has_gaps else 0
        return replace(self, today=today, model=model, replays=replays, is_calibrated=True, unused=unused)

    @property
    def describes_other_hardware(self) -> bool:
        """Whether a file, which people edit to try new nodes, has far more than the record ever shows in use."""
        cluster = self.today.cluster
        return cluster.origin == "file" and self.unused > _CLEARLY_NEW * (cluster.total(self.today.resource) or 0)

    def about_unused(self, *, is_kept: bool) -> list[Notice]:
        total = self.today.cluster.total(self.today.resource) or 0
        if self.unused <= _WORTH_ASKING * total:
            return []
        hardware, does = (
            counted(total, RESOURCE_NOUNS[self.today.resource]),
            "uses them" if is_kept else "does without them",
        )
        text = (
            f"The record never shows {self.unused:,.0f} of the {hardware} in use, although jobs waited. Were they "
            f"there? The replay {does}. If they are new, give the old description with --cluster, and the new one to "
            "`fallow whatif --new-config`. If they were out of service, take them out of the description."
        )
        return [Notice("warning", text)]


def _never_in_use(today: Scenario) -> float:
    """How much of the main resource is in an inferred outage, and above its island's highest recorded use."""
    unused = never_in_use(today).join(today.outages, on="node", how="semi")
    if not today.pooled:
        return sum(today.hardware.nodes[node].amount(today.resource) for node in unused["node"])
    main = today.jobs.group_by("island").agg(pl.sum("size")).sort("size")["island"][-1]
    share = unused.filter(node=main)["amount"].sum() / today.demands.capacity[main, 0]
    return float(share * (today.cluster.total(today.resource) or 0))


def establish(today: Scenario, scope: Scope, *, calibrated: bool, changed: int | None = None) -> Baseline:
    """Build the baseline. Its earlier part is the first half of the jobs, or those before the settings `changed`.

    With `changed`, daily capacity is not estimated: later use reflects the new settings, not the old ones' capacity.
    """
    site, arrivals = today.site, today.jobs["arrival_s"].filter(today.jobs["counted"]).sort()
    split = arrivals[len(arrivals) // 2] if changed is None else changed
    hours = _reserved(scope, site), _preempted(scope, site)
    model = Model(
        site.version_text, site.is_complete, unmodelled(today, scope), *hours, None, absent_inputs(today, scope)
    )
    stated = Baseline(today, model, split, 0)
    return stated.calibrated(scope, daily=changed is None) if calibrated and today.policy.is_slurm else stated


def _reserved(scope: Scope, site: Site) -> float | None:
    """The percentage of the cluster's hours that reservations held, or that jobs in them used if that is more."""
    if not (scope.cluster and scope.capacity and scope.covers):
        return None
    cpus = scope.cluster.total("cpus")
    held_s = 0.0
    for held in scope.reservations:
        listed = sum(node.amount(scope.resource) for node in scope.cluster.nodes if node.name in (held.nodes or ()))
        share = (held.gpus / scope.capacity if scope.resource == "gpus" else 0) or (held.cpus / cpus if cpus else 0)
        held_s += min(1, listed / scope.capacity or share) * seconds_in(scope.covers, (held.start, held.end))
    if not (held_s or has(scope.jobs, "reservation")):
        return 0.0 if scope.knows_outages and site.is_complete else None
    used_s = _held(scope, pl.col("reservation").is_not_null()) / scope.capacity
    return min(100, 100 * max(held_s, used_s) / sum(end - begin for begin, end in scope.covers))


def _preempted(scope: Scope, site: Site) -> float | None:
    """The percentage of jobs' hours that went to runs which were preempted."""
    if not has(scope.jobs, "state") or not (total := _held(scope, RAN)):
        return None
    preempted = pl.col("state") == "PREEMPTED"
    if site.lines.get("preempttype", "").lower() not in ("", "preempt/none"):
        preempted |= (pl.col("state") == "REQUEUED") | SUSPENDED
    return 100 * _held(scope, preempted) / total


def _held(scope: Scope, which: pl.Expr) -> float:
    return float(scope.jobs.select((scope.size * pl.col("run_s")).filter(which).sum()).item())
