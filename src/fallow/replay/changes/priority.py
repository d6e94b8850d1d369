"""What all priority changes share. They state priority as seconds of waiting, whatever the site's weights."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

from fallow.model.units import MINUTE
from fallow.replay.changes.base import Change, Sizing
from fallow.replay.scenario import Scenario
from fallow.slurm import missing
from fallow.slurm.missing import Missing, unlisted
from fallow.slurm.scheduling import WEIGHTS, Scheduling
from fallow.slurm.site import Site

Factor = Literal["fair_share", "qos", "partition", "association", "size", "recorded"]
MOST_POINTS = 2**29
_COARSEST_S = 15 * MINUTE
THRESHOLD = "minpriothresh"
# Slurm enforces these only under multifactor priority, and ends the jobs that pass them.
_LIMITS_ON_USAGE = ("grptresmins", "grpwall")


class PriorityChange(Change):
    """A change to job priority. `ChangeSet.apply` first makes priority rise with age."""

    subject = "changes to priority"
    # The factors that the change always overrides, if the site gives them a weight.
    overrides: ClassVar[tuple[Factor, ...]] = ()

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        return priority_obstacle(sizing.earlier.site)

    def missing(self, scenario: Scenario) -> Iterator[Missing]:
        site = scenario.site
        if not (site.version or "prioritytype" in site.lines):
            # The default plugin changed in 23.11.
            yield missing.VERSION
        preempts_by = site.lines.get("preempttype", "").lower()
        if "qos" in preempts_by:
            yield from unlisted(site, qos=("preemptmode",))
        if "partition" in preempts_by:
            yield from unlisted(site, partitions=True)
        if site.scheduling.multifactor and site.scheduling.weight_qos:
            yield from unlisted(site, qos=("priority",))
        columns: tuple[str, ...] = ()
        if not site.scheduling.multifactor:
            # scontrol shows no priority settings under the basic plugin, though slurm.conf may hold some.
            if site.is_from_scontrol:
                yield missing.SLURM_CONF
            columns = (THRESHOLD, *_LIMITS_ON_USAGE)
        elif weight_scale(site.scheduling) > 1:
            columns = (THRESHOLD,)
            if _is_set(site, THRESHOLD) and not site.clusters:
                yield missing.ASSOCIATIONS
        if site.enforces_limits:
            yield from unlisted(site, qos=columns, associations=columns)


def points_for(waited_s: int, settings: Scheduling) -> int:
    return min(MOST_POINTS, max(1, round(settings.weight_age * waited_s / settings.max_age_s)))


def with_age(settings: Scheduling) -> Scheduling:
    """The settings with age priority on: the site's weight, or the largest of a point a minute, fair share and size."""
    if not settings.multifactor:
        # Zero the weights that the basic plugin ignores, or multifactor would bring them into force.
        settings = replace(settings, multifactor=True, weight_tres=(), **dict.fromkeys(WEIGHTS.values(), 0))  # type: ignore[arg-type]
    scale = weight_scale(settings)
    weight = settings.weight_age or max(settings.max_age_s // MINUTE, settings.weight_fair_share, settings.weight_size)
    weights = {field: scale * getattr(settings, field) for field in WEIGHTS.values()} | {"weight_age": scale * weight}
    settings = replace(settings, min_exempt_priority=min(scale * settings.min_exempt_priority, 2**32))
    return replace(settings, weight_tres=tuple((name, scale * w) for name, w in settings.weight_tres), **weights)  # type: ignore[arg-type]


def weight_scale(settings: Scheduling) -> int:
    """The power of ten to scale all weights by, so that a head start is not lost when priority is rounded."""
    largest = max(*(getattr(settings, field) for field in WEIGHTS.values()), *(w for _, w in settings.weight_tres))
    scale = 1
    while 0 < scale * settings.weight_age * _COARSEST_S < settings.max_age_s and 10 * scale * largest <= MOST_POINTS:
        scale *= 10
    return scale if settings.multifactor else 1


def priority_obstacle(site: Site) -> str | None:
    """Why changing priority weights or jobs' nice values is unsafe on this site, or None."""
    if _priority_decides_preemption(site):
        return "priority decides preemption here, so a new order could end running jobs"
    if not site.scheduling.multifactor:
        if any(_is_set(site, column) for column in _LIMITS_ON_USAGE):
            return "multifactor priority would switch on GrpTRESMins or GrpWall, which end jobs"
        if _is_set(site, THRESHOLD) or site.option("SchedulerParameters", "bf_min_prio_reserve"):
            return "under multifactor priority, jobs could stay below the priority that reserves nodes"
    elif weight_scale(site.scheduling) > 1:
        too_small = "PriorityWeightAge is too small, and the weights cannot be scaled up"
        if site.lines.get("prioritysitefactorplugin", "") not in ("", "site_factor/none"):
            return f"{too_small} beside a site factor"
        if site.enforces_limits and any(found.listed.get(THRESHOLD) for found in site.associations):
            return f"{too_small} beside associations' MinPrioThreshold"
        if _is_set(site, THRESHOLD) and len(site.clusters) > 1:
            return f"{too_small} beside a MinPrioThreshold that other clusters share"
    return None


def _is_set(site: Site, column: str) -> bool:
    """Whether any QOS or association sets the limit, and limits are enforced."""
    rows = (*(qos.listed for qos in site.qos.values()), *(found.listed for found in site.associations))
    return site.enforces_limits and any(row.get(column) for row in rows)


def _priority_decides_preemption(site: Site) -> bool:
    plugin = site.lines.get("preempttype", "").lower()
    if plugin in ("", "preempt/none"):
        return False
    modes = [
        site.lines.get("preemptmode", ""),
        *(partition.lines.get("preemptmode", "") for partition in site.partitions.values()),
        *(qos.listed.get("preemptmode", "") for qos in site.qos.values()),
    ]
    return (
        plugin not in ("preempt/qos", "preempt/partition_prio")
        or site.option("PreemptParameters", "min_exempt_priority") is not None
        or re.search("(?i)within|priority", ",".join(modes)) is not None
    )
