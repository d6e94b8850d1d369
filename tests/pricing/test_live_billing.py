"""Fallow's billing and its printed lines, on a real Slurm."""

import random
import re
import shlex

import polars as pl
import pytest
from helpers.monitors import until
from helpers.priced_log import billing_of
from helpers.slurm_cluster import running_slurm
from helpers.support import FULL, run_json

import fallow
from fallow.model.jobs.table import RECORDED_BILLING

NUMBERS = ("0", "0.1", "0.25", "0.3", "0.7", "1", "1.1", "2.5", "12.5", "30", "108.6", "1e2")
GRES = ("", "--gres=gpu:a100:1", "--gres=gpu:v100:1", "--gres=gpu:2", "--gres=shard:1", "--gres=shard:3", "--gpus=1")


@pytest.fixture(scope="module")
def slurm():
    with running_slurm(
        "Licenses=sim:100\nAccountingStorageTRES=gres/gpu,gres/gpu:a100,gres/gpu:v100,gres/shard,license/sim"
    ) as found:
        yield found


def drawn_weights(chance):
    names = ["CPU", "Mem", "Node", "GRES/gpu", "gres/gpu:a100", "GRES/gpu:v100", "GRES/shard", "license/sim"]
    chosen = chance.sample(names, chance.randint(1, len(names)))
    return ",".join(
        f"{n}={chance.choice(NUMBERS)}{chance.choice(('G', 'G', 'T', 'M', '')) * (n == 'Mem')}" for n in chosen
    )


def drawn_job(chance):
    wide = chance.random() < 0.15
    gres = "-N2 --gpus-per-node=1" if wide else chance.choice(GRES)
    licence = f"-L sim:{chance.randint(1, 5)}" * (chance.random() < 0.3)
    return f"{gres} -c{chance.randint(1, 7)} --mem={chance.choice(('700M', '1G', '3000M', '10G', '30G'))} {licence}"


def run_batches(slurm, batches):
    """Each batch is arguments for `scontrol update`, and jobs. Returns their records, in order."""
    ids = []
    for update, jobs in batches:
        submits = "".join(f"; sbatch --parsable -o /dev/null -t1 {job} --wrap true" for job in jobs)
        ids += slurm("sh", "-ec", f"scontrol update {update}{submits}").decode().split()
        until(lambda: not slurm("squeue", "-h", "-tPD"))
    fields = "JobID,User,Partition,State,Submit,Start,End,ElapsedRaw,AllocTRES"
    ask = ("sacct", "-XP", "-j", ",".join(ids), "-o", fields)
    until(lambda: slurm(*ask).count(b"COMPLETED") == len(ids))
    (slurm.folder / "log.txt").write_bytes(slurm(*ask))
    return fallow.read_jobs(slurm.folder / "log.txt").sort(pl.col("job_id").cast(int))


def set_conf(slurm, edit):
    conf = slurm.folder / "etc/slurm.conf"
    conf.write_text(edit(conf.read_text()))
    slurm("scontrol", "reconfigure")


@pytest.mark.parametrize("mode", ["max_tres", "sum"])
def test_billing_is_what_slurm_records(mode, slurm):
    set_conf(slurm, lambda text: re.sub(r"PriorityFlags=.*\n", "", text) + "PriorityFlags=MAX_TRES\n" * (mode != "sum"))
    chance, count = random.Random(mode), 4
    texts = [drawn_weights(chance) for _ in range(30 if FULL else 2)]
    batches = [(f"PartitionName=gpu TRESBillingWeights={t}", [drawn_job(chance) for _ in range(count)]) for t in texts]
    jobs = run_batches(slurm, batches).with_columns(partition=(pl.int_range(pl.len()) // count).cast(pl.String))
    recorded = jobs.select(RECORDED_BILLING.fill_null(0)).to_series().to_list()
    assert billing_of(jobs, {str(nth): text for nth, text in enumerate(texts)}, mode) == recorded
    assert len(set(recorded)) >= count


def test_slurm_takes_the_printed_lines_and_bills_the_rates(slurm):
    result = run_json("price", "--speedup=a100=40", "--speedup=v100=16", "--cluster", slurm.folder / "etc/slurm.conf")
    lines = dict(line.split(" ", 1) for line in result["lines"])
    assert set(lines) == {"PartitionName=gpu", "PartitionName=cpu"} and not result["missing_tres"]
    set_conf(
        slurm, lambda text: re.sub(r'(?m)^(\S+)( .*)TRESBillingWeights=".*"', lambda m: m[1] + m[2] + lines[m[1]], text)
    )
    assert b"GRES/shard=4" in slurm("scontrol", "show", "partition", "gpu")
    asked = [f"--gres={gres} -c2 --mem=4G" for gres in ("gpu:a100:1", "gpu:v100:1", "shard:2")]
    jobs = run_batches(slurm, [(shlex.join(shlex.split(result["lines"][1])), asked)])
    assert jobs.select(RECORDED_BILLING).to_series().to_list() == [43, 19, 11]
