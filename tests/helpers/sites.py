"""Generated sites for tests of what Fallow writes: their settings, and a runner that replays a log on them."""

from dataclasses import fields, replace
from functools import cache

import fallow
from fallow.api.baseline import baseline_for_search
from fallow.api.inputs import read_history, scope_of
from fallow.api.measurements import jobs_with_needs
from fallow.ingest.inputs import Inputs
from fallow.ingest.site import stated_site
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.slurm_files.writing import write_for_slurm
from fallow.replay.changes.base import all_kinds
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.run import replay
from helpers.light_log import NODES, mixed
from helpers.support import HOUR, write_sacct

# The cluster of busy_log.
HARDWARE = "NodeName=n[1-6] CPUs=8 Gres=gpu:4\nPartitionName=gpu Nodes=n[1-6] Default=YES\n"
PLAIN = "ClusterName=lab\nPriorityType=priority/multifactor\nAccountingStorageTRES=gres/gpu\n" + HARDWARE
LIMITS = "AccountingStorageEnforce=limits\n"
_QOS = "Name Priority Flags PreemptMode GrpTRESMins GrpWall MaxTRESPU MinTRES MinPrioThres"
_ASSOCIATIONS = "Cluster Account User ParentName Share QOS DefQOS GrpTRESMins GrpWall MinPrioThres"


def changes(**settings):
    """From settings as JSON has them."""
    own = (
        {f.name: settings[f.name] for f in fields(kind) if settings.get(f.name) not in (None, kind.unset.get(f.name))}
        for kind in all_kinds()
    )
    return ChangeSet(*(kind(**given) for kind, given in zip(all_kinds(), own, strict=True) if given))


EVERY_LEVER = changes(
    head_start_s=HOUR, predictor="learned", age_factor=4, fair_share_s=HOUR, small_first_s=HOUR,
    bf_job_part_count_reserve=2, bf_min_age_reserve_s=60, bf_window_s=48 * HOUR, bf_resolution_s=120,
    bf_interval_s=1, bf_max_job_test=900, bf_max_job_user=50, packing=True, short_pool_pct=10, short_pool_s=HOUR,
    user_cap=14,
)  # fmt: skip


def _listing(columns, rows):
    cells = ([row.get(column, "") for column in columns.split()] for row in rows)
    return "".join("|".join(map(str, line)) + "\n" for line in (columns.split(), *cells))


def qos_listing(**qos):
    return _listing(_QOS, [{"Name": name} | row for name, row in ({"normal": {}} | qos).items()])


def association_listing(users=12, clusters=("lab",), **root):
    rows = [{"Account": "root"} | root, {"Account": "a1", "ParentName": "root"}]
    rows += [{"Account": "a1", "User": f"user-{nth}"} for nth in range(users)]
    return _listing(_ASSOCIATIONS, [{"Cluster": name, "QOS": "normal"} | row for name in clusters for row in rows])


def saved(folder, *texts):
    """The first text is slurm.conf, which also describes the cluster."""
    files = [folder / ("slurm.conf" if nth == 0 else f"listing{nth}.txt") for nth in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    return files


def options(folder, *texts, version="24.11.5"):
    conf, *listings = saved(folder, *texts)
    return ["--cluster", conf, f"--slurm-version={version}", *(f"--slurm-config={file}" for file in listings)]


def scope_for(source, cluster=None):
    inputs = Inputs.of(source, cluster=cluster)
    return scope_of(inputs, read_history(inputs))


def runner_for(source, cluster=None, files=(), version=None, *, placement=None, refresh_s=HOUR):
    inputs = Inputs.of(source, cluster=cluster, slurm=fallow.SlurmOptions(tuple(files), version, calibrate=False))
    scope = scope_of(inputs, history := read_history(inputs))
    scope = replace(scope, jobs=jobs_with_needs(inputs, history, scope.jobs, print))
    site, policy = stated_site(inputs, history, scope.cluster), fallow.Policy.named("slurm", placement=placement)
    return TrialRunner(*baseline_for_search(inputs, history, scope, site, policy, refresh_s)[:2])


def runner_on(log, folder, *texts, version="24.11.5", **more):
    conf, *listings = saved(folder, *texts)
    return runner_for(log, fallow.ClusterOptions(conf), listings, version, **more)


def write_advice(out, runner, change, plan, table):
    """The folder for a change and a plan that the test has chosen, around another log's figures."""
    written = write_for_slurm(change, plan, runner)
    assert written.missing == ()
    fallow.write_recommendation(replace(_some_result(out.parent), table=table, **written._asdict()), out)
    return written


@cache
def _some_result(folder):
    (folder / "nodes.conf").write_text(NODES)
    log = write_sacct(folder / "mixed", mixed(1, 500))
    return fallow.recommend_changes(log, cluster=fallow.ClusterOptions(folder / "nodes.conf"))


def runner_of(folder, rows, *, pooled=False):
    """For rows of light_log."""
    return runner_on(
        write_sacct(folder / "log", rows),
        folder,
        NODES,
        version=None,
        placement="pool" if pooled else None,
        refresh_s=60,
    )


def shared(runner, plan=None):
    return replay(replace(runner.today, sharing=plan or fallow.SharingPlan()))
