"""Setting up the stand-in for today's scheduler, for each command that replays."""

from datetime import datetime

from fallow.config import load_settings
from fallow.ingest.site import stated_site
from fallow.model.history import History
from fallow.model.options import ClusterOptions, ReadOptions, SlurmOptions
from fallow.model.scope import Scope
from fallow.replay.policies import Policy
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
