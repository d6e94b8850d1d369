"""`--slurm-workers` on a real Slurm, as a user without root."""

import json
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers.launches import until
from helpers.slurm_cluster import TOOL
from helpers.spread_work import imported, recommended, write_inputs
from helpers.support import FULL, run_json

from fallow.store.measurements import locked_node


@pytest.fixture(scope="module")
def slurm(plain_slurm):
    plain_slurm.inputs = plain_slurm.folder / "spread"
    plain_slurm.inputs.mkdir()
    shutil.chown(write_inputs(plain_slurm.inputs), "slurm")
    return plain_slurm


def in_cluster(slurm, *arguments, settings=""):
    """The cluster's network has only the loopback interface."""
    settings = f"DASK_JOBQUEUE__SLURM__INTERFACE=lo FALLOW_CONFIG=/dev/null {settings}"
    script = f"cd {slurm.inputs} && {settings} {slurm.command} {shlex.join(map(str, arguments))} --format json"
    return subprocess.run([TOOL, "run", slurm.folder, "sh", "-c", script], capture_output=True, text=True, timeout=240)


def succeeding(slurm):
    def run(*arguments):
        done = in_cluster(slurm, *arguments)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        until(lambda: not workers(slurm))
        assert not list(slurm.inputs.glob(".fallow-workers-*"))
        return json.loads(done.stdout)

    return run


def workers(slurm):
    return slurm("squeue", "-h", "-n", "fallow-worker", "-o", "%i").split()


def is_awaited(lock):
    return re.search(rf"-> FLOCK .*:{lock.stat().st_ino} ", Path("/proc/locks").read_text())


@pytest.mark.parametrize("cancelled", [1, 2] if FULL else [1])
def test_an_import_equals_the_local_one_though_jobs_are_killed(slurm, cancelled, tmp_path, monkeypatch):
    """If both go, they are submitted again."""
    monkeypatch.chdir(slurm.inputs)
    store = slurm.inputs / f"store-{cancelled}"
    for each in (store, tmp_path / "store"):
        run_json("import", "jobs.txt", "--store", each)
    # The lock keeps the import from ending before the kill.
    with ThreadPoolExecutor(1) as thread, locked_node(store, "g2"):
        subprocess.run(["chown", "-R", "slurm", store], check=True)
        spread = thread.submit(imported, succeeding(slurm), store, "--slurm-workers", 2)
        until(lambda: spread.result() if spread.done() else is_awaited(store / "nodes/g2/.lock"), 120)
        jobs = workers(slurm)
        assert len(jobs) == 2
        slurm("scancel", "--signal=KILL", "--full", *jobs[:cancelled])
    assert spread.result() == imported(run_json, tmp_path / "store")


if FULL:

    def test_a_search_equals_the_local_one(slurm, tmp_path, monkeypatch):
        monkeypatch.chdir(slurm.inputs)
        spread = recommended(succeeding(slurm), "recommend", "advice", "--slurm-workers", 2)
        assert spread == recommended(run_json, "recommend", tmp_path / "advice")

    @pytest.mark.parametrize(
        ("setting", "status", "said"),
        [("QUEUE=nowhere", 2, "invalid partition"), ("PYTHON=/no/python", 1, "/no/python: No such file")],
    )
    def test_jobs_that_cannot_work_say_why(slurm, setting, status, said):
        arguments = "import", "smi.csv", "--store", "unused", "--slurm-workers", 2
        done = in_cluster(slurm, *arguments, settings=f"DASK_JOBQUEUE__SLURM__{setting}")
        assert done.returncode == status and said in done.stderr and "Traceback" not in done.stderr, done.stderr
