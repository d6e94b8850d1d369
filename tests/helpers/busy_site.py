"""A real Slurm that uses every rule of the model at once, and seeded workloads for it. All of it is generated."""

import os
import random
import shlex
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.resources import files
from unittest.mock import patch

from fallow import collect_history
from fallow.recommend.slurm_files.submit_module import HOOK
from helpers.slurm_cluster import running_slurm
from helpers.slurm_workload import DEFAULTS, SPEED, clock

HOUR = 3600
WARM_UP_S, SPAN_S, CHANGE_AT_S = HOUR, 12 * HOUR, 6 * HOUR
ACCOUNTS = ("chem", "ml", "bio", "phys")
_CONF = """
SchedulerParameters=bf_interval=30,bf_continue,bf_window=2880,bf_max_job_user=200
PriorityType=priority/multifactor
PriorityMaxAge=6:00:00
PriorityDecayHalfLife=6:00:00
PriorityWeightAge=6000
PriorityWeightFairshare=4000
PriorityWeightQOS=2000
PriorityWeightPartition=500
AccountingStorageEnforce=associations,limits,qos,safe
PreemptMode=SUSPEND,GANG
PreemptExemptTime=00:02:00
"""
# The victims' modes are the partitions' or the QOS', by the plugin.
_PARTITIONS = """
PartitionName=gpu Nodes=g[1-2] Default=YES MaxTime=4:00:00 PriorityTier=5 PriorityJobFactor=2 PreemptMode=OFF
PartitionName=a100 Nodes=a[1-4] MaxTime=6:00:00 PriorityTier=5 PreemptMode=OFF TRESBillingWeights=CPU=1.0,GRES/gpu=30
PartitionName=owner Nodes=a[1-2] MaxTime=2-0 PriorityTier=10 PreemptMode=OFF
PartitionName=scavenge Nodes=a[1-4],g[1-2] MaxTime=3:00:00 PriorityTier=1 PreemptMode=REQUEUE GraceTime=120
PartitionName=spot Nodes=a[3-4] MaxTime=3:00:00 PriorityTier=1 PreemptMode=CANCEL
PartitionName=cpu Nodes=c1 MaxTime=7-0 PriorityTier=5 PreemptMode=OFF OverSubscribe=FORCE:1
PartitionName=batch Nodes=c1 MaxTime=7-0 PriorityTier=1 PreemptMode=SUSPEND OverSubscribe=FORCE:1
"""
_NODES = {"a1": "ib,big Weight=20", "a2": "ib,big Weight=20", "a3": "small Weight=10", "a4": "small Weight=10"}
_ACCOUNTING = (
    "add account bio,phys",
    "add user slurm account=bio,phys",
    "add qos scavenge priority=1 preemptmode=requeue gracetime=120",
    "add qos spot priority=0 preemptmode=cancel",
    "add qos batch priority=1 preemptmode=suspend",
    "modify qos normal set priority=20 preempt=scavenge,spot,batch MaxJobsAccruePA=6 MaxTRESPA=gres/gpu=14",
    "add qos debug priority=100 preempt=scavenge,spot MaxWall=30 MaxJobsPU=2",
    "modify user slurm set qos+=scavenge,spot,batch,debug",
    "modify account ml set fairshare=2",
    "modify account bio set GrpTRESRunMins=gres/gpu=400",
    "modify account phys set GrpTRESMins=gres/gpu=1400",
)
_CHANGE = ("modify account chem set fairshare=6", "modify qos normal set MaxTRESPA=gres/gpu=10")
_MODULE = 'predictor = "limit",\nhead_start = 800,\nlarge_s = 900,\ngpus = 22,\ncpus = 256,\n'


@contextmanager
def busy_slurm(release, *, by_qos):
    plugin = f"PreemptType=preempt/{'qos' if by_qos else 'partition_prio'}\n"
    with running_slurm(DEFAULTS + _CONF + plugin, speed=SPEED, a100_nodes=4, release=release) as slurm:
        slurm("sh", "-ec", "; ".join(f"sacctmgr -i {command}" for command in _ACCOUNTING))
        install_module(slurm, _MODULE)
        slurm.restart(lambda conf: with_nodes(conf, _NODES, _PARTITIONS))
        with patch.dict(os.environ, PATH=f"{slurm.clients()}:{os.environ['PATH']}"):
            yield slurm


def install_module(slurm, settings):
    etc = slurm.folder / "etc"
    module = files("fallow.recommend").joinpath("templates/fallow.lua").read_text()
    module = module.replace("--SETTINGS\n", settings).replace('mode = "log"', 'mode = "apply"')
    (etc / "fallow.lua").write_text(module.replace("/etc/slurm", str(etc)))
    (etc / "fallow-table.tsv").write_text("fallow-table\t1\t9999999999\t0\t0\nend\t0\n")
    with (etc / "job_submit.lua").open("a") as script:
        script.write("\n".join(HOOK).replace("/etc/slurm", str(etc)) + "\n")


def sleeping(run_s, step_s=None):
    """A job's script. A suspended `sleep` would go on counting, so a job that may be suspended sleeps in steps."""
    if not step_s:
        return f"exec sleep {run_s}"
    return f"i=0; while [ $i -lt {run_s // step_s} ]; do sleep {step_s}; i=$((i+1)); done"


