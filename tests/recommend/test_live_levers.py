"""Every lever at once on a real Slurm, beside a control run of the same jobs. Then it is undone."""

import os
import re
import shlex
import subprocess
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from helpers.light_log import known
from helpers.monitors import until
from helpers.sites import EVERY_LEVER, runner_for, runner_of, write_advice
from helpers.slurm_cluster import RELEASES, TOOL, running_slurm
from helpers.support import FULL, HOUR, T0

import fallow
from fallow.recommend.slurm_files.table import make_table
from fallow.replay.changes.priority import priority_obstacle
from fallow.replay.changes.share_gpus import shard_obstacle
from fallow.replay.changes.user_cap import cap_obstacle
from fallow.slurm import listings

# Only backfill starts jobs here, because that is where Slurm can shorten a limit.
SITE = """
SchedulerParameters=defer,sched_interval=-1,bf_interval=2,bf_min_prio_reserve=3
SelectTypeParameters=CR_Core_Memory,CR_LLN,CR_CORE_DEFAULT_DIST_BLOCK
PriorityWeightAge=10
PriorityWeightTRES=GRES/gpu:a100=7,License/solver=0.25,CPU=2
Licenses=solver:4
AccountingStorageTRES=gres/gpu,gres/gpu:a100,gres/gpu:v100,gres/shard,license/solver
DefCpuPerGPU=4
PartitionName=roomy Nodes=a[1-4] DefCpuPerGPU=6 DefMemPerGPU=20000
PartitionName=thin Nodes=a[1-4] DefMemPerGPU=9000 MaxMemPerCPU=2000
PartitionName=strict Nodes=a[1-4] DefMemPerGPU=5000
PartitionName=whole Nodes=a[1-4] OverSubscribe=EXCLUSIVE
"""
ACCOUNTING = (
    "add qos denying MinTRESPerJob=gres/gpu=1 Flags=DenyOnLimit",
    "add qos holding MinTRESPerJob=gres/gpu:a100=1",
    "add qos partition MinTRESPerJob=gres/gpu=1",
    "add qos tight MaxTRESPerUser=gres/gpu=2 MinPrioThresh=5",
    "add qos timed GrpTRESRunMins=gres/gpu=900",
    "modify qos normal set MaxTRESPerUser=cpu=500",
    "modify user slurm set qos+=denying,holding,tight,timed",
)
ONE = "--gres=gpu:1 -t600"
# Jobs named "tiny" are known to be light. These get shards, where Slurm is new enough.
SHARING = {
    "plain": f"-pa100 {ONE}",
    "typed": "-proomy --gres=gpu:a100:1 -t600",
    "array": f"-proomy {ONE} --array=1-3",
    "own cpus": f"-proomy {ONE} -c2",
    "own memory": f"-proomy {ONE} --mem=3G",
    "memory per cpu": f"-proomy {ONE} --mem-per-cpu=500",
    "one node": f"-proomy {ONE} -N1",
    "a task with cpus": f"-proomy {ONE} -n1 -c3",
    "many tasks": f"-proomy {ONE} -n8 -N1",
    "no limit": "-pa100 --gres=gpu:1",
    "capped": f"-proomy {ONE} -qtight",
    "within the memory per cpu": f"-pthin {ONE} -c8",
}
WHOLE = {
    "one task": f"-proomy {ONE} -n1",
    "few tasks": f"-proomy {ONE} --ntasks-per-node=2",
    "tasks that spread": f"-proomy {ONE} -n8",
    "tasks on three nodes": f"-proomy {ONE} -n3 -c20",
    "a range of nodes": f"-pa100 {ONE} -N1-4",
    "spread": "-pa100 -t600 -n4 --spread-job",
    "memory on four nodes": "-pa100 -t600 --gpus=4 --mem-per-gpu=200G",
    "a step with a gpu": f"-proomy {ONE}",
    "overcommitted": f"-proomy {ONE} -n8 -N1 -O",
    "denied without a gpu": f"-proomy {ONE} -qdenying",
    "held without a gpu": "-proomy --gres=gpu:a100:1 -t600 -qholding",
    "partition's minimum": f"-pstrict {ONE}",
    "beyond the memory per cpu": f"-pthin {ONE}",
    "heterogeneous": f"-proomy {ONE} : -Jtiny -proomy {ONE}",
    "exclusive": f"-proomy {ONE} --exclusive",
    "exclusive partition": f"-pwhole {ONE}",
    "reserved": f"-proomy {ONE} --reservation=course",
    "not on the shared nodes": f"-proomy {ONE} -xa[2-3]",
    "wide": "-proomy -N3 --gres=gpu:4 -t600",
    "no gpu": "-pcpu -t600",
}
ELASTIC = ("tasks that spread", "a range of nodes", "spread")
INTERACTIVE = {"srun": f"srun -proomy {ONE}", "salloc": f"salloc -Q -proomy {ONE}"}
# What the job is told, and how many tasks a plain srun gives it.
SCRIPT = "echo $SLURM_JOB_START_TIME $SLURM_JOB_END_TIME $(srun echo task) >told-$SLURM_JOB_ID"
FIELDS = "JobID,JobIDRaw,State,TimelimitRaw,AllocCPUS,AllocTRES,Start"


