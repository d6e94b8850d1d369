"""A generated site for the portal's benchmark: a year of jobs, a month of measurements, monitors and a Slurm."""

import time
from datetime import UTC, datetime

import numpy as np
import polars as pl
from helpers.standin.signals import measured, stalling
from helpers.standin.states import gpu_state, publish
from helpers.standin.stores import fill, gpu, recording
from msgspec.structs import replace
from sacct_log import write_sacct_log
from scale import write_summaries

import fallow
from fallow.model.jobs.table import shaped
from fallow.model.samples.usage import PERIODS, USAGE
from fallow.model.units import DAY, DAY_MS, HOUR, MINUTE_MS
from fallow.store.measurements import day_of, node_folder, read_daily
from fallow.store.parquet import encoded

JOBS, DAYS, NODES, GPUS, SUMMARIES = 5_000_000, 365, 1250, 8, 1_250_000
# Jobs with a timeline, of which some have raw samples too; and the length of the queue.
DETAILED, SAMPLED, WAITING = 300, 20, 5000
c = pl.col


def build(folder, shrink):
    """The store lacks the last week, which is in `latest.txt` for an import."""
    count, begins = round(JOBS / shrink), int(time.time()) - (DAYS + 3) * DAY
    write_sacct_log(folder / "jobs.txt", count, DAYS, NODES * GPUS, nodes=NODES, begins=begins)
    header, *rows = (folder / "jobs.txt").read_bytes().replace(b"\nmore", b" more").splitlines(keepends=True)
    cut = round(count * (1 - 7 / DAYS))
    (folder / "jobs.txt").write_bytes(b"".join([header, *rows[:cut]]))
    (folder / "latest.txt").write_bytes(b"".join([header, *rows[round(count * (1 - 60 / DAYS)) :]]))
    del rows
    nodes = f"NodeName=node[1-{NODES}] CPUs=256 RealMemory=1024000 Gres=gpu:a100:{GPUS}\n"
    (folder / "slurm.conf").write_text(nodes)
    store, reading = folder / "store", fallow.ReadOptions(timezone="UTC")
    cluster = fallow.ClusterOptions(folder / "slurm.conf")
    fallow.import_history(folder / "jobs.txt", store=store, reading=reading, cluster=cluster)
    (folder / "jobs.txt").unlink()
    write_summaries(store, round(SUMMARIES / shrink))
    _write_details(store, datetime.fromtimestamp(begins + (DAYS - 27) * DAY, UTC)).write_parquet(folder / "detailed")