def with_nodes(conf, features, partitions):
    """slurm.conf with these features of nodes, and with other partitions."""
    lines = [line for line in conf.split("\n") if not line.startswith("PartitionName=")]
    more = {f"NodeName={node}": f" Features={text}" for node, text in features.items()}
    return "\n".join(line + more.get(line.partition(" ")[0], "") for line in lines) + partitions


def commands(seed):
    """(seconds from the start of the warm-up, shell command), in order."""
    chance, total = random.Random(seed), WARM_UP_S + SPAN_S
    pick = chance.choice

    def job(run_s, *options, account=None, most_minutes=180, steps=False):
        minutes = min(most_minutes, int(run_s * chance.uniform(1.2, 4) / 60) + 3)
        script = sleeping(run_s, 120 * steps)
        owner = account or chance.choices(ACCOUNTS, (3, 4, 2, 2))[0]
        return shlex.join(
            ["sbatch", "--parsable", "-o", "/dev/null", "-A", owner, f"-t{minutes}", *options, "--wrap", script]
        )

    def gpus(*counts):
        count = pick(counts)
        return f"--gres=gpu:{count}", f"-c{4 * count}", f"--mem={16 * count}G"

    def length(mean_s):
        return int(min(7200, 180 + chance.expovariate(1 / mean_s)))

    def array():
        tasks = f"--array=1-{chance.randint(8, 30)}{pick(['%2', '%4', '%6', ''])}"
        return job(length(300), "-pa100", tasks, *gpus(1))

    def pipeline():
        first = job(length(600), "-pa100", *gpus(1, 2))
        return f"id=$({first}); " + job(length(500), "-pa100", "-dafterok:ID", *gpus(1)).replace("ID", "$id")

    kinds = {
        lambda: job(length(1100), "-pa100", *gpus(1, 1, 1, 2, 2, 4)): 60,
        lambda: job(length(1100), "-pgpu", *gpus(1, 1, 2)): 35,
        lambda: job(length(900), "-pa100,gpu", *gpus(1, 2)): 25,
        lambda: job(length(900), "-pa100", "-C", pick(["ib", "small", "ib&big", "big|small"]), *gpus(1, 2)): 22,
        lambda: job(length(900), "-pa100", "-N2", "-Cib", *gpus(2, 4)): 4,
        lambda: job(length(700), "-pa100,gpu", "--exclusive", *gpus(1)): 8,
        lambda: job(length(1200), "-powner", *gpus(1, 2, 4), account="chem"): 16,
        lambda: job(min(length(200), 900), "-pa100", "-qdebug", *gpus(1), most_minutes=30): 20,
        lambda: job(length(1300), "-pscavenge", "-qscavenge", *gpus(1, 1, 2)): 55,
        lambda: job(length(900), "-pspot", "-qspot", *gpus(1)): 12,
        lambda: job(length(700), "-pcpu", f"-c{pick([16, 32])}", "--mem=16G"): 20,
        lambda: job(length(1500), "-pbatch", "-qbatch", f"-c{pick([16, 32])}", "--mem=16G", steps=True): 22,
        array: 9,
        pipeline: 10,
    }
    found = [(chance.randrange(total), kind()) for kind, count in kinds.items() for _ in range(count * 5 // 4)]
    maintenance, course = (WARM_UP_S + chance.randrange(*hours) * HOUR // 2 for hours in ((15, 20), (4, 9)))
    found += [
        (course + chance.randrange(-600, 2400), job(300, "-pa100", "--reservation=course", *gpus(1), most_minutes=10))
        for _ in range(8)
    ]
    reserve = "scontrol create reservation users=slurm reservation={} starttime=now+{}seconds duration={} {}"
    found += [
        (0, reserve.format("maint", maintenance, 40, "flags=maint nodes=ALL")),
        (0, reserve.format("course", course, 60, "nodes=a4")),
    ]
    return sorted(found)


def write_script(slurm, began, timed):
    """work/submit.sh, which runs each command so many seconds after `began`."""
    lines = ["at() { left=$((began + $1 - $(date +%s))); [ $left -le 0 ] || sleep $left; }", f"began={began}"]
    lines += [f"at {at_s}; {command} >/dev/null" for at_s, command in timed]
    (slurm.folder / "work/submit.sh").write_text("\n".join(lines) + "\n")


def record(release, seed, first, second):
    """Run a workload. `first` is collected just before the limits and shares change, and `second` at the end."""
    with busy_slurm(release, by_qos=seed % 2 == 0) as slurm:
        began = int(clock(slurm).timestamp()) + 300
        since = datetime.fromtimestamp(began + WARM_UP_S, UTC)
        # Work that the budget holds back, or that missed its reservation, is not waited for.
        write_script(slurm, began, [*commands(seed), (WARM_UP_S + SPAN_S + HOUR, "true")])

        def change():
            time.sleep((300 + WARM_UP_S + CHANGE_AT_S) / SPEED)
            collect_history(first, since=since, now=clock(slurm))
            slurm("sh", "-ec", "; ".join(f"sacctmgr -i {command}" for command in _CHANGE))

        changer = threading.Thread(target=change)
        changer.start()
        slurm("sh", "submit.sh", timeout=2400)
        changer.join()
        collect_history(second, since=since, now=clock(slurm))
