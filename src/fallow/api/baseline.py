"""Setting up the baseline, which models today's scheduler, for each command that replays."""

from datetime import datetime

import polars as pl

from fallow.ingest.inputs import Inputs
from fallow.ingest.site import stated_usage
from fallow.ingest.site_history import with_earlier_settings
from fallow.model.jobs.history import History
from fallow.model.jobs.scope import Scope
from fallow.model.notices import Notice
from fallow.recommend.evaluation.caveats import inference_notices
from fallow.recommend.evaluation.window import latest_part
from fallow.replay.calibration.baseline import Baseline, establish
from fallow.replay.policies import Policy
from fallow.replay.scenario import build_scenario
from fallow.replay.slurm.usage import opening_usage
from fallow.sharing.interference import site_pairs
from fallow.slurm.site import Site


def as_policy(policy: Policy | str | None) -> Policy:
    return policy if isinstance(policy, Policy) else Policy.named(policy or "slurm")


def site_over_time(inputs: Inputs, history: History, scope: Scope, site: Site) -> Site:
    return with_earlier_settings(site, inputs, history, scope.cluster, scope.period) if scope.period else site


def usage_at_opening(history: History, scope: Scope, site: Site) -> pl.DataFrame | None:
    """What users had used before the scope's jobs. None unless the period's start is known."""
    if not (scope.period and scope.opening_is_known):
        return None
    opening, listed = scope.period[0], stated_usage(history, scope.period[0])
    # What sshare shows beyond the log is older usage only if the log reaches up to the listing.
    is_covered = listed and any(begin <= opening and listed[0] <= end for begin, end in history.covers)
    return opening_usage(history.jobs, site, opening, listed if is_covered else None)


def baseline_for_search(
    inputs: Inputs,
    history: History,
    scope: Scope,
    site: Site,
    policy: Policy,
    refresh_s: int | None,
    changed: datetime | None = None,
) -> tuple[Baseline, Scope, list[Notice]]:
    """The baseline, the part of the log that it covers, and notices. `changed` is the time of a change to judge."""
    scope, cut = (scope, []) if changed else latest_part(scope, inputs.where)
    site = site if changed else site_over_time(inputs, history, scope, site)
    pairs, usage = site_pairs(inputs.settings), usage_at_opening(history, scope, site)
    today = build_scenario(scope, site, policy, refresh_s=refresh_s, pairs=pairs, usage=usage)
    moment = int(changed.timestamp()) if changed else None
    baseline = establish(today, scope, calibrated=inputs.slurm.calibrate, changed=moment)
    inferred = [*inference_notices(baseline.model, scope.resource), *baseline.about_unused(is_kept=False)]
    return baseline, scope, [*cut, *today.workload.notices, *baseline.notices, *inferred]
