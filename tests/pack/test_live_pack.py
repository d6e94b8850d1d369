"""`fallow pack` on three nodes of a real Slurm, with stand-in GPUs."""

import json
import os
import shutil
import signal
from collections import Counter

import pytest
from helpers.monitors import until
from helpers.slurm_cluster import RELEASES, running_slurm
from helpers.standin.gpus import Gpus
from helpers.support import FULL

from fallow.probes.proc_stat import read_small
from fallow.probes.processes import Proc

COMMANDS = 24
# Notes its node, its GPU and its worker, and waits for the test.
LINE = (
    "echo {} $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $PPID >> started; "
    "until [ -e go ]; do sleep 0.2; done; echo {} >> ended\n"
)


@pytest.fixture(scope="module", params=RELEASES if FULL else [None])
def slurm(request):
    with running_slurm("FirstJobId=660001", a100_nodes=3, release=request.param) as cluster:
        cluster.command = cluster.fallow()
        yield cluster


def submit(slurm, name, *options):
    """The sweep's folder, and the job."""
    slurm("mkdir", folder := slurm.folder / "work" / name)
    (folder / "sweep.txt").write_text("".join(LINE.format(nth, nth) for nth in range(COMMANDS)))
    # A newer Slurm runs in a root of its own, which has only the cluster's folder.
    given = Gpus(folder / "card", *["empty"] * 4).variables
    given |= {"LD_LIBRARY_PATH": shutil.copytree(given["LD_LIBRARY_PATH"].split(":")[0], folder / "driver")}
    variables = " ".join(f"{key}={value}" for key, value in given.items())
    pack = (
        f"export {variables}; exec {slurm.command} pack sweep.txt --max-per-gpu=1 --summary=summary-$SLURM_JOB_ID.json"
    )
    return folder, slurm.submit(name, "-pa100", f"--chdir={folder}", f"-o{folder}/out-%j", *options, script=pack)


def started(folder):
    return (
        [line.split() for line in (folder / "started").read_text().splitlines()]
        if (folder / "started").exists()
        else []
    )


def check_each_once(folder):
    journal = [json.loads(line) for line in (folder / "sweep.txt.pack/journal.jsonl").read_text().splitlines()[1:]]
    assert sorted(map(int, (folder / "ended").read_text().split())) == list(range(COMMANDS))
    assert set(Counter(run["key"] for run in journal if run["outcome"] == "done").values()) == {1}
    return journal


@pytest.mark.parametrize(
    "layout", [["--gres=gpu:2"], ["--ntasks-per-node=2", "--gpus-per-task=1", "-c2"]], ids=["nodes", "tasks"]
)
def test_three_nodes_end_every_command_though_one_worker_is_killed(slurm, layout, request):
    folder, job_id = submit(slurm, request.node.callspec.id, "-N3", *layout)
    until(lambda: len(started(folder)) == 6, 120)
    assert len({(node, gpu) for _, node, gpu, _ in started(folder)}) == 6
    (victim,) = {int(pid) for _, node, _, pid in started(folder) if node == "a2"}
    os.kill(victim, signal.SIGKILL)
    theirs = [f"echo {nth} ".encode() for nth, node, *_ in started(folder) if node == "a2"]
    until(lambda: not any(own in line for own in theirs for line in command_lines()))
    (folder / "go").touch()
    slurm.wait_for(job_id, ["COMPLETED"])
    journal, found = check_each_once(folder), json.loads((folder / f"summary-{job_id}.json").read_text())
    assert len(journal) == found["done"] == COMMANDS and {run["node"] for run in journal} == {"a1", "a3"}
    assert len(started(folder)) == COMMANDS + 2 and "1 worker ended early" in found["warnings"][0]


def command_lines():
    return [read_small(f"/proc/{pid}/cmdline") or b"" for pid in Proc().pids()]


def test_a_warning_signal_reaches_every_node_and_an_array_goes_on(slurm):
    folder, job_id = submit(slurm, "warned", "-N3", "--gres=gpu:1")
    until(lambda: len(started(folder)) == 3, 120)
    slurm("scancel", "--batch", "--signal=USR1", job_id)
    slurm.wait_for(job_id, ["FAILED"])
    found = json.loads((folder / f"summary-{job_id}.json").read_text())
    assert (found["signal"], found["gpus"], sum(row["attempts"] for row in found["commands"])) == ("SIGUSR1", 3, 3)
    script = slurm("scontrol", "write", "batch_script", job_id, "-").decode().splitlines()[-1]
    array = slurm.submit("array", "-pa100", f"--chdir={folder}", "--array=1-3", "--gres=gpu:1", script=script)
    until(lambda: len(started(folder)) == 6, 120)
    (folder / "go").touch()
    slurm.wait_for(array, ["COMPLETED"] * 3)
    slurm("sh", "-c", f"cd {folder}; {script}")
    assert len(check_each_once(folder)) == COMMANDS + 3
