"""Files in the shapes that real sites have, which were once misread."""

import csv
import gzip
import json
from collections import Counter

import pytest
from helpers.support import CAPTURES, public, refusal, run, run_json, sacct_row, write_sacct

from fallow.formats.cluster.slurm_settings import read_settings

FILES = CAPTURES / "files"
SIMULATE = ("simulate", FILES / "jobs.sacct", "--policy=slurm", "--cluster")


def jobs_of(path, *names, options=()):
    return [tuple(job[name] for name in names) for job in run_json("jobs", path, "--sort=job_id", *options)]


def settings_of(text):
    return read_settings({FILES / "slurm.conf": text})


@pytest.mark.parametrize(
    "name",
    [
        "nodeset-before-nodes.conf",
        "nodes-all.conf",
        "weight-leading-point.conf",
        "include-absolute/slurm.conf",
        "include-cluster-name/slurm.conf",
        "fair-tree-flag.conf",
    ],
)
def test_a_slurm_conf_gives_its_gpus_and_no_note(name):
    found = run_json(*SIMULATE, FILES / name)
    assert (found["capacity"], found["used_pct"], found["model"]["unmodelled"]) == (16, 50, [])


def test_an_include_takes_no_pattern(tmp_path):
    (tmp_path / "slurm.conf").write_text("Include conf.d/*.conf\n")
    assert "does not expand" in refusal(*SIMULATE, tmp_path / "slurm.conf")


def test_specialised_cores_are_no_capacity():
    found = run_json(*SIMULATE, FILES / "cpuspeclist.conf", "--partition=cpu")
    assert (found["resource"], found["capacity"], round(found["used_pct"])) == ("cpus", 48, 67)


def test_indented_settings_count():
    text = (FILES / "indented-settings.conf").read_text()
    assert settings_of(text) == settings_of(text.replace("\n ", "\n")) != settings_of(text.partition("#")[0])
    assert settings_of(text).lines["preempttype"] == "preempt/qos"


def test_a_weight_may_begin_with_its_point():
    text = (FILES / "weight-leading-point.conf").read_text()
    assert settings_of(text).scheduling == settings_of(text.replace("=.25", "=0.25")).scheduling
    assert settings_of(text).scheduling != settings_of(text.replace("=.25", "=25")).scheduling


def test_only_settings_that_bear_on_scheduling_are_named_as_unused():
    text = "MailProg=/bin/x\nSlurmdDebug=info\nPartitionName=a Nodes=ALL OverSubscribe=FORCE:2 Hidden=YES\n"
    assert settings_of(text).unmodelled == (("OverSubscribe=FORCE:2 in a partition", "partition", "a"),)


def test_an_impossible_reading_is_no_measurement():
    assert jobs_of(FILES / "gpuutil-overflow.sacct", "gpu_busy_peak_pct", "measured_by") == [
        (97, "slurm"),
        (None, None),
    ]


def test_the_controller_knows_gpus_that_accounting_does_not():
    assert jobs_of(FILES / "controller-gres-detail.json", "gpus", "gpu_type") == [(4, "h100")]


def test_steps_whose_ids_are_cut_are_still_steps():
    assert jobs_of(FILES / "cut-array-steps.sacct", "job_id") == [("20000001_10",), ("20000001_11",)]
    assert "rejected" not in run("jobs", FILES / "cut-array-steps.sacct").stderr


def test_only_a_job_that_is_exclusive_of_everybody_holds_whole_nodes(tmp_path):
    kinds = ("NO", "NODE", "USER", "MCS", "TOPO")
    log = write_sacct(tmp_path / "log", [sacct_row(n, Exclusive=kind) for n, kind in enumerate(kinds, 1)])
    assert jobs_of(log, "whole_nodes") == [(False,), (True,), (False,), (False,), (True,)]


@pytest.mark.parametrize(("said", "holds"), [(["true"], True), ("true", True), (["user"], False), ([], None)])
def test_the_controller_says_which_jobs_are_exclusive(said, holds, tmp_path):
    reply = json.loads((FILES / "controller-gres-detail.json").read_text())
    reply["jobs"][0]["exclusive"] = said
    (tmp_path / "log").write_text(json.dumps(reply))
    assert jobs_of(tmp_path / "log", "whole_nodes") == [(holds,)]


def test_an_export_of_slurms_job_table(tmp_path):
    (tmp_path / "log").write_text(
        "id_job,id_array_job,id_array_task,id_user,state,exit_code,time_submit,time_start,time_end,timelimit,mem_req,"
        "tres_alloc\n"
        '7,0,4294967294,5,3,0,1767225600,1767225660,1767229260,120,2048,"1=4,2=2048,4=1,1001=2,1002=500"\n'
        '9,8,3,5,5,256,1767225600,1767225660,1767225720,120,2048,"1=2,2=2048,4=1"\n'
    )
    names = ("job_id", "state", "exit_code", "run_s", "time_limit_s", "cpus", "gpus")
    expected = [("7", "COMPLETED", "0:0", 3600, 7200, 4, 2), ("8_3", "FAILED", "1:0", 60, 7200, 2, 0)]
    assert jobs_of(tmp_path / "log", *names) == expected
    assert "1001 was assumed to count GPUs" in run("jobs", tmp_path / "log").stderr
    assert jobs_of(tmp_path / "log", "gpus", options=["--map=gpu_tres=none"]) == [(0,), (0,)]
    assert "No job has the resource 1003" in run("jobs", tmp_path / "log", "--map=gpu_tres=1003").stderr