def run_jobs(slurm):
    """What each job, task or part got."""
    slurm("scontrol", "create", "reservation=course", "users=slurm", "start=now", "duration=900", "nodes=a1")
    ids = {"reserved": slurm.submit("tiny", *shlex.split(WHOLE["reserved"]), script=SCRIPT)}
    until(lambda: not slurm("squeue", "-h"), 120)
    slurm("scontrol", "delete", "reservation=course")
    for name, asked in ({name: WHOLE[name] for name in ELASTIC} | SHARING | WHOLE).items():
        script = SCRIPT.replace("srun", "srun --gres=gpu:1") if name == "a step with a gpu" else SCRIPT
        ids[name] = ids.get(name) or slurm.submit("tiny", *shlex.split(asked), script=script)
        # What these get depends on what is free.
        if name in ELASTIC:
            until(lambda: not slurm("squeue", "-h"), 240)
    for name, command in INTERACTIVE.items():
        script = "echo $SLURM_JOB_ID; " + SCRIPT.replace("$(srun echo task)", "")
        ids[name] = slurm(*shlex.split(command), "-Jtiny", "sh", "-c", script, timeout=180).split()[0].decode()
    until(lambda: not slurm("squeue", "-h"), 240)

    def rows(job_id):
        text = slurm("env", "SLURM_TIME_FORMAT=%s", "sacct", "-XnP", f"-o{FIELDS}", "-j", job_id).decode()
        found = [dict(zip(FIELDS.split(","), line.split("|"), strict=True)) for line in text.splitlines()]
        return all(row["State"] not in ("PENDING", "RUNNING") for row in found) and found

    jobs = {}
    for name, job_id in ids.items():
        for nth, row in enumerate(until(lambda job_id=job_id: rows(job_id), 120)):
            told = slurm.folder / f"work/told-{row['JobIDRaw']}"
            words = told.read_text().split() if told.exists() else []
            times = [int(word) for word in words if word.isdigit()]
            jobs[name, nth] = SimpleNamespace(
                got=(row["State"], row["TimelimitRaw"], row["AllocCPUS"], re.search(r"mem=\w+", row["AllocTRES"])[0]),
                tasks=words.count("task"),
                end=(times[1], int(row["Start"]) + 60 * int(row["TimelimitRaw"])) if times else None,
                shares="shard" in row["AllocTRES"] and "gres/gpu" not in row["AllocTRES"],
            )
    return jobs


def shown(slurm, *options):
    job_id = slurm.submit("other", "--begin=now+1hour", "-pa100", *options)
    fields = dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", job_id).decode()))
    slurm("scancel", job_id)
    return fields


def second_timed_job(slurm):
    """Two jobs that together pass their QOS's GrpTRESRunMins."""
    ids = [slurm.submit("other", "-pa100", "-qtimed", *ONE.split(), script="exec sleep 300") for _ in range(2)]

    def reason():
        state, why = slurm("squeue", "-h", "-o%T %r", "-j", ids[1]).decode().split()[:2]
        return why if "RunMin" in why else state == "RUNNING" and state

    found = until(reason, 120)
    slurm("scancel", *ids)
    until(lambda: not slurm("squeue", "-h"), 120)
    return found


def settings(slurm):
    lines = slurm(*listings.CONFIG).decode().splitlines()
    values = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines[1:])}
    kept = {key: value for key, value in values.items() if not key.isupper() and "HASH" not in key}
    return {key: value.replace("(null)", "") for key, value in kept.items()} | {"qos": slurm(*listings.QOS).decode()}


