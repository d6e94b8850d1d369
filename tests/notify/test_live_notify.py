"""Cancelling idle jobs on a real Slurm, which also judges the corrected header. Most samples are generated."""

import fcntl
import os
import shlex
import subprocess
from datetime import UTC, datetime

import pytest
from helpers.mail_server import mail_server, notify_settings
from helpers.monitors import monitoring, until
from helpers.slurm_cluster import TOOL, running_slurm
from helpers.standin.gpus import Gpus
from helpers.standin.states import gpu_state, publishing
from helpers.standin.stores import fill, gpu, recording
from helpers.support import run_json

from fallow import notify_users
from fallow.slurm.commands import run
from fallow.store.states import read_state


@pytest.fixture(scope="module")
def slurm():
    with running_slurm("FirstJobId=770001") as cluster:
        yield cluster


@pytest.fixture
def clients(slurm, tmp_path, monkeypatch):
    """Slurm's commands on the PATH. They get all of their caller's variables that are meant for Slurm."""
    (folder := tmp_path / "bin").mkdir()
    passed = "$(env | grep -E '^(SLURM|SACCT|SCANCEL|SCONTROL|SQUEUE)_')"
    for name in ("sacct", "scancel", "scontrol", "squeue"):
        inside = shlex.join([TOOL, "run", str(slurm.folder)])
        (folder / name).write_text(f'#!/bin/sh\nexec {inside} env {passed} {name} "$@"\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


NARROWING = {"SCANCEL_PARTITION": "cpu", "SCANCEL_NAME": "other", "SCANCEL_ACCOUNT": "ml"}


def test_variables_that_narrow_slurms_commands_are_cleared(slurm, clients, monkeypatch):
    job_id = slurm.submit("narrowed", "--gres=gpu:1", script="sleep 600")
    slurm.wait_for(job_id, ["RUNNING"])
    for name, value in NARROWING.items():
        monkeypatch.setenv(name, value)
    subprocess.run(["scancel", "--state=RUNNING", job_id], capture_output=True)
    assert slurm("squeue", "-h", "-o%T", "-j", job_id) == b"RUNNING\n"
    for name, value in {"SLURM_CLUSTERS": "elsewhere", "SQUEUE_STATES": "PENDING"}.items():
        monkeypatch.setenv(name, value)
    assert subprocess.run(["scontrol", "show", "nodes"], capture_output=True).returncode
    assert job_id.encode() in run(["squeue", "-h", "-o%i"]) and b"NodeName=g1" in run(["scontrol", "show", "nodes"])
    run(["scancel", "--state=RUNNING", job_id])
    slurm.wait_for(job_id, ["CANCELLED", "by", slurm("id", "-u").decode().strip()])


def test_a_real_monitors_word_spares_a_job_that_woke_and_cancels_one_that_did_not(
    slurm, clients, tmp_path, monkeypatch
):
    ids = [slurm.submit(name, "--gres=gpu:a100:1", script="exec sleep 600") for name in ("idle", "wakes")]
    for job_id in ids:
        slurm.wait_for(job_id, ["RUNNING"])
    gpus = Gpus(tmp_path / "g1", *["empty"] * 4)
    options = "--flush=3s", f"--gres-conf={slurm.folder}/etc/gres.conf"
    with mail_server() as inbox, monitoring(tmp_path, gpus.environment, *options) as monitor:
        notify_settings(tmp_path, monkeypatch, inbox.port, 'warn_idle_after = "1s"\ncancel_after_warning = "1s"')

        def planned(kind):
            return {job_id for m in notify_users(monitor.store).mails if m.kind == kind for job_id in m.job_ids}

        def state_of(job_id):
            found = read_state(monitor.store, "g1").gpus
            return next(gpu for gpu in found if job_id in [holder.job_id for holder in gpu.holders])

        until(lambda: read_state(monitor.store, "g1") and planned("warning") == set(ids), 180)
        notify_users(monitor.store, send=True)
        until(lambda: planned("cancelled") == set(ids), 180)
        # From here on no sample reaches the store, as in the minutes between two writes.
        with (monitor.spool / "writer.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            gpus[state_of(ids[1]).index].play("stencil")
            until(lambda: state_of(ids[1]).activity == "working")
            gpus[state_of(ids[1]).index].play("empty")
            until(lambda: state_of(ids[1]).idle_since)
            assert "has worked again" in str(notify_users(monitor.store).notices)
        for name, value in (NARROWING | {"SLURM_CLUSTERS": "elsewhere"}).items():
            monkeypatch.setenv(name, value)
        gpus[state_of(ids[1]).index].play("stencil")
        # On a loaded machine the monitor can miss enough ticks to start the count again.
        assert until(lambda: notify_users(monitor.store, send=True).cancelled_job_ids, 180) == (ids[0],)
    assert slurm("squeue", "-h", "-tR", "-o%i").decode().split() == [ids[1]]
    assert [mail["Subject"].split()[1] for mail in inbox.mails if "was cancelled" in mail["Subject"]] == [ids[0]]
    slurm("scancel", ids[1])
    until(lambda: not slurm("squeue", "-h"))


def test_only_a_warned_job_that_stays_idle_is_cancelled(slurm, clients, tmp_path, monkeypatch):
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
        now, states = origin + 60 * minute, {}
        for nth, (name, level) in enumerate(levels.items()):
            options = {
                "first_gpu": nth,
                "origin": origin,
                "job_start_s": 0,
                "user": "slurm",
                "node": nodes[names[name]],
            }
            fill(store, recording(raw_ids[names[name]], 60 * minute - 600, 600, [gpu(level)], **options))
            state = gpu_state(options["node"], nth, raw_ids[names[name]], now, origin, user="slurm")
            states.setdefault(options["node"], []).append(state)
        with publishing(store, now, states):
            result = notify_users(store, send=send, now=datetime.fromtimestamp(now, UTC))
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
