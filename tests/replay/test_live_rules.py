"""A small case for each rule of the Slurm model, against a real Slurm on a fast clock. Each has nodes of its own."""

import os
import shlex
import threading
import time
from datetime import UTC, datetime
from unittest.mock import patch

import polars as pl
import pytest
from helpers.busy_site import install_module, sleeping, with_nodes, write_script
from helpers.slurm_cluster import RELEASES, running_slurm
from helpers.slurm_workload import DEFAULTS, clock
from helpers.support import FULL

import fallow

SPEED, CHANGE_AT, SLACK = 40, 14, 4
CONF = """
SchedulerParameters=bf_interval=10,bf_max_job_array_resv=2,bf_max_job_part=4
PriorityType=priority/multifactor
PriorityCalcPeriod=1
PriorityMaxAge=10:00:00
PriorityWeightAge=6000
PriorityWeightFairshare=100000
AccountingStorageEnforce=associations,limits,qos,safe
PreemptMode=SUSPEND,GANG
"""
ONE_NODE = """
    array throttle dependency drain requeue cancel exclusive first second runmins budget maxtime accrue usage module
    change
""".split()
NODES = {name: f"a{nth}" for nth, name in enumerate(ONE_NODE, 3)} | {"feature": "a[1-2]"}
HIGH = "PriorityTier=5 PreemptMode=OFF MaxTime=100"
PARTITIONS = [
    *(f"{name} Nodes={nodes} {HIGH}" for name, nodes in NODES.items()),
    f"suspend Nodes=c1 {HIGH} OverSubscribe=FORCE:1",
    "unused Nodes=g[1-2]",
    f"low-requeue Nodes={NODES['requeue']} PreemptMode=REQUEUE GraceTime=480",
    f"low-cancel Nodes={NODES['cancel']} PreemptMode=CANCEL QOS=exempt",
    "low-suspend Nodes=c1 PreemptMode=SUSPEND OverSubscribe=FORCE:1",
]
ACCOUNTING = (
    "add account runmins,budget,heavy,light",
    "add user slurm account=runmins,budget,heavy,light",
    "add qos requeue preemptmode=requeue gracetime=480",
    "add qos cancel preemptmode=cancel",
    "add qos suspend preemptmode=suspend",
    "add qos exempt preemptexempttime=00:12:00",
    "add qos accrue MaxJobsAccruePU=1",
    "add qos change MaxJobsPU=1",
    "add qos wall MaxWall=50",
    "modify qos normal set preempt=requeue,cancel,suspend",
    "modify user slurm set qos+=requeue,cancel,suspend,accrue,change,wall",
    "modify account runmins set GrpTRESRunMins=gres/gpu=50",
    "modify account budget set GrpTRESMins=gres/gpu=60",
)


def job(at, run, gpus, limit, *options, starts):
    """In minutes. `starts` has the start of each of the job's runs, or of each of its tasks."""
    return at, run, (f"--gres=gpu:{gpus}" if gpus else "-c64", f"-t{limit}", *options), starts


# Without its rule, each case would give some job a start that is at least twice SLACK away.
CASES = {
    "array": [
        job(0, 16, 3, 20, starts=[0]),
        job(1, 1, 4, 5, "--array=1-6", starts=[16, 17, 18, 19, 21, 22]),
        job(3, 3, 1, 5, starts=[3]),
    ],
    "throttle": [job(0, 9, 1, 20, "--array=1-4%2", starts=[0, 0, 9, 9])],
    "dependency": [job(0, 10, 1, 20, starts=[0]), job(1, 3, 1, 20, "-dafterok:$last", starts=[10])],
    "drain": [
        job(1, 3, 1, 30, starts=[25]),
        job(2, 3, 1, 5, starts=[2]),
        job(3, 3, 1, 5, "--reservation=work", starts=[15]),
    ],
    "requeue": [job(0, 15, 4, 40, "-plow-requeue", "-qrequeue", starts=[0, 18]), job(2, 8, 4, 20, starts=[10])],
    "cancel": [job(0, 30, 4, 31, "-plow-cancel", "-qcancel", starts=[0]), job(2, 5, 4, 20, starts=[12])],
    "suspend": [
        job(0, 12, 0, 40, "-plow-suspend", "-qsuspend", starts=[0]),
        job(3, 10, 0, 20, starts=[3]),
        job(5, 2, 0, 20, "-plow-suspend", "-qsuspend", starts=[22]),
    ],
    "feature": [job(0, 12, 4, 20, starts=[0]), job(2, 3, 4, 20, "-Cib", starts=[12])],
    "exclusive": [job(0, 12, 1, 20, "--exclusive", starts=[0]), job(2, 3, 1, 20, starts=[12])],
    "first": [
        job(0, 26, 3, 30, starts=[0]),
        job(0, 13, 4, 20, "-psecond", starts=[0]),
        job(2, 3, 4, 20, "-pfirst,second", starts=[13]),
        job(4, 3, 1, 60, starts=[13]),
    ],
    "runmins": [job(0, 30, 1, 40, "-Arunmins", starts=[0]), job(2, 3, 1, 30, "-Arunmins", starts=[20])],
    "budget": [job(0, 12, 1, 50, "-Abudget", starts=[0]), job(2, 3, 1, 30, "-Abudget", starts=[12])],
    "maxtime": [
        job(0, 20, 3, 25, starts=[0]),
        job(1, 1, 4, 200, starts=[]),
        job(2, 1, 4, 60, "-qwall", starts=[]),
        job(4, 3, 1, 60, starts=[4]),
    ],
    "accrue": [
        job(0, 14, 4, 20, starts=[0]),
        job(1, 9, 4, 20, "-qaccrue", starts=[14]),
        job(2, 2, 4, 20, "-qaccrue", starts=[32]),
        job(7, 9, 4, 20, starts=[23]),
    ],
    "usage": [
        job(-9, 5, 4, 20, "-Aheavy", starts=[]),
        job(0, 8, 4, 20, starts=[0]),
        job(2, 2, 4, 20, "-Aheavy", starts=[18]),
        job(4, 10, 4, 20, "-Alight", starts=[8]),
    ],
    "module": [job(0, 8, 4, 20, starts=[0]), job(2, 2, 4, 90, starts=[18]), job(4, 10, 4, 12, starts=[8])],
    "change": [job(0, 28, 1, 40, "-qchange", starts=[0]), job(2, 3, 1, 20, "-qchange", starts=[CHANGE_AT + 1])],
}
SITES = [(release, plugin) for release in RELEASES for plugin in ("partition_prio", "qos")]


