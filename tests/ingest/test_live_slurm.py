"""Awkward jobs on a real Slurm, read back through live sacct."""

import os
import time
import zipfile
from datetime import UTC, datetime, timedelta

import pytest
from helpers.slurm_cluster import running_slurm
from helpers.support import refusal, run, run_json

from fallow.ingest.live import privacy_notices
from fallow.slurm.sacct import SAVE_COMMAND, Query

NAMES = [
    "a|b|c",
    "line1\nline2",
    "训练-é-🚀",
    "=1+1",
    "<b>x</b>",
    "hi, there; ok",
    "unit\x1fseparator",
    "7|u|RUNNING\n8|x",
]


@pytest.fixture(scope="module")
def slurm():
    with running_slurm("PrivateData=jobs") as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{cluster.clients()}:{os.environ['PATH']}")
        submit = cluster.submit
        done = [submit(name, "-p", "cpu", "--comment", "x|y\nz") for name in (*NAMES, b"caf\xe9")]
        done.append(submit("typed", "--gres=gpu:a100:2", "-c4", "--mem=16G", "-t5", script="srun true"))
        done.append(submit("wide", "-N2", "--gres=gpu:1", "-t5"))
        array = submit("array", "-p", "cpu", "--array=0-2")
        mixed = submit("het", "-p", "cpu", ":", "-J", "het", "--gres=gpu:a100:1")
        failed = submit("fail", "-p", "cpu", script="exit 3")
        requeued = submit("requeue", "-p", "cpu", script='[ -n "$SLURM_RESTART_COUNT" ] || exec sleep 300')
        submit("held", "--hold", "--gres=gpu:1")
        submit("held-array", "--hold", "--array=1-100:3%2")
        for job_id in done:
            cluster.wait_for(job_id, ["COMPLETED"])
        cluster.wait_for(requeued, ["RUNNING"])
        cluster("scontrol", "requeue", requeued)
        cluster("sh", "-c", f"until squeue -h -t PD -j {requeued} | grep -q .; do sleep .2; done")
        # Slurm holds a requeued job for two minutes. Released at once, it can be taken for the run just ended.
        time.sleep(4)
        cluster("scontrol", "update", f"JobId={requeued}", "StartTime=now")
        cluster.wait_for(requeued, ["REQUEUED", "COMPLETED"])
        cluster.wait_for(array, ["COMPLETED"] * 3)
        cluster.wait_for(mixed, ["COMPLETED"] * 2)
        cluster.wait_for(failed, ["FAILED"])
        cluster("scontrol", "update", "NodeName=c1", "State=DOWN", "Reason=fan|broke")
        cluster.wait_for(submit("shard", "--gres=shard:2", script="exec sleep 600"), ["RUNNING"])
        yield cluster


def facts(jobs):
    return [
        {key: job[key] for key in ("job_id", "state", "submit", "start", "end", "gpus", "time_limit_s")} for job in jobs
    ]


def test_awkward_jobs_come_back_whole(slurm):
    result = run("jobs")
    assert "Rejected" not in result.stderr
    by_name = {}
    for job in run_json("jobs"):
        by_name.setdefault(job["name"], []).append(job)
    # Some versions replace the byte that is not UTF-8 before storing it.
    (foreign,) = by_name.keys() & {"caf\\xe9", "caf?"}
    others = {foreign, "typed", "wide", "array", "het", "fail", "requeue", "held", "held-array", "shard"}
    assert by_name.keys() == {*NAMES, *others}

    def values(name, *keys):
        return [tuple(job[key] for key in keys) for job in by_name[name]]

    assert all(values(name, "state", "cpus", "gpus", "user") == [("COMPLETED", 1, 0, "slurm")] for name in NAMES)
    assert values("typed", "gpus", "gpu_type", "cpus", "mem_mib", "time_limit_s") == [(2, "a100", 4, 16384, 300)]
    assert values("wide", "nodes", "gpus", "node_list") == [(2, 2, "g[1-2]")]
    assert sorted(job_id[-2:] for (job_id,) in values("array", "job_id")) == ["_0", "_1", "_2"]
    assert [(job_id[-2:], gpus) for job_id, gpus in values("het", "job_id", "gpus")] == [("+0", 0), ("+1", 1)]
    assert values("fail", "state", "exit_code") == [("FAILED", "3:0")]
    assert values("requeue", "state") == [("REQUEUED",), ("COMPLETED",)]
    assert values("held", "state", "eligible", "gpus") == [("PENDING", None, 1)]
    assert values("held-array", "pending_tasks") == [(34,)]
    assert values("shard", "state", "end", "gpus", "shards") == [("RUNNING", None, 0, 2)]


