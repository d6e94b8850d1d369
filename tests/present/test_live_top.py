"""`fallow top` on a real Slurm, with a real monitor on stand-in GPUs."""

import os

import pytest
from helpers.monitors import monitoring, until
from helpers.slurm_cluster import running_slurm
from helpers.standin.gpus import Gpus
from helpers.support import FULL, run, run_json, undocumented

NAME = "a|b\n1|2\x1b[2J"


@pytest.mark.parametrize("release", [None, "24.11", "26.05"] if FULL else [None])
def test_jobs_the_queue_and_idle_gpus(release, tmp_path, monkeypatch):
    with running_slurm("FirstJobId=880001", release=release) as slurm:
        monkeypatch.setenv("PATH", f"{slurm.clients()}:{os.environ['PATH']}")
        idle = slurm.submit(NAME, "--gres=gpu:a100:2", script="exec sleep 600")
        shard = slurm.submit("shard", "--gres=shard:1", script="exec sleep 600")
        for job_id in (idle, shard):
            slurm.wait_for(job_id, ["RUNNING"])
        array = slurm.submit("later", "--gres=gpu:a100:4", "--array=1-3", "--hold")
        slurm("scontrol", "update", "NodeName=g2", "State=DRAIN", "Reason=State=IDLE fan")
        gpus = Gpus(tmp_path / "g1", *["empty"] * 4)
        with monitoring(tmp_path, gpus.environment, f"--gres-conf={slurm.folder}/etc/gres.conf") as monitor:
            until(lambda: monitor.store.exists() and any(monitor.store.rglob("state.json")))
            until(lambda: run_json("top", "--store", monitor.store)["by_gpu_type"][0]["idle"] == 2)
            found, text = run_json("top", "--store", monitor.store), run("top", "--store", monitor.store).stdout
            chosen = run_json("top", array, "--store", monitor.store)
    assert [gpu["status"] for gpu in found["gpus"]] == ["idle", "idle", "free", "free", "held", "down"]
    jobs = {job["job_id"]: job for job in found["jobs"]}
    assert (jobs[idle]["name"], jobs[idle]["gpus"], jobs[idle]["idle_gpus"], jobs[idle]["nodes"]) == (
        NAME,
        2,
        2,
        ["g1"],
    )
    assert (found["running_jobs"], found["waiting_jobs"]) == (2, 1) and not undocumented(found)
    (waiting,) = chosen["jobs"]
    assert (waiting["job_id"], waiting["gpus"], chosen["gpus"]) == (f"{array}_[1-3]", 4, [])
    assert waiting["reason"].startswith("JobHeld") and waiting["since"]
    assert "\x1b" not in text and "Held but idle" in text
