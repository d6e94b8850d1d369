"""Setting up the baseline, which models today's scheduler, for each command that replays."""

from datetime import datetime

from fallow.ingest.inputs import Inputs
from fallow.model.jobs.scope import Scope
from fallow.model.notices import Notice
from fallow.recommend.evaluation.caveats import inference_notices
from fallow.recommend.evaluation.window import latest_part
from fallow.replay.calibration.baseline import Baseline, establish
from fallow.replay.policies import Policy
from fallow.replay.scenario import build_scenario
from fallow.sharing.interference import site_pairs
from fallow.slurm.site import Site


def as_policy(policy: Policy | str | None) -> Policy:
    return policy if isinstance(policy, Policy) else Policy.named(policy or "slurm")


def baseline_for_search(
    inputs: Inputs, scope: Scope, site: Site, policy: Policy, refresh_s: int, changed: datetime | None = None
) -> tuple[Baseline, Scope, list[Notice]]:
    """The baseline, the part of the log that it covers, and notices. `changed` is the time of a change to judge."""
    scope, cut = (scope, []) if changed else latest_part(scope, inputs.where)
    today = build_scenario(scope, site, policy, refresh_s=refresh_s, pairs=site_pairs(inputs.settings))
    moment = int(changed.timestamp()) if changed else None
    baseline = establish(today, scope, calibrated=inputs.slurm.calibrate, changed=moment)
    inferred = inference_notices(baseline.model, scope.resource)
    return baseline, scope, [*cut, *today.workload.notices, *baseline.notices, *inferred]
