"""A seeded site with CPU nodes and two types of GPU, and Fallow's billing of any jobs."""

import random

import polars as pl

from fallow.pricing import bills
from fallow.slurm.billing import parse_weights
from helpers.support import HOUR, sacct_row

DAY = 24 * HOUR
WEIGHTS = "CPU=1,Mem=0.25G,GRES/gpu:a100=30,GRES/gpu:v100=10"
CONF = f"""ClusterName=lab
AccountingStorageTRES=gres/gpu,gres/gpu:a100,gres/gpu:v100
NodeName=a[1-2] CPUs=32 RealMemory=256000 Gres=gpu:a100:4
NodeName=v1 CPUs=32 RealMemory=256000 Gres=gpu:v100:4
NodeName=c[1-2] CPUs=32 RealMemory=256000
PartitionName=gpu Nodes=a[1-2],v1 TRESBillingWeights="{WEIGHTS}"
PartitionName=cpu Nodes=c[1-2]
"""
_LANES = {"a100": 8, "v100": 4, "cpu": 8}


def site_log(duties, days=10, at=0, seed=0, rates=(30, 10)):
    """Each GPU, and each 8 cores, starts a job every 4 hours that runs for the side's duty cycle of that."""
    chance, rows = random.Random(seed), []
    for slot in range(days * 6 + 1):
        for side, duty in zip(_LANES, duties, strict=True):
            for lane in range(_LANES[side]):
                cpus, gib = (8, 8) if side == "cpu" else (chance.choice((2, 4, 8)), chance.choice((4, 16, 32)))
                rate = dict(zip(_LANES, rates, strict=False)).get(side)
                gres = f"gres/gpu:{side}=1,gres/gpu=1," if rate else ""
                tres = f"billing={int(cpus + gib / 4 + rate) if rate else cpus},cpu={cpus},{gres}mem={gib}G,node=1"
                more = {"AllocTRES": tres, "Partition": "gpu" if rate else "cpu", "User": f"u{lane}"}
                more |= {"Account": "ml" if rate else "chem", "NodeList": f"{side[0]}{lane // 4 + 1}"}
                rows.append(sacct_row(at + len(rows) + 1, at + slot * 4 * HOUR, 0, round(duty * 4 * HOUR), **more))
    return rows


def billing_of(jobs, texts, mode):
    """`texts` are weights by partition."""
    tariff = {name: parse_weights(text) for name, text in texts.items()}
    jobs = bills.with_amounts(jobs.with_columns(side=pl.lit(None, pl.String)), [tariff])
    return jobs.select(bills.billable(tariff, mode).floor()).to_series().to_list()
