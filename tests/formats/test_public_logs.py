"""Other sites' logs, against totals that are worked out here from the raw files."""

import csv
import gzip

import polars as pl
import pytest
from helpers.support import public, refusal, run_json

import fallow

SONAR_COLUMNS = (
    "JobID,JobIDRaw,User,Account,State,Start,End,AveCPU,AveDiskRead,AveDiskWrite,AveRSS,AveVMSize,ElapsedRaw,ExitCode,"
    "Layout,MaxRSS,MaxVMSize,MinCPU,ReqCPUS,ReqMem,ReqNodes,Reservation,Submit,Suspended,SystemCPU,TimelimitRaw,UserCPU,"
    "NodeList,Partition,AllocTRES,Priority,JobName"
)


def raw_rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return list(csv.DictReader(file, skipinitialspace=True))


def read(path):
    return fallow.read_jobs(path, on_notice=lambda _: None)


def test_aaic():
    path = public("logs/aaicwl-2018Q3.csv.gz")
    rows, jobs = raw_rows(path), read(path)
    assert jobs.select(pl.len(), pl.sum("gpus", "run_s", "wait_s", "time_limit_s")).row(0) == (
        len(rows),
        sum(int(row["gpus"]) * int(row["nodes"]) for row in rows),
        *(sum(int(row[name]) for row in rows) for name in ("walltime", "waittime", "walltime_req")),
    )
    assert (jobs["state"] == "TIMEOUT").sum() == sum(row["termcode"] == "2" for row in rows)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("philly.csv.gz", {"gpus": "gpu_num", "run_s": "run_time", "wait_s": "wait_time"}),
        ("nrel_eagle_sample.csv", {"nodes": "nodes_req", "run_s": "run_time", "time_limit_s": "wallclock_req"}),
        ("alex_gpu_util_sample.csv", {"gpus": "gpus", "run_s": "duration", "time_limit_s": "limit"}),
    ],
)
def test_exports_lose_no_row_even_where_rows_look_alike(name, columns):
    rows, jobs = raw_rows(public(f"logs/{name}")), read(public(f"logs/{name}"))
    assert jobs.height == len(rows)
    assert jobs.select(pl.sum(*columns)).row(0) == tuple(sum(float(row[c]) for row in rows) for c in columns.values())


def test_a_log_without_waits_has_none():
    jobs = read(public("logs/NASA-iPSC-1993-3.1-cln.swf.gz"))
    assert jobs.height == jobs["wait_s"].null_count() == jobs["time_limit_s"].null_count() == 18_239


@pytest.mark.parametrize(
    ("name", "count", "one"),
    [
        ("gcm/sample-sacct-one-multiline.txt", 2, {"job_id": "201729", "gpus": 1024, "nodes": 128, "run_s": 79396}),
        ("gcm/sample-sacct-output-invalid-utf8.txt", 2, {"job_id": "3557891", "gpus": 8, "time_limit_s": 5400}),
        (
            "gcm/sample-sacct-output-midnight-edge-case.txt",
            306,
            {"job_id": "39125549", "run_s": 251_538, "submit": None},
        ),
        ("sarc/slurm_21_8_8.json", 1, {"job_id": "55978384", "state": "REQUEUED", "gpus": 1, "time_limit_s": 86400}),
        ("sarc/slurm_23_2_6.json", 1, {"job_id": "4", "state": "RUNNING", "gpus": 2, "end": None}),
        ("slurm-web/25.05-slurmdb-job-completed.json", 1, {"state": "COMPLETED", "cpus": 16, "run_s": 60}),
        ("slurm-web/25.05-slurmdb-job-gpus-multi-nodes.json", 1, {"job_id": "4746", "nodes": 2, "gpus": None}),
        ("slurm-web/25.05-slurmdb-job-pending.json", 1, {"job_id": "4743", "cpus": 128, "start": None}),
        ("slurm-web/25.05-slurmdb-job-timeout.json", 1, {"state": "TIMEOUT", "run_s": 63, "time_limit_s": 60}),
        ("slurm2sql/test-data1.csv", 2, {"job_id": "43974388", "run_s": 12805, "mem_mib": 2200, "nodes": 1}),
        ("sonar/sacct-2024-11.txt", 29, {"job_id": "973821", "cpus": 6, "wait_s": 9440, "time_limit_s": 24000}),
    ],
)
def test_other_sites_sacct(name, count, one):
    jobs = run_json("jobs", public(f"slurm-public/{name}"), "--columns", SONAR_COLUMNS)
    assert len(jobs) == count and any(job | one == job for job in jobs)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gcm/sample-sacct-output.txt", "every row is a job step"),
        ("gcm/sample-sacct-running-output.txt", "every row is a job step"),
        ("gcm/sample-sinfo-output.txt", "no column of job times"),
        ("sonar/sacct-2024-11.txt", "--columns"),
    ],
)
def test_what_holds_no_jobs_is_refused(name, cause):
    assert cause in refusal("jobs", public(f"slurm-public/{name}"))
