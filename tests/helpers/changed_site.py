"""A real Slurm of five nodes and a spare one, before and after a change that `fallow whatif` wrote."""

import os
import random
from contextlib import contextmanager
from unittest.mock import patch

import fallow
from helpers.busy_site import with_nodes
from helpers.slurm_cluster import running_slurm
from helpers.slurm_workload import ACCOUNTS, DEFAULTS, MULTIFACTOR, SPEED, Job

GPUS, SHORT_MINUTES = 20, 15
_PARTITION = "PartitionName=a100 Nodes=a[1-5] Default=YES MaxTime=2-0\n"


@contextmanager
def site(release, *, speed=SPEED):
    with running_slurm(DEFAULTS + MULTIFACTOR, speed=speed, a100_nodes=6, release=release) as slurm:
        accounts = ",".join(ACCOUNTS[2:])
        slurm("sh", "-ec", f"sacctmgr -i add account {accounts}; sacctmgr -i add user slurm account={accounts}")
        slurm.restart(lambda conf: with_nodes(conf, {}, _PARTITION))
        with patch.dict(os.environ, PATH=f"{slurm.clients()}:{os.environ['PATH']}"):
            yield slurm


def proposals(folder):
    """The tests' jobs all have one Unix user, so the cap is for each account."""
    (folder / "qos.txt").write_text("Name|MaxTRESPA\nnormal|gres/gpu=8\n")
    return [
        fallow.Proposal(name="nodes", add_gpus={"a100": 4}),
        fallow.Proposal(name="tier", preemptible=("bio",)),
        fallow.Proposal(name="short", short_partition_s=60 * SHORT_MINUTES),
        fallow.Proposal(name="cap", new_config=(folder / "qos.txt",)),
    ]


def jobs(seed, span_s, *, short_partition=False, load=0.85, mean_run_s=500):
    """Jobs of 1 to 8 GPUs that offer `load` of the five nodes. With `short_partition`, those that fit name it too."""
    chance, drawn, work_s = random.Random(seed), [], 0
    while work_s < load * GPUS * span_s:
        run_s = int(min(6 * mean_run_s, 60 + chance.expovariate(1 / (mean_run_s - 60))))
        gpus, minutes = chance.choices((1, 2, 4, 8), (55, 27, 16, 2))[0], int(run_s * chance.uniform(1.2, 4) / 60) + 2
        nodes, is_short = -(-gpus // 4), short_partition and minutes <= SHORT_MINUTES and gpus <= 4
        options = (
            *("-A", chance.choices(ACCOUNTS, (5, 3, 2, 1))[0], "-p", "a100,a100-short" if is_short else "a100"),
            *(f"-N{nodes}", f"-c{4 * gpus // nodes}", "--mem=16G", f"--gres=gpu:{gpus // nodes}", f"-t{minutes}"),
        )
        drawn.append(Job(chance.randrange(span_s), run_s, options))
        work_s += run_s * gpus
    return sorted(drawn, key=lambda job: job.at_s)