def test_an_export_that_went_through_a_data_frame(tmp_path):
    (tmp_path / "log").write_text(
        "id_job,state,priority,time_submit,time_start,time_end,tres_alloc\n"
        '7,3,110435.0,1767225600000,1767225660000,1767229260000,"1=4,4=1"\n'
    )
    assert jobs_of(tmp_path / "log", "priority", "wait_s", "run_s") == [(110435, 60, 3600)]


def test_superclouds_export_reads_whole_with_its_gpus():
    path = public("logs/supercloud-sample.csv.gz")
    with gzip.open(path, "rt") as file:
        rows = list(csv.DictReader(file))
    allocated = (dict(part.split("=") for part in row["tres_alloc"].split(",") if part) for row in rows)
    gpus = Counter(int(tres.get("1001", 0)) + int(tres.get("1002", 0)) for tres in allocated)
    jobs = json.loads(run("jobs", path, "--format=json").stdout)
    assert len(jobs) == len(rows) == 9628
    assert sum(job["gpus"] for job in jobs if job["alloc_tres"]) == sum(n * count for n, count in gpus.items()) > 0


def test_gpus_without_names_are_not_read_as_one():
    assert "it needs `index`" in refusal("job", FILES / "smi-unnamed-gpus.csv")


def smi_log(path, rows, more=""):
    lines = (f"2026/02/03 09:00:{ms / 1000:06.3f}, {busy} %{more and ', 0'}\n" for ms, busy in rows)
    path.write_text(f"timestamp, utilization.gpu [%]{more}\n" + "".join(lines))
    return path


def test_gpus_that_take_even_turns_are_not_read_as_one(tmp_path):
    assert "it needs `index`" in refusal("job", smi_log(tmp_path / "log", [(300 * n, n % 2 * 96) for n in range(100)]))


@pytest.mark.parametrize("step_ms", [20, 100])
def test_one_gpu_that_stalls_regularly_needs_no_name(step_ms, tmp_path):
    log = smi_log(tmp_path / "log", [(step_ms * n, 100 * (n % 8 < 4)) for n in range(400)])
    assert run_json("job", log)["busy_pct"] == 50


def test_times_that_are_too_coarse_are_named_as_the_cause(tmp_path):
    log = smi_log(tmp_path / "log", [(n // 10 * 1000, 80) for n in range(100)], ", index")
    assert "fractions of a second" in refusal("job", log)


def test_two_nodes_logs_in_one_file_are_not_blended(tmp_path):
    busy, idle = ([(1000 * n + late, pct) for n in range(50)] for late, pct in ((0, 95), (400, 0)))
    assert "several nodes" in refusal("job", smi_log(tmp_path / "log", busy + idle, ", index"))
    for rows in (busy + busy, busy[25:] + busy[:25], busy[::-1]):
        assert run_json("job", smi_log(tmp_path / "log", rows, ", index"))["busy_pct"] == 95


def test_a_log_that_is_mostly_a_gap_gives_no_time_limit(tmp_path):
    rows = [(100 * n, 90) for n in range(599)]
    assert "--time" in run_json("job", smi_log(tmp_path / "log", rows, ", index"))["sbatch"]
    assert "--time" not in run_json("job", smi_log(tmp_path / "log", rows[:50] + rows[-50:], ", index"))["sbatch"]


def test_more_memory_than_the_gpu_has_points_to_the_columns():
    columns = "--columns=timestamp,utilization.gpu,memory.total,memory.used,power.draw"
    assert "misnamed" in refusal("job", FILES / "smi-no-header.csv", columns)


@pytest.mark.parametrize("options", [[], ["--node=g1", "--since=1d"]])
def test_a_refused_import_leaves_nothing(options, tmp_path):
    log = smi_log(tmp_path / "log", [(100 * n, 900 if n == 9 else 90) for n in range(99)], ", index")
    run("import", FILES / "jobs.sacct", "--store", tmp_path / "store")
    refusal("import", log, "--store", tmp_path / "store", *options)
    assert len(run_json("imports", "--store", tmp_path / "store")) == 1
    assert "Rejected" not in run("usage", "--store", tmp_path / "store").stderr


def test_a_gpu_log_without_its_header_gets_advice_about_gpu_logs():
    said = refusal("job", FILES / "smi-no-header.csv")
    assert "--query-gpu" in said and "JobID" not in said
    columns = "--columns=timestamp,utilization.gpu,memory.used,memory.total,power.draw"
    assert run_json("job", FILES / "smi-no-header.csv", columns)["busy_pct"] == 80
