"""Cancelling idle jobs on a real Slurm, which also judges the corrected header. The samples are generated."""

import os
from datetime import UTC, datetime

import pytest
from mail_server import mail_server, notify_settings
from slurm_cluster import running_slurm
from standin.stores import fill, gpu, recording
from support import run_json

from fallow import notify_users


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as cluster:
        yield cluster


def test_only_a_warned_job_that_stays_idle_is_cancelled(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{slurm.clients()}:{os.environ['PATH']}")
    array = slurm.submit("array", "--gres=gpu:1", "--array=1-2", script="sleep 600")
    names = {name: slurm.submit(name, "--gres=gpu:1", script="sleep 600") for name in ("wakes", "unseen", "exempt")}
    # The array's last task has the array's own number as its raw id.
    names |= {"works": f"{array}_1", "idle": f"{array}_2"}
    for job_id in names.values():
        slurm.wait_for(job_id, ["RUNNING"])
    rows = (line.split("|") for line in slurm("sacct", "-XnP", "-o", "JobID,JobIDRaw").decode().split())
    raw_ids, origin, store = dict(rows), int(datetime.now(UTC).timestamp()) + 1, tmp_path / "store"
    nodes = dict(line.split() for line in slurm("squeue", "-hr", "-o%i %N").decode().splitlines())
    assert raw_ids[names["idle"]] == array

    def after(minute, send=True, **levels):
        """Ten more minutes of samples, and a run of notify."""
        levels = {"works": 90, "idle": 0, "wakes": 0, "unseen": 0, "exempt": 0} | levels
        for nth, (name, level) in enumerate(levels.items()):
            options = {
                "first_gpu": nth,
                "origin": origin,
                "job_start_s": 0,
                "user": "slurm",
                "node": nodes[names[name]],
            }
            fill(store, recording(raw_ids[names[name]], 60 * minute - 600, 600, [gpu(level)], **options))
        result = notify_users(store, send=send, now=datetime.fromtimestamp(origin + 60 * minute, UTC))
        # The store has no job history, so a dry run also doubts the exemption.
        assert len(result.notices) == 1 + (not send), result.notices
        return [(mail.kind, set(mail.job_ids), mail.status) for mail in result.mails]

    def running():
        return {
            name for name, job_id in names.items() if job_id in slurm("squeue", "-hr", "-tR", "-o%i").decode().split()
        }

    quiet, later = {names[name] for name in ("idle", "wakes", "unseen")}, {"wakes": 90, "unseen": float("nan")}
    with mail_server() as inbox:
        settings = f'warn_idle_after = "9m"\nexempt_jobs = ["{names["exempt"]}"]\n'
        notify_settings(tmp_path, monkeypatch, inbox.port, settings)
        assert (after(10), after(20)) == ([("warning", quiet, "sent")], [])
        notify_settings(tmp_path, monkeypatch, inbox.port, settings + 'cancel_after_warning = "15m"')
        inbox.refusing["slurm@example.org"] = "RCPT"
        assert after(30) == after(40) == after(50) == [("warning", quiet, "refused")]
        inbox.refusing.clear()
        assert (after(60), after(70)) == ([("warning", quiet, "sent")], [])
        assert after(80, send=False, **later) == [("cancelled", {names["idle"]}, "planned")]
        assert running() == names.keys()
        inbox.refusing["slurm@example.org"] = "DATA"
        assert after(80, **later) == [("cancelled", {names["idle"]}, "refused")]
        slurm.wait_for(names["idle"], ["CANCELLED", "by", slurm("id", "-u").decode().strip()])
        inbox.refusing.clear()
        assert (after(90, **later), after(100, **later)) == ([("cancelled", {names["idle"]}, "sent")], [])
    assert running() == names.keys() - {"idle"} and len(inbox.mails) == 3

    (settings := tmp_path / "config.toml").write_text(f'store = "{store}"')
    job = run_json("job", names["works"])
    assert (job["is_running"], job["sm_active_pct"], job["job"]["name"]) == (True, 90, "array")
    slurm("scancel", *names.values())
    (slurm.folder / "work/again.sh").write_text(f"#!/bin/sh\n{job['sbatch']}true\n")
    slurm.wait_for(slurm("sbatch", "--parsable", "again.sh").decode().strip(), ["COMPLETED"])
