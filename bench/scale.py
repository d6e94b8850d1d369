"""Time and memory of whole commands on generated data, at one size and at ten times it.

usage: python bench/scale.py [samples] [jobs] [usage] [--shrink N]

It needs 30 GB of room in the temporary folder. --shrink divides the sizes, for a quick look.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import polars as pl
from costs import peak_mib
from helpers.standin.recordings import Recordings
from helpers.standin.stores import fill, gpu, recording
from helpers.support import HOUR, T0, sacct_row, write_sacct
from run import verdict
from sacct_log import write_sacct_log

import fallow
from fallow.model.units import DAY_MS
from fallow.store.measurements import day_of, node_folder, read_daily
from fallow.store.parquet import encoded

MOST_GROWTH, STOPPED_AT_GIB = 12, 14
NODES, GPUS, JOB_S, DAYS = 5, 8, 6 * HOUR, 3
JOBS, JOBS_A_DAY, JOB_NODES, SUMMARIES = 500_000, 5_000_000 / 365, 500, 1_000_000
CLUSTER = "--nodes", JOB_NODES, "--gpus-per-node", GPUS, "--cpus-per-node", 256


def measure(*arguments, most_s=None, **variables):
    """A command's seconds, its peak of resident GiB with mapped files, and its JSON, or None if it passed `most_s`."""
    command = [sys.executable, "-m", "fallow", *map(str, arguments), "--format", "json"]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        began, peak = time.perf_counter(), 0
        variables = os.environ | variables | {"FALLOW_CONFIG": os.devnull}
        child = subprocess.Popen(command, stdout=out, stderr=errors, env=variables)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            time.sleep(0.05)
            try:
                peak = peak_mib(child.pid) / 1024
            except TypeError:
                continue
            if most_s and time.perf_counter() - began > most_s:
                child.kill()
                child.wait()
                return most_s, peak, None
            if peak > STOPPED_AT_GIB:
                child.kill()
        seconds = time.perf_counter() - began
        child.returncode = ended[1]
        out.seek(0), errors.seek(0)
        assert not child.returncode, (f"{peak:.1f} GiB", errors.read()[-2000:])
        return seconds, max(peak, ended[2].ru_maxrss / 2**20), json.load(out)