def commands():
    reserve = "scontrol create reservation users=slurm reservation=work starttime=now+1500seconds duration=10"
    yield -600, f"{reserve} nodes={NODES['drain']}"
    for name, jobs in CASES.items():
        for nth, (at, run, options, _) in enumerate(jobs):
            script = shlex.quote(sleeping(60 * run, 60 * ("-qsuspend" in options)))
            words = " ".join(options).replace("$last", f"${name}{nth - 1}")
            yield (
                60 * at,
                f"{name}{nth}=$(sbatch --parsable -o /dev/null -J {name}{nth} -p{name} {words} --wrap {script})",
            )
    yield 60 * 37, "true"


@pytest.fixture(scope="module", params=SITES if FULL else [SITES[3]], ids="-".join)
def starts(request, tmp_path_factory):
    """The minutes at which each job's runs started, by its name: in Slurm and in the replay."""
    (release, plugin), sources = request.param, [tmp_path_factory.mktemp("rules") / name for name in ("a.zip", "b.zip")]
    conf = f"{DEFAULTS}{CONF}PreemptType=preempt/{plugin}\n"
    with running_slurm(conf, speed=SPEED, a100_nodes=len(NODES) + 1, release=release) as slurm:
        slurm("sh", "-ec", "; ".join(f"sacctmgr -i {command}" for command in ACCOUNTING))
        install_module(
            slurm, 'predictor = "limit",\nhead_start = 3000,\nlarge_s = 300,\ngpus = 78,\npartitions = "module",\n'
        )
        partitions = "".join(f"PartitionName={line}\n" for line in PARTITIONS)
        slurm.restart(lambda text: with_nodes(text, {"a1": "eth Weight=9", "a2": "ib"}, partitions))
        began = int(clock(slurm).timestamp()) + 660
        since = datetime.fromtimestamp(began - 60, UTC)
        write_script(slurm, began, sorted(commands(), key=lambda timed: timed[0]))
        submitter = threading.Thread(target=slurm, args=("sh", "-e", "submit.sh"), kwargs={"timeout": 600})
        submitter.start()
        with patch.dict(os.environ, PATH=f"{slurm.clients()}:{os.environ['PATH']}"):
            time.sleep((660 + 60 * (CHANGE_AT - 3)) / SPEED)
            fallow.collect_history(sources[0], since=since, now=clock(slurm))
            slurm("sacctmgr", "-i", "modify", "qos", "change", "set", "MaxJobsPU=2")
            submitter.join()
            fallow.collect_history(sources[1], since=since, now=clock(slurm))
    real = fallow.read_jobs(sources).select("job_id", "name", pl.col("start").dt.epoch("s"))
    replayed = fallow.simulate_policy(sources, policy="slurm").schedule.join(real.unique("job_id"), on="job_id")
    minutes = ((pl.col("start") - began) / 60).drop_nulls().sort()
    return [dict(runs.group_by("name").agg(minutes).iter_rows()) for runs in (real, replayed)]


@pytest.mark.parametrize("name", CASES)
def test_slurm_and_the_model_follow_the_rule(name, starts):
    real, replayed = starts
    for nth, (*_, expected) in enumerate(CASES[name]):
        own = real.get(f"{name}{nth}", [])
        assert replayed.get(f"{name}{nth}", []) == pytest.approx(own, abs=SLACK)
        # Some releases requeue a job a second time after a grace time.
        assert own[: len(expected) or None] == pytest.approx(expected, abs=SLACK + 2)
