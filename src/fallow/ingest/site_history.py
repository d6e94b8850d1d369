"""How the site's configuration changed over a period, from the source's snapshots."""

import re
from dataclasses import replace
from itertools import pairwise

from fallow.formats.collection import CONFIG, time_of
from fallow.ingest.inputs import Inputs
from fallow.ingest.site import site_of, snapshot_at
from fallow.model.cluster import Cluster
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.history import History
from fallow.slurm.site import Site

_MOST_SNAPSHOTS = 40


def with_earlier_settings(site: Site, inputs: Inputs, history: History, cluster: Cluster | None, period: Span) -> Site:
    """The site with the configurations that held earlier in the period, from the source's snapshots."""
    times = sorted(taken for taken, files in history.snapshots.items() if CONFIG in files)
    times = [taken for taken, later in pairwise(times) if time_of(later) > period[0]] + times[-1:]
    # Each snapshot is slow to read, so of hundreds only some are.
    times = times[::-1][:: 1 + len(times) // _MOST_SNAPSHOTS][::-1]
    eras, later = [], site
    for taken, following in reversed(list(pairwise(times))):
        found = site_of(inputs, snapshot_at(history.snapshots, taken), cluster)
        if not _schedule_alike(found, later):
            changed = _changed_at(
                found, later, history.snapshots[following][CONFIG], time_of(taken), time_of(following)
            )
            eras.append((changed, later := found))
    first = time_of(times[0]) if times else period[1]
    if later.module and period[0] < later.module.since <= first:
        eras.append((later.module.since, replace(later, module=None)))
    return replace(site, earlier=tuple(era for era in reversed(eras) if era[0] > period[0]))


def _schedule_alike(one: Site, other: Site) -> bool:
    """Whether two configurations would give the same schedule. New users, accounts and QOS are no change."""

    def parts(site: Site) -> dict[object, object]:
        named = {(found.account, found.user): found for found in site.associations}
        whole = site.scheduling, site.module, site.enforces_limits, site.preempts_by, site.preempt_mode
        partitions = [((name,), found) for name, found in site.partitions.items()]
        return dict([(None, whole), *named.items(), *site.qos.items(), *partitions])

    first, second = parts(one), parts(other)
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _changed_at(before: Site, after: Site, config: str, since: int, until: int) -> int:
    """When Slurm last read slurm.conf or the module changed, if that lies between two snapshots. Else `since`."""
    read = re.match(r"Configuration data as of ([0-9]{1,11})\n", config)
    moments = [int(read[1])] if read and before.scheduling != after.scheduling else []
    moments += [after.module.since] if after.module and after.module != before.module else []
    return next((moment for moment in moments if since < moment <= until), since)
