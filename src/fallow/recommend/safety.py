"""Whether a change is safe on a site. An obstacle rules it out; what is missing keeps it from being written."""

import re
from collections.abc import Iterator

from fallow.recommend import missing
from fallow.recommend.changes import Change, weight_scale
from fallow.recommend.missing import Missing
from fallow.replay.slurm.limits import TRES_NAMES
from fallow.replay.slurm.world import World
from fallow.slurm.site import Site

# Before this, a GPU and its shards could be given to different jobs, and an exclusive job crashed the controller.
SOUND_SHARDS_SINCE = (23, 11, 7)
_WHOLE_SELECT_PARAMETERS_SINCE = (24, 5, 4)
THRESHOLD = "minpriothresh"
# Slurm enforces these only under multifactor priority, and ends the jobs that pass them.
_LIMITS_ON_USAGE = ("grptresmins", "grpwall")


def priority_obstacle(site: Site) -> str | None:
    """To any change of weights or of jobs' nice values."""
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


def cap_obstacle(world: World) -> str | None:
    site, tres = world.site, TRES_NAMES[world.resource]
    of_partitions = {partition.qos for partition in site.partitions.values()}
    if not site.enforces_limits:
        return "AccountingStorageEnforce does not include limits"
    if len(site.clusters) > 1:
        return "other clusters share the accounting database, and with it each QOS"
    if any("relative" in qos.listed.get("flags", "").lower() for qos in site.qos.values()):
        return "a QOS states its caps as percentages"
    # Of two QOS that cap a job, only one counts, and it need not be the stricter.
    if any(tres in qos.per_user for name, qos in site.qos.items() if name in of_partitions):
        return "a partition's QOS already sets one"
    if of_partitions & set(world.jobs["qos"].drop_nulls().unique().str.to_lowercase()):
        return "a QOS serves both jobs and a partition, where its cap would replace stricter ones"
    if len(site.qos) > 1 and world.jobs["qos"].has_nulls():
        return "the log does not name each job's QOS"
    if (
        site.is_complete
        and tres == "gres/gpu"
        and tres not in map(str.lower, site.list_setting("AccountingStorageTRES"))
    ):
        return "AccountingStorageTRES does not include gres/gpu"
    return None


def shard_obstacle(site: Site) -> str | None:
    if site.version and site.version < SOUND_SHARDS_SINCE[: len(site.version)]:
        return "shards need Slurm 23.11.7 or later: older ones can give a GPU out twice, or crash"
    if "cons_tres" not in (site.lines.get("selecttype") or "cons_tres").lower():
        return "shards need SelectType=select/cons_tres"
    plugins = [item.lower().removeprefix("job_submit/") for item in site.list_setting("JobSubmitPlugins")]
    return "another submit plugin runs after lua, and may move a job" if "lua" in plugins[:-1] else None


def missing_for(change: Change, world: World) -> tuple[Missing, ...]:
    """Everything at once, so that one more run is enough. Without the configuration, anything may be needed."""
    site, needed = world.site, set(_needed(change, world))
    if not site.is_complete:
        needed |= {missing.CONFIG, *_unlisted(site, qos=("name",), associations=("account",), partitions=True)}
    # scontrol's output has the version.
    needed -= {missing.VERSION} if missing.CONFIG in needed else set()
    order = missing.CONFIG, missing.SLURM_CONF, missing.VERSION, missing.NODES, missing.PARTITIONS, missing.QOS
    return tuple(found for found in (*order, missing.ASSOCIATIONS) if found in needed)


def _needed(change: Change, world: World) -> Iterator[Missing]:
    site = world.site
    if change.moves_priorities:
        yield from _needed_for_priorities(site)
    hides_some = site.is_from_scontrol and (site.version or ()) < _WHOLE_SELECT_PARAMETERS_SINCE
    if change.packing and site.scheduling.least_loaded and hides_some:
        yield missing.SLURM_CONF
    if change.user_cap:
        yield from _unlisted(site, qos=("maxtrespu", "flags"), partitions=True)
        if not site.clusters:
            yield missing.ASSOCIATIONS
    if (change.short_pool_pct or change.sharing) and not (
        world.cluster.has_real_names and world.cluster.partitions and not world.pooled
    ):
        yield missing.NODES
    if change.sharing:
        if (site.version or ()) < SOUND_SHARDS_SINCE:
            yield missing.VERSION
        yield from _unlisted(site, qos=("mintres",) if site.enforces_limits else (), partitions=True)


def _needed_for_priorities(site: Site) -> Iterator[Missing]:
    if not (site.version or "prioritytype" in site.lines):
        # The default plugin changed in 23.11.
        yield missing.VERSION
    preempts_by = site.lines.get("preempttype", "").lower()
    if "qos" in preempts_by:
        yield from _unlisted(site, qos=("preemptmode",))
    if "partition" in preempts_by:
        yield from _unlisted(site, partitions=True)
    if site.scheduling.multifactor and site.scheduling.weight_qos:
        yield from _unlisted(site, qos=("priority",))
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
        yield from _unlisted(site, qos=columns, associations=columns)


def _unlisted(
    site: Site, *, qos: tuple[str, ...] = (), associations: tuple[str, ...] = (), partitions: bool = False
) -> Iterator[Missing]:
    """The listings that lack those columns."""
    latest = {(found.account, found.user): found for found in site.associations}
    for listing, columns, rows in ((missing.QOS, qos, site.qos), (missing.ASSOCIATIONS, associations, latest)):
        if columns and not (rows and all(set(columns) <= row.listed.keys() for row in rows.values())):
            yield listing
    if partitions and not site.partitions:
        yield missing.PARTITIONS


def _is_set(site: Site, column: str) -> bool:
    """In any QOS or association, and in force."""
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
