"""Setting up the stand-in for today's scheduler, for each command that replays."""

from datetime import datetime

from fallow.config import load_settings
from fallow.ingest.site import stated_site
from fallow.model.history import History
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions
from fallow.model.scope import Scope
from fallow.recommend.caveats import inference_notices
from fallow.recommend.window import latest_part
from fallow.replay.policies import Policy
from fallow.replay.problem import prepare
from fallow.replay.slurm.baseline import Baseline, establish
from fallow.slurm.site import Site


def as_policy(policy: Policy | str | None) -> Policy:
    return policy if isinstance(policy, Policy) else Policy.named(policy or "slurm")


def site_of(
    history: History,
    scope: Scope,
    slurm: SlurmOptions,
    cluster: ClusterOptions | None,
    reading: ReadOptions | None,
    before: datetime | None = None,
) -> Site:
    timezone = (reading and reading.timezone) or load_settings().timezone
    return stated_site(slurm, cluster or ClusterOptions(), history, scope.cluster, timezone=timezone, before=before)


def baseline_for_search(
    scope: Scope, where: Filter, site: Site, policy: Policy, *, calibrated: bool, changed: datetime | None = None
) -> tuple[Baseline, Scope, list[Notice]]:
    """With the part of the log that it covers."""
    scope, cut = (scope, []) if changed else latest_part(scope, where)
    problem = prepare(scope.jobs, scope.cluster, policy.placement)
    moment = int(changed.timestamp()) if changed else None
    today = establish(problem, scope, site, policy, calibrated=calibrated, changed=moment)
    return today, scope, [*cut, *problem.notices, *today.notices, *inference_notices(today.model, scope.resource)]