@pytest.fixture(scope="module", params=RELEASES if FULL else ["24.11"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("levers")
    with ExitStack() as cleanup:
        slurm = cleanup.enter_context(running_slurm(SITE, a100_nodes=4, release=request.param))
        slurm("sh", "-ec", "; ".join(f"sacctmgr -i {command}" for command in ACCOUNTING))
        slurm.restart(lambda conf: conf.replace("PartitionName=strict", "PartitionName=strict QOS=partition"))
        control, before = run_jobs(slurm), settings(slurm)
        with patch.dict(os.environ, PATH=f"{slurm.clients()}:{os.environ['PATH']}"):
            fallow.collect_history(folder / "history.zip")
        # An older scontrol hides a part of SelectTypeParameters.
        runner = runner_for(
            folder / "history.zip", files=[slurm.folder / "etc/slurm.conf"] * (request.param == "22.05")
        )
        assert not (priority_obstacle(runner.today.site) or cap_obstacle(runner.today))
        plan = None if shard_obstacle(runner.today.site) else fallow.SharingPlan(nodes_pct=50)
        light = runner_of(folder, known(["slurm"], int(time.time()) - T0 - 5 * HOUR)).scope.jobs
        written = write_advice(folder / "advice", runner, EVERY_LEVER, plan, make_table(light, now=int(time.time())))
        slurm.apply(folder / "advice")
        yield SimpleNamespace(slurm=slurm, release=request.param, control=control, before=before, written=written)


def test_every_job_gets_what_it_got_in_the_control_run(site):
    jobs, control = run_jobs(site.slurm), site.control
    assert len(control) == len(SHARING | WHOLE | INTERACTIVE) + 3
    assert control["typed", 0].got == ("COMPLETED", "600", "6", "mem=20000M")
    assert {job.got[0] for job in control.values()} == {"COMPLETED"}
    assert {key: (job.got, job.tasks) for key, job in jobs.items()} == {
        key: (job.got, job.tasks) for key, job in control.items()
    }
    assert {name for (name, _), job in jobs.items() if job.shares} == set(SHARING if site.release != "22.05" else ())
    # Slurm 22.05 tells no job its end. A later one tells all but salloc's, and the parts after a job's first.
    ends = {key: job.end for key, job in jobs.items() if job.end}
    assert ends.keys() == {key for key, job in control.items() if job.end}
    assert len(ends) >= (0 if site.release == "22.05" else len(jobs) - 2)
    assert {key: told for key, (told, _) in ends.items()} == {key: real for key, (_, real) in ends.items()}


def test_a_limit_on_running_time_still_holds_a_job(site):
    assert second_timed_job(site.slurm) == "QOSGrpGRESRunMinutes"


def test_the_levers_are_in_force_and_keep_the_rest(site):
    now, job = settings(site.slurm), shown(site.slurm, *ONE.split())
    assert (job["TimeMin"], job["ExcNodeList"]) == ("N/A", "a4")
    assert int(shown(site.slurm, "--gres=gpu:1", "-t1")["Nice"]) < 0
    assert shown(site.slurm, "--gres=gpu:1", "-t1", "--nice=7")["Nice"] == "7"
    assert now["PriorityWeightTRES"] == "GRES/gpu:a100=700,License/solver=25,CPU=200"
    assert set(now["SchedulerParameters"].split(",")) >= {"defer", "bf_min_prio_reserve=300", "bf_continue"}
    assert now["SelectTypeParameters"] == "CR_CORE_MEMORY,CR_CORE_DEFAULT_DIST_BLOCK"
    qos = site.slurm("sacctmgr", "-nP", "show", "qos", "format=Name,MaxTRESPU,MinPrioThreshold").decode().split()
    assert {"normal|cpu=500,gres/gpu=14|", "tight|gres/gpu=2|500", "partition||"} <= set(qos)


def test_slurmctld_can_read_a_new_table_and_others_cannot(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{site.slurm.clients()}:{os.environ['PATH']}")
    fallow.predict_run_times(out=(table := tmp_path / "fallow-table.tsv"))
    assert (table.owner(), table.stat().st_mode & 0o777) == ("slurm", 0o640)


def test_undoing_gives_the_old_settings(site):
    slurm, written = site.slurm, site.written
    assert settings(slurm) != site.before
    slurm("sh", "-ec", "; ".join(written.configuration.undo_commands))
    undo_lines = (*written.configuration.undo_lines, *(written.shards.undo_lines if written.shards else ()))
    slurm.restart(lambda conf: "\n".join([conf, *undo_lines, ""]))
    assert settings(slurm) == site.before


def test_the_script_changes_no_qos_once_another_cluster_has_joined(site):
    slurm = site.slurm
    slurm("sacctmgr", "-i", "add", "cluster", "other")
    before = settings(slurm)["qos"]
    done = subprocess.run([TOOL, "run", slurm.folder, "sh", slurm.folder / "etc/sacctmgr.sh"], capture_output=True)
    assert (done.returncode, settings(slurm)["qos"]) == (1, before) and b"Nothing was changed" in done.stderr


def test_jobs_still_run_after_nodes_are_renamed_and_retired(site):
    slurm = site.slurm

    def edited(conf):
        conf = re.sub(r"(?m)^NodeName=a[23] .*\n", "", conf).replace("NodeName=a4", "NodeName=b4")
        return conf.replace("Nodes=a[1-4]", "Nodes=a1,b4")

    held = slurm.submit("other", "-H", "-pa100", *ONE.split())
    waiting = slurm.submit("other", f"-dafterok:{held}", "-pa100", *ONE.split())
    assert b"ExcNodeList=a4" in slurm("scontrol", "show", "job", waiting)
    gres = slurm.folder / "etc/gres.conf"
    gres.write_text(gres.read_text().replace("NodeName=a[1-4]", "NodeName=a[1-4],b4"))
    slurm.restart(edited)
    slurm("scontrol", "release", held)
    for job_id in (held, waiting, slurm.submit("tiny", "-pa100", *ONE.split())):
        slurm.wait_for(job_id, ["COMPLETED"])
