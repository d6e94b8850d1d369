"""Seeded, contended GPU workloads, and running them on a real Slurm with a fast clock."""

import os
import random
import re
import shlex
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from unittest.mock import patch

from fallow import collect_history
from helpers.slurm_cluster import running_slurm

SPEED = 60
CALC_PERIOD_S = 300
NODES, GPUS_PER_NODE = 4, 4
ACCOUNTS = ("chem", "ml", "bio", "astro")
# Slurm's own scheduling defaults. Time-outs are long, because a fast clock shortens them.
DEFAULTS = """
SchedulerParameters=bf_interval=30
PriorityType=priority/basic
PriorityCalcPeriod=5
PriorityWeightAge=0
PriorityWeightFairshare=0
PriorityWeightQOS=0
BatchStartTimeout=600
SlurmdTimeout=3000
JobAcctGatherType=jobacct_gather/none
Prolog=/bin/true
"""
# Where a 30 s timer falls can change many starts. A shorter one leaves less to chance.
PROMPT = "SchedulerParameters=bf_interval=5\n"
MULTIFACTOR = """
PriorityType=priority/multifactor
PriorityMaxAge=2:00:00
PriorityDecayHalfLife=1:00:00
PriorityWeightAge=10000
PriorityWeightFairshare=4000
PriorityWeightJobSize=2000
PriorityWeightQOS=2000
PriorityWeightTRES=GRES/gpu=1000
"""
# A second partition on half of the nodes, which goes first.
OVERLAPPING = "PartitionName=urgent Nodes=a[1-2] PriorityTier=2 MaxTime=2-0\n"


@dataclass(frozen=True)
class Job:
    at_s: int
    run_s: int
    options: tuple[str, ...]


def workload(seed, count=100, *, load=2.0, mean_run_s=300, urgent=False, careless=False):
    """Jobs of 1 to 8 GPUs, offering `load` times what the cluster can do. Jobs of one name run about equally long.

    If users are `careless`, as real ones are, run times differ far more and all jobs ask for the same limit.
    """
    chance = random.Random(seed)
    scales = (0.1, 0.15, 0.25, 1, 3.5) if careless else (0.2, 0.4, 0.8, 1.4, 2.2)
    lengths = {f"task{nth}": scale * mean_run_s for nth, scale in enumerate(scales)}
    drawn = []
    for _ in range(count):
        name = chance.choice(list(lengths))
        run_s = round(lengths[name] * chance.uniform(0.7, 1.3))
        gpus = chance.choices((1, 2, 3, 4, 8), (45, 25, 8, 16, 3))[0]
        nodes = -(-gpus // GPUS_PER_NODE)
        options = (
            *("-J", name, "-A", chance.choices(ACCOUNTS, (5, 3, 2, 1))[0]),
            *("-p", "urgent" if chance.random() < 0.15 and urgent and gpus < 4 else "a100"),
            *("--qos", "high" if chance.random() < 0.2 else "normal"),
            *(f"-N{nodes}", f"-c{gpus // nodes * chance.choice((4, 6, 8))}", f"--gres=gpu:{gpus // nodes}"),
            f"-t{60 if careless else int(run_s * chance.uniform(1.2, 4) / 60) + 2}",
        )
        drawn.append((run_s, gpus, options))
    span_s = sum(run_s * gpus for run_s, gpus, _ in drawn) / (NODES * GPUS_PER_NODE * load)
    times = sorted(round(chance.uniform(0, span_s)) for _ in drawn)
    return [Job(at_s - times[0], run_s, options) for at_s, (run_s, _, options) in zip(times, drawn, strict=True)]


@contextmanager
def fast_slurm(extra="", advice=None):
    with running_slurm(DEFAULTS + extra, speed=SPEED, a100_nodes=NODES, advice=advice) as slurm:
        accounts = ",".join(ACCOUNTS[2:])
        setup = (
            f"add account {accounts}", f"add user slurm account={accounts}", "add qos high priority=10",
            "modify account ml set fairshare=2", "modify user slurm set qos+=high",
        )  # fmt: skip
        slurm("sh", "-c", "; ".join(f"sacctmgr -i {command}" for command in setup))
        for script in slurm.folder.glob("etc/sacctmgr.sh"):
            slurm("sh", "-e", script)
        with patch.dict(os.environ, PATH=f"{slurm.clients()}:{os.environ['PATH']}"):
            yield slurm


def clock(slurm):
    return datetime.fromtimestamp(int(slurm("date", "+%s")), UTC)


def run_workload(slurm, jobs, out):
    """Submit each job at its time, wait for all to end, and save what Slurm recorded as a collection."""
    since = clock(slurm)
    config = slurm("env", "SLURM_TIME_FORMAT=%s", "scontrol", "show", "config").decode()
    booted = int(re.search(r"BOOT_TIME *= (\d+)", config)[1])
    # The model's priority timer starts with the first job. This also gives new associations their first rank.
    began = booted + ((int(since.timestamp()) - booted) // CALC_PERIOD_S + 2) * CALC_PERIOD_S + 3
    lines = ["at() { left=$((began + $1 - $(date +%s))); [ $left -le 0 ] || sleep $left; }", f"began={began}"]
    for job in jobs:
        command = ["sbatch", "-Q", "-o", "/dev/null", *job.options, "--wrap", f"exec sleep {job.run_s}"]
        lines.append(f"at {job.at_s}; {shlex.join(command)}")
    lines += ['while [ -n "$(squeue -h)" ]; do sleep 60; done', "sleep 120"]
    (slurm.folder / "work/submit.sh").write_text("\n".join(lines) + "\n")
    slurm("sh", "-e", "submit.sh", timeout=2400)
    collect_history(out, since=since, now=clock(slurm))
    return out