def _write_details(store, since):
    """A timeline for some jobs, in files as large as a full node's, and raw samples for the first hour of a few."""
    jobs = fallow.read_jobs(store, where=fallow.Filter(since), on_notice=lambda _: None)
    jobs = jobs.filter(c("measured_by").is_not_null(), c("run_s") > 60).unique("node_list", maintain_order=True)
    jobs = jobs.sample(min(DETAILED, jobs.height), seed=0, shuffle=True).with_row_index("nth")
    random = np.random.default_rng(0)
    for job in jobs.iter_rows(named=True):
        node, span = job["node_list"], tuple(int(job[edge].timestamp() * 1000) for edge in ("start", "end"))
        own = read_daily([store], "summaries", span, [node], c("job_id") == job["job_id"])
        for day in range(span[0] // DAY_MS * DAY_MS, span[1] + 1, DAY_MS):
            today = own.filter(c("start").dt.epoch("ms") // DAY_MS == day // DAY_MS)
            tables = {"timeline": _minutes(today, day, random), "periods": _searched(today)}
            for name, rows in tables.items():
                path = node_folder(store, node) / name / f"{day_of(day)}.monitor.parquet"
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(encoded(rows, 1))
        if job["nth"] < SAMPLED:
            _write_samples(store, job, own, random)
    return jobs.select("job_id", "user", "run_s", is_sampled=c("nth") < SAMPLED)


def _minutes(summaries, day, random):
    start, end = (c(edge).dt.epoch("ms") for edge in ("start", "end"))
    others = pl.concat([summaries.head(1)] * GPUS).with_columns(
        job_id=pl.lit("1"), job_id_raw=pl.lit("1"), start=day, end=day + DAY_MS
    )
    rows = pl.concat([summaries, shaped(others, USAGE)]).with_columns(at=pl.int_ranges(start, end, MINUTE_MS))
    rows = rows.explode("at").with_columns(start="at", end=pl.min_horizontal(c("at") + MINUTE_MS, end))
    noise = {name: pl.Series(random.uniform(20, 80, rows.height)) for name in ("sm_active_pct", "busy_pct", "power_w")}
    return shaped(rows.with_columns(**noise, held_s=60, gpu_s=60, measured_s=60), USAGE)


def _searched(summaries):
    return shaped(summaries.with_columns(searched_s="held_s"), PERIODS)


def _write_samples(store, job, summaries, random):
    length_s, node = min(job["run_s"], HOUR), job["node_list"]
    stalled = stalling(random, 4, 0.3, length_s, 0.03)
    gpus = [gpu(measured(random, 85 - 80 * stalled, 3, gaps=0)) for _ in range(job["gpus"])]
    made = recording(job["job_id_raw"], 0, length_s, gpus, node, origin=job["start"].timestamp())
    uuids = dict(zip((device.uuid for device in made.devices), summaries["gpu_uuid"].unique().sort(), strict=True))
    scratch = fill(store.with_name(f"samples of {job['nth']}"), made)
    for path in scratch.glob("nodes/*/samples/*/*.parquet"):
        (target := store / path.relative_to(scratch)).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(encoded(pl.read_parquet(path).with_columns(c("gpu_uuid").replace(uuids))))


def running_job(node, pair):
    """The id and the user of the job on a pair of GPUs."""
    number = node * GPUS // 2 + pair
    return 90_000_000 + number, f"user{number % 900}"


def publish_states(store):
    """Every GPU is held, and one in five is idle."""
    now = time.time()
    for node in range(1, NODES + 1):
        gpus = []
        for index in range(GPUS):
            job, user = running_job(node, index // 2)
            state = gpu_state(f"node{node}", index, job, now, now - job % 5000, now - job % 5000, now - 9000, user)
            gpus.append(state if job % 5 == 0 else replace(state, activity="working", idle_since=None))
        publish(store, f"node{node}", now, gpus)


def write_slurm(folder):
    """Commands that print what Slurm's would, and note each call in the file `asked`."""
    gres, began = f"Gres=gpu:a100:{GPUS} GresUsed=gpu:a100:{GPUS}(IDX:0-7)", int(time.time()) - 9000
    nodes = range(1, NODES + 1)
    (folder / "nodes.txt").write_text("".join(f"NodeName=node{node} {gres} State=ALLOCATED\n\n" for node in nodes))
    jobs = [(*running_job(node, pair), "RUNNING", f"node{node}") for node in nodes for pair in range(GPUS // 2)]
    jobs += [(95_000_000 + nth, f"user{nth % 900}", "PENDING", "") for nth in range(WAITING)]
    lines = (
        f"{job}@{job}@{user}@project{int(user[4:]) % 60}@gpu@{state}@Priority@{began}@{began}@{node}@"
        f"cpu=16,mem=64G,node=1,gres/gpu=2@train@\n"
        for job, user, state, node in jobs
    )
    (folder / "queue.txt").write_text("".join(lines))
    fields = "JobID JobIDRaw User Account Partition State Submit Start End ElapsedRaw NodeList ReqTRES JobName".split()
    runs = (
        f"{job}@{job}@{user}@project{int(user[4:]) % 60}@gpu@{state}@{began}@{began if node else 'Unknown'}@Unknown@"
        f"{'RAN' if node else 0}@{node or 'None assigned'}@cpu=16,mem=64G,node=1,gres/gpu=2@train@\n"
        for job, user, state, node in jobs
    )
    (folder / "runs.txt").write_text("".join(["@".join(fields) + "@\n", *runs]))
    scripts = {
        "sacctmgr": "",
        "sacct": f'[ "$1" = --helpformat ] && exec echo {" ".join(fields)}\n'
        "for word; do case $word in --delimiter=*) mark=${word#*=};; -n) exit;; esac; done\n"
        f'sed "s/RAN/$(($(date +%s) - {began}))/; s/@/$mark/g" {folder}/runs.txt',
        "scontrol": f'case "$*" in *nodes) cat {folder}/nodes.txt;; esac',
        "squeue": f'for word; do mark="<${{word##*<}}"; done; sed "s/@/$mark/g" {folder}/queue.txt',
    }
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\necho {name} >> {folder}/asked\n{text}\n")
        (folder / name).chmod(0o755)