def apart(function, *arguments):
    """So that what generating takes is no part of the commands' memory, which a child inherits as its first peak."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_samples(folder, days):
    recordings, rows = Recordings(JOB_S, GPUS), []
    for nth in range(round(days * 24 * HOUR / JOB_S)):
        for node in range(NODES):
            rows.append(sacct_row(len(rows) + 1, nth * JOB_S, 0, JOB_S, GPUS, NodeList=f"g{node}"))
            recordings.write(folder / f"{len(rows):05}.fallow", f"g{node}", len(rows), T0 + nth * JOB_S)
    write_sacct(folder / "jobs.txt", rows)
    return len(rows) * recordings.samples


def bench_samples(folder, factor):
    """The last day comes in an import of its own, as it would each night."""
    days = DAYS * factor
    count, store = apart(write_samples, folder, days), folder / "store"
    files, a_day = sorted(folder.glob("*.fallow")), NODES * 24 * HOUR // JOB_S
    report = "report", store, "--nodes", NODES, "--gpus-per-node", GPUS, "--out", folder / "page.html"
    last_day = datetime.fromtimestamp(T0 + (days - 1) * 24 * HOUR, UTC).isoformat()
    steps = {
        "import, but for the last day": measure("import", folder / "jobs.txt", *files[:-a_day], "--store", store),
        "import of the last day": measure("import", *files[-a_day:], "--store", store),
        "report on the last day": measure(*report, "--since", last_day),
        "report on all": measure(*report),
    }
    (*_, most), (*_, last), _, (*_, study) = steps.values()
    assert most["samples_new"] + last["samples_new"] == count and study["efficiency"]
    earlier, final = steps.pop("import, but for the last day"), steps["import of the last day"]
    return f"{count:,} samples", {"import of all": (earlier[0] + final[0], max(earlier[1], final[1]))} | steps


def write_summaries(store, count):
    """The latest `count` rows that monitors would have stored of the jobs. Returns how many, and their GPU-hours."""
    c, rng = pl.col, np.random.default_rng(0)
    one = fill(store.with_name("one job"), recording(1, 0, 60, [gpu(50)]))
    model = read_daily([one], "summaries")
    jobs = fallow.read_jobs(store).filter(c("gpus") > 0, c("run_s") > 0).drop_nulls(["start", "end"])
    began, ended = c("start").dt.epoch("ms"), c("end").dt.epoch("ms")
    rows = jobs.select(
        *("job_id", "job_id_raw", "user"),
        job_start=began,
        ended=ended,
        node="node_list",
        gpu_index=pl.int_ranges("gpus"),
        day=pl.int_ranges(began // DAY_MS, (ended - 1) // DAY_MS + 1),
    )
    start, end = pl.max_horizontal("job_start", c("day") * DAY_MS), pl.min_horizontal("ended", (c("day") + 1) * DAY_MS)
    rows = rows.explode("gpu_index").explode("day").sort("day", maintain_order=True).tail(count)
    held_s, idle = (end - start) / 1000, pl.Series(rng.uniform(0, 0.5, rows.height))
    rows = rows.with_columns(
        **dict.fromkeys(("held_s", "gpu_s", "measured_s", "sm_measured_s"), held_s),
        start=start,
        first_active=start,
        end=end,
        last_active=end,
        gpu_uuid=pl.format("GPU-00000000-0000-0000-0000-{}-{}", "node", "gpu_index"),
        idle_s=held_s * idle,
        sm_active_pct=50 * (1 - idle),
    )
    for (day,), of_day in rows.group_by("day"):
        whole = of_day.join(model.drop(rows.columns, strict=False), how="cross")
        for (node,), found in whole.select(model.columns).cast(model.schema).group_by("node"):
            path = node_folder(store, node) / "summaries" / f"{day_of(day * DAY_MS)}.monitor.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(found))
    return rows.height, rows["gpu_s"].sum() / HOUR


def import_jobs(folder, count):
    apart(write_sacct_log, folder / "sacct.txt", count, count / JOBS_A_DAY, JOB_NODES * GPUS)
    return measure("import", folder / "sacct.txt", "--store", folder / "store", "--timezone", "UTC", *CLUSTER)


def bench_usage(folder, factor):
    count, store = round(JOBS * factor), folder / "store"
    import_jobs(folder, count)
    rows, gpu_hours = apart(write_summaries, store, round(SUMMARIES * factor))
    *_, months = found = measure("usage", store, "--by", "month", "--timezone", "UTC")
    assert sum(month["jobs"] for month in months) == count
    assert abs(sum(month["measured_gpu_hours"] or 0 for month in months) / gpu_hours - 1) < 0.001
    return f"{count:,} jobs with {rows:,} summary rows", {"usage by month": found}


def bench_jobs(folder, factor):
    count, store = round(JOBS * factor), folder / "store"
    steps = {"import": import_jobs(folder, count)}
    apart(write_summaries, store, SUMMARIES)
    steps |= {
        "the 20 longest waits": measure("jobs", store, "--sort=-wait_s", "--limit", 20),
        "simulate, EASY": measure("simulate", store, "--policy", "easy"),
        "simulate, Slurm": measure("simulate", store, "--policy", "slurm"),
        "report": measure("report", store, "--out", folder / "page.html"),
    }
    assert steps["report"][2]["efficiency"]["measured_gpu_hours"] > 0
    comparison = steps["report"][2]["comparison"]
    assert steps["import"][2]["total"] == steps["report"][2]["jobs"] == count and comparison["scenarios"]
    return f"{count:,} jobs ({comparison['replays']} replays)", steps


def compare(bench, most_gib, shrink):
    found = []
    for factor in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            found.append(bench(Path(folder), factor / shrink))
    (small_name, small), (large_name, large) = found
    print(f"{small_name}, then {large_name}. Targets: at most {MOST_GROWTH} times as long, under {most_gib} GiB.")
    results = []
    for name, (first_s, first_gib, *_) in small.items():
        second_s, second_gib, *_ = large[name]
        results.append(second_s <= MOST_GROWTH * first_s and max(first_gib, second_gib) < most_gib)
        times = f"{first_s:7.1f} s {second_s:7.1f} s {second_s / first_s:5.1f} times"
        print(f"  {name:<24}{times} {first_gib:5.2f} GiB {second_gib:5.2f} GiB  {verdict(results[-1])}", flush=True)
    return all(results)


def main():
    benches = {"samples": (bench_samples, 4), "jobs": (bench_jobs, 4), "usage": (bench_usage, 2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(benches))
    parser.add_argument("--shrink", type=float, default=1)
    options = parser.parse_args()
    results = [compare(*benches[part], options.shrink) for part in options.parts]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
