"""Monitors and `watch` on a real Slurm, whose nodes have stand-in GPUs."""

import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import pytest
from helpers.monitors import monitoring, until
from helpers.slurm_cluster import running_slurm
from helpers.standin.gpus import Gpus
from helpers.support import run

from fallow import MonitorOptions, summarise_recording, write_monitor_setup

WORKLOADS = {"g1": ("stencil", "one_block", "idle_holder", "empty"), "g2": ("gpt2_train", "empty")}
SM_ACTIVE_PCT = {"GPU-g1-0": 97, "GPU-g1-1": 0.7, "GPU-g1-2": 0, "GPU-g1-3": 0, "GPU-g2-0": 91, "GPU-g2-1": 0}


@pytest.fixture(scope="module")
def site():
    """Every job runs the hook, but only a monitor that is given its folder hears of it."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "hooks").mkdir()
        (folder / "hooks").chmod(0o777)
        write_monitor_setup(folder, folder / "store", MonitorOptions(hooks=folder / "hooks"))
        with running_slurm(hook=folder / "fallow-hook") as slurm:
            yield slurm, folder / "hooks"


def slurms_gpus(slurm, job_id):
    """What the controller says that a running job has."""
    found = set()
    for line in slurm("scontrol", "-d", "show", "job", job_id).decode().splitlines():
        if line.strip().startswith("Nodes=") and "IDX:" in line:
            first, _, last = line.partition("IDX:")[2].partition(")")[0].partition("-")
            found |= {f"GPU-{line.split()[0][6:]}-{n}" for n in range(int(first), int(last or first) + 1)}
    return found


@pytest.fixture(scope="module")
def stores(site, tmp_path_factory):
    """One set of jobs, seen by monitors that use the hook and by monitors that do not."""
    slurm, hooks = site
    folders = {way: tmp_path_factory.mktemp(way) for way in ("prolog", "environment")}
    gpus = {node: Gpus(folders["prolog"] / node, *workloads) for node, workloads in WORKLOADS.items()}
    with ExitStack() as stack:
        monitors = {
            (way, node): stack.enter_context(
                monitoring(
                    folder,
                    gpus[node].environment,
                    f"--gres-conf={slurm.folder}/etc/gres.conf",
                    *[f"--hooks={hooks}"] * (way == "prolog"),
                    node=node,
                )
            )
            for way, folder in folders.items()
            for node in gpus
        }
        for monitor in monitors.values():
            monitor.samples_for(0)
        hold = "echo $$ > pid.$SLURM_JOB_ID; exec sleep 600"
        jobs = {
            "pair": slurm.submit("pair", "--gres=gpu:a100:2", script=hold),
            "array": slurm.submit("array", "--gres=gpu:a100:1", "--array=5-6", script=hold),
            "shard a": slurm.submit("shard", "--gres=shard:3", script=hold),
        }
        slurm.wait_for(jobs["shard a"], ["RUNNING"])
        jobs["shard b"] = slurm.submit("shard", "--gres=shard:1", script=hold)
        array = jobs.pop("array")
        jobs |= {"task 5": f"{array}_5", "task 6": f"{array}_6"}
        for job_id in jobs.values():
            slurm.wait_for(job_id, ["RUNNING"])
        expected = {job_id: slurms_gpus(slurm, job_id) for job_id in (jobs["pair"], jobs["task 5"], jobs["task 6"])}
        for name, mib in (("shard a", 3000), ("shard b", 700)):
            gpus["g2"][0].run(
                int(
                    until(
                        lambda name=name: (
                            (path := slurm.folder / f"work/pid.{jobs[name]}").exists() and path.read_text()
                        )
                    )
                ),
                mib,
            )
        for (_, node), monitor in monitors.items():
            for name in ("pair", "task 5", "task 6") if node == "g1" else ("shard a", "shard b"):
                monitor.shows(f'job_id="{jobs[name]}"')
            monitor.samples_for(1)
        slurm("scancel", array, jobs["shard b"])
        for way in folders:
            monitors[way, "g2"].shows(f'job_id="{jobs["shard b"]}"', present=False)
        slurm("scancel", jobs["shard a"])
        slurm("scontrol", "requeue", jobs["pair"])
        slurm.wait_for(jobs["pair"], ["REQUEUED", "PENDING"])
        monitors["environment", "g1"].shows(f'job_id="{jobs["pair"]}"', present=False)
        jobs["wide"] = slurm.submit("wide", "-N2", "--gres=gpu:1", script="srun sleep 600")
        slurm.wait_for(jobs["wide"], ["RUNNING"])
        expected[jobs["wide"]] = slurms_gpus(slurm, jobs["wide"])
        for monitor in monitors.values():
            monitor.shows(f'job_id="{jobs["wide"]}"')
        slurm("scancel", jobs["wide"])
        until(lambda: not slurm("squeue", "-h", "-t", "R,CG"))
        slurm("scontrol", "update", f"JobId={jobs['pair']}", "StartTime=now")
        slurm.wait_for(jobs["pair"], ["REQUEUED", "RUNNING"])
        expected[jobs["pair"]] |= slurms_gpus(slurm, jobs["pair"])
        monitors["environment", "g1"].shows(f'job_id="{jobs["pair"]}"')
        monitors["prolog", "g1"].shows(f'job_id="{jobs["pair"]}"')
        # In Slurm's record, a run that is cancelled in its first second looks like one that never started.
        monitors["prolog", "g1"].samples_for(2)
        slurm("scancel", jobs["pair"])
        for monitor in monitors.values():
            monitor.shows("job_id=", present=False)
    history = folders["prolog"] / "history.txt"
    fields = "JobID,JobIDRaw,User,State,Submit,Start,End,ElapsedRaw,AllocTRES"
    history.write_bytes(slurm("sacct", "-DXP", "-o", fields))
    for folder in folders.values():
        run("import", history, "--store", folder / "store")
    assert b"drain" not in slurm("sinfo")
    return jobs, expected, {way: monitors[way, "g1"].sql for way in folders}


@pytest.mark.parametrize("way", ["prolog", "environment"])
def test_each_job_gets_the_gpus_that_the_controller_gave_it(way, stores):
    jobs, expected, sql = stores[0], stores[1], stores[2][way]
    rows = sql("SELECT * FROM summaries WHERE holder = 'job' AND gpu_uuid IS NOT NULL").to_dicts()
    expected = expected | {jobs["shard a"]: {"GPU-g2-0"}, jobs["shard b"]: {"GPU-g2-0"}}
    assert {job_id: {row["gpu_uuid"] for row in rows if row["job_id"] == job_id} for job_id in expected} == expected
    assert {(row["job_id"] in expected, row["user"]) for row in rows} == {(True, "slurm")}
    # Slurm may skip the prolog of a job that is back within two minutes.
    assert [row for row in rows if not row["restart"] and row["attributed_by"] != way] == []
    for row in rows:
        assert row["sm_active_pct"] == pytest.approx(SM_ACTIVE_PCT[row["gpu_uuid"]], rel=0.2, abs=0.3)
        assert (row["shared_s"] > 0) == (row["job_id"] in (jobs["shard a"], jobs["shard b"]))


@pytest.mark.parametrize("way", ["prolog", "environment"])
def test_runs_match_slurms_record_and_no_second_counts_twice(way, stores):
    jobs, sql = stores[0], stores[2][way]
    usage = sql("SELECT * FROM usage ORDER BY job_id, start").to_dicts()
    runs = sql("SELECT job_id, start, end FROM jobs WHERE start IS NOT NULL ORDER BY job_id, start").to_dicts()
    assert [row["job_id"] for row in usage] == [row["job_id"] for row in runs]
    lags_s = [
        [(measured[edge] - recorded[edge]).total_seconds() for edge in ("start", "end")]
        for measured, recorded in zip(usage, runs, strict=True)
    ]
    # Slurm can take long to launch or kill a job, so single runs may reach or leave the node late. None does so early.
    assert min(map(min, lags_s)) > -3 and median(map(max, lags_s)) < 6, lags_s
    assert [row["restart"] for row in usage if row["job_id"] == jobs["pair"]] == [0, 1]
    shards = {row["job_id"]: row["memory_peak_mib"] for row in usage if row["shared_pct"]}
    assert shards[jobs["shard b"]] == 700 and shards.keys() == {jobs["shard a"], jobs["shard b"]}
    for counted_s, first, last in sql(
        "SELECT sum(gpu_s), min(start), max(end) FROM summaries WHERE gpu_uuid IS NOT NULL GROUP BY gpu_uuid"
    ).rows():
        assert counted_s == pytest.approx((last - first).total_seconds(), abs=0.01)


@pytest.mark.skipif(bool(os.environ.get("FALLOW_TEST_SLURM_ROOT")), reason="that Slurm's jobs have no Python")
def test_watch_under_srun_gives_one_summary_for_all_nodes(site, stores):
    slurm, work = site[0], site[0].folder / "work"
    variables = [Gpus(work / node, *workloads).variables for node, workloads in WORKLOADS.items()]
    (work / "task").write_text(
        f"export NVML_STANDIN={work}/$SLURMD_NODENAME LD_LIBRARY_PATH={variables[0]['LD_LIBRARY_PATH']}\n"
        f"exec {slurm.fallow()} watch --summary all.json --record all.fallow "
        '-- sh -c "sleep 4; echo task $SLURM_PROCID"'
    )
    job_id = slurm.submit("watched", "-N2", "--ntasks-per-node=2", "--gres=gpu:2", script="srun sh task >out 2>err")
    slurm.wait_for(job_id, ["COMPLETED"])
    summary, errors = json.loads((work / "all.json").read_text()), (work / "err").read_text()
    assert sorted((work / "out").read_text().splitlines()) == [f"task {n}" for n in range(4)]
    assert (summary["job_id"], summary["tasks"], summary["nodes"], summary["exit_status"]) == (
        job_id,
        4,
        ["g1", "g2"],
        0,
    )
    found = {gpu["gpu_uuid"]: gpu["sm_active_pct"] for gpu in summary["gpus"]}
    assert found == pytest.approx(
        {uuid: pct for uuid, pct in SM_ACTIVE_PCT.items() if uuid[-1] in "01"}, rel=0.15, abs=0.3
    )
    assert 4 * 3 < summary["gpu_hours"] * 3600 <= 4 * summary["run_s"] + 0.1
    assert errors.count("Findings") == 1 and not list(work.glob("fallow-watch-*"))
    assert summarise_recording(work / "all.fallow").tasks == 4