def test_saved_output_agrees_with_live(slurm, tmp_path):
    live = [job for job in run_json("jobs") if job["eligible"]]
    (tmp_path / "text").write_bytes(slurm("sh", "-c", SAVE_COMMAND))
    (tmp_path / "json").write_bytes(slurm("sacct", "-a", "-D", "--json", "-S", "now-1hour", "-E", "now+1"))
    for form in ("text", "json"):
        assert facts(job for job in run_json("jobs", tmp_path / form) if job["eligible"]) == facts(live)
    # A saved log needs no description on the cluster that it came from.
    assert run_json("simulate", tmp_path / "text")["capacity"] == 6


def test_a_collection_is_a_whole_source_anywhere(slurm, tmp_path, monkeypatch):
    live = run_json("jobs")
    result = run("collect", "--out", tmp_path / "c")
    assert "PrivateData" in result.stderr and "failed" not in result.stderr
    monkeypatch.setenv("PATH", "")
    assert facts(run_json("jobs", tmp_path / "c")) == facts(live)
    study = run_json("report", tmp_path / "c", "--out", tmp_path / "r.html", "--resource", "cpus")
    assert (study["cluster_origin"], study["use"]["capacity"], study["other_use"]["capacity"]) == ("slurm", 128, 6)
    run("import", tmp_path / "c", "--store", tmp_path / "store")
    assert run_json("sql", "SELECT node FROM outages", "--store", tmp_path / "store") == [{"node": "c1"}]
    assert "PriorityType" in next(tmp_path.glob("store/slurm/*/scontrol-config.txt")).read_text()


@pytest.mark.parametrize("options", [[], ["--anonymize"]])
def test_a_collection_keeps_what_a_command_line_says_of_scheduling_and_no_more(options, slurm, tmp_path):
    parent = slurm.submit("parent", "--hold", "-pcpu")
    asked = "-pcpu,gpu", f"-dafterok:{parent}", "--array=1-4%2", "-D/tmp/secret"
    child = slurm.submit("child", *asked, script="echo secret\x1fsecret\n1|secret")
    slurm.wait_for(child, ["PENDING"])
    run("collect", "--out", tmp_path / "c.zip", *options)
    slurm("scancel", child, parent)
    with zipfile.ZipFile(tmp_path / "c.zip") as saved:
        assert b"RawUsage" in saved.read("sshare.txt") and b"MaxJobsAccruePU" in saved.read("sacctmgr-qos.txt")
        assert not any(b"secret" in saved.read(name) for name in saved.namelist())
    (job,) = (job for job in run_json("jobs", tmp_path / "c.zip") if job["job_id"].startswith(f"{child}_"))
    assert (job["array_throttle"], job["dependency"]) == (2, f"afterok:{parent}")
    assert job["requested_partitions"] == job["partition"] and ("cpu" in job["partition"]) != bool(options)


def test_a_job_seen_running_is_later_replaced(slurm, tmp_path):
    job_id = slurm.submit("later", "--gres=gpu:a100:1", script="until [ -e finish ]; do sleep .2; done")
    slurm.wait_for(job_id, ["RUNNING"])
    total = run_json("import", "--store", tmp_path)["total"]
    slurm("touch", "finish")
    slurm.wait_for(job_id, ["COMPLETED"])
    assert run_json("import", "--store", tmp_path)["total"] == total
    assert [job["state"] for job in run_json("jobs", tmp_path) if job["job_id"] == job_id] == ["COMPLETED"]


def test_private_data_warns_those_it_hides_jobs_from():
    settings = "PrivateData             = jobs,usage\nSlurmUser               = slurm(64030)\nPrivateData = none\n"
    levels = [[notice.level for notice in privacy_notices(settings, user_id=user)] for user in (1000, 0, 64030)]
    assert levels == [["warning"], ["note"], ["note"]]
    assert privacy_notices("PrivateData = none\n", user_id=1000) == []


def test_long_periods_are_asked_for_in_slices_with_known_fields_only():
    since = datetime(2026, 1, 1, tzinfo=UTC)
    commands = list(Query(["JobID", "JobName", "Planned"]).periods(since, since + timedelta(days=15)))
    assert [(command[-3][5:10], command[-1][5:10]) for command in commands] == [
        ("01-01", "01-08"),
        ("01-08", "01-15"),
        ("01-15", "01-16"),
    ]
    assert "JobID,JobName" in commands[0]


def test_a_newer_collection_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "c", "w") as archive:
        archive.writestr("fallow-collection.json", '{"format_version": 2}')
    assert "format version 2" in refusal("jobs", tmp_path / "c")
