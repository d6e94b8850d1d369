"""The generated shards and submit rule on a real Slurm, against the replay."""

import random
import re
import time

import polars as pl
import pytest
from helpers.light_log import NODES, SERIES, known, row
from helpers.monitors import until
from helpers.sites import runner_of, runner_on, shared, write_advice
from helpers.slurm_cluster import running_slurm
from helpers.support import HOUR, T0, seeds, write_sacct

import fallow
from fallow.recommend.slurm_files.table import make_table

PLAN = fallow.SharingPlan(nodes_pct=50)
BEGIN = int(time.time()) - T0 - 5 * HOUR


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    site = "ClusterName=lab\nJobSubmitPlugins=lua\nAccountingStorageTRES=gres/gpu,gres/shard\n" + NODES
    runner = runner_on(write_sacct(folder / "log", known(["slurm"], BEGIN)), folder, site)
    write_advice(folder / "advice", runner, None, PLAN, make_table(runner.scope.jobs, now=int(time.time())))
    with running_slurm(a100_nodes=4, advice=folder / "advice", release="24.11") as found:
        yield found


def set_rule(slurm, mode):
    module = slurm.folder / "etc/fallow.lua"
    module.write_text(re.sub(r'\n  share = "\w+"', f'\n  share = "{mode}"', module.read_text()))
    # Slurm notices a change to the script by its time in whole seconds.
    time.sleep(1.1)
    (slurm.folder / "etc/job_submit.lua").touch()


def shown(slurm, job_id):
    return slurm("scontrol", "-d", "show", "job", job_id).decode()


def gpu_of(slurm, job_id):
    """Numbered as the replay does, or -1 for a whole GPU. Slurm shows each card's count."""
    found = re.search(r"Nodes=a(\d).*GRES=shard\S*\((\S+)\)", shown(slurm, job_id))
    if not found:
        return -1
    counts = [not part.startswith("0/") for part in found[2].split(",")]
    return 4 * (int(found[1]) - 1) + counts.index(True)


def test_the_rule_acts_only_as_far_as_it_is_switched_on(slurm):
    def shards(name, *options):
        found = re.search(r"shard\S*[:=](\d+)", shown(slurm, slurm.submit(name, "-H", "-pa100", *options)))
        return found and int(found[1])

    one = "--gres=gpu:1"
    assert shards("small", one, "--comment=fallow:share") is None
    assert "job small would get gres" in (slurm.folder / "log/slurmctld.log").read_text()
    set_rule(slurm, "asked")
    assert (shards("small", one), shards("small", one, "--comment=fallow:share")) == (None, 2)
    set_rule(slurm, "all")
    assert [shards(name, one) for name in (*SERIES, "new")] == [1, 2, 3, None, None]
    assert [shards("roomy", way) for way in ("--gres=gpu", "--gres=gpu:a100:1")] == [3] * 2
    assert (shards("tiny", one, "-c2", "--mem=2G"), shards("tiny", "-n1", "--gpus-per-task=1")) == (1, None)
    for more in ("--comment=fallow:whole", "--exclusive", "--cpus-per-gpu=2", "-N2", "-wa1"):
        assert shards("tiny", one, more) is None
    assert shards("tiny", "--gres=gpu:2") is None
    slurm("scancel", "-u", "slurm")


def test_steps_run_whether_or_not_their_job_got_shards(slurm):
    set_rule(slurm, "all")
    show = "sh -c 'echo $SLURM_SHARDS_ON_NODE $CUDA_VISIBLE_DEVICES'"
    ways = {"--gres=gpu:1": ["1", "0"], "--gpus=1": ["0"], "--gpus-per-node=1": ["0"]}
    for nth, (way, expected) in enumerate(ways.items()):
        job_id = slurm.submit("tiny", "-pa100", way, script=f"srun {show} >step{nth} 2>&1; true")
        slurm.wait_for(job_id, ["COMPLETED"])
        assert (slurm.folder / f"work/step{nth}").read_text().split() == expected
    assert slurm("srun", "-Jtiny", "-pa100", "--gres=gpu:1", "printenv", "CUDA_VISIBLE_DEVICES") == b"0\n"
    until(lambda: not slurm("squeue", "-h"))


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_slurm_runs_as_many_jobs_at_once_as_the_replay_and_on_the_same_cards(seed, slurm, tmp_path):
    """Even seeds run out of shards, and odd ones out of CPUs or memory.

    Each job's limit is shorter than the last's, so that whether it backfills does not hang on the second.
    """
    chance = random.Random(seed)
    names = ["heavy"] * 9 + [chance.choice(list(SERIES)[:3]) for _ in range(34)]
    cpus, mem = ((1, 1024), (4, 1024), (1, 1024), (1, 30_000))[seed % 4]
    asked = [(name, 4 if name == "heavy" else cpus, 1024 if name == "heavy" else mem) for name in names]
    burst = [
        row(n, name, BEGIN + 4 * HOUR + n, HOUR, 1, *size, User="slurm", TimelimitRaw=200 - 3 * n)
        for n, (name, *size) in enumerate(asked)
    ]
    replayed = shared(runner_of(tmp_path, known(["slurm"], BEGIN) + burst), PLAN).jobs.tail(len(burst))
    expected = replayed.with_row_index().filter(pl.col("wait_s") < 600)
    assert 16 < expected.height < len(burst)

    slurm("scancel", "-u", "slurm")
    until(lambda: not slurm("squeue", "-h"))
    set_rule(slurm, "all")
    ids = [
        slurm.submit(
            *(name, "-pa100", f"-t{200 - 3 * n}", f"--gres=gpu:{'a100:' * (n % 2)}1", f"-c{cpus}", f"--mem={mem}"),
            script="exec sleep 600",
        )
        for n, (name, cpus, mem) in enumerate(asked)
    ]

    def running():
        return set(slurm("squeue", "-h", "-tR", "-o%i").decode().split())

    until(lambda: len(running()) >= expected.height)
    time.sleep(3)
    assert running() == {ids[n] for n in expected["index"]}
    assert [gpu_of(slurm, ids[n]) for n in expected["index"]] == expected["gpu"].to_list()
    assert b"drain" not in slurm("sinfo")
