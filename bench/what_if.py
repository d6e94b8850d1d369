"""How much faster `simulate` and `report` are than in the released commit, on a generated month of 500 nodes.

usage: python bench/what_if.py [days] [hours]     the time limits of the log's jobs
"""

import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from run import verdict
from sacct_log import write_sacct_log
from scale import CLUSTER, GPUS, JOB_NODES, JOBS, JOBS_A_DAY, SUMMARIES, apart, measure, write_summaries

ROOT = Path(__file__).resolve().parents[1]
RELEASED, FOLDER = "c0290c6", ROOT / "build/released"
FACTOR, MOST_GIB = 4, 4
# With limits of hours, the released report would take hours itself.
STOPPED_AT_FACTOR = 5


def released_source():
    if not (FOLDER / "built").exists():
        saved = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(saved)) as archive:
            archive.extractall(FOLDER, filter="data")
        subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=FOLDER, check=True)
        (FOLDER / "built").touch()
    return FOLDER / "src"


def write_log(path, limits):
    write_sacct_log(path, JOBS, JOBS / JOBS_A_DAY, JOB_NODES * GPUS, tight_limits=limits == "hours")


def compare(folder, limits):
    released, stores = {"PYTHONPATH": str(released_source())}, (folder / "new/store", folder / "released/store")
    apart(write_log, folder / "sacct.txt", limits)
    for store, variables in zip(stores, ({}, released), strict=True):
        measure("import", folder / "sacct.txt", "--store", store, "--timezone", "UTC", *CLUSTER, **variables)
        apart(write_summaries, store, SUMMARIES)
    print(f"Time limits of {limits}. Targets: {FACTOR} times as fast, under {MOST_GIB} GiB.", flush=True)
    results = []
    for command, *options in (("simulate", "--policy", "slurm"), ("report", "--out", folder / "page.html")):
        now_s, gib, _ = measure(command, stores[0], *options)
        then_s, _, finished = measure(command, stores[1], *options, most_s=STOPPED_AT_FACTOR * now_s, **released)
        results.append(then_s >= FACTOR * now_s and gib < MOST_GIB)
        then = f"{then_s:.0f} s, {then_s / now_s:.1f} times as long{'' if finished else ', and was stopped'}"
        print(f"  {command:<10}{now_s:6.1f} s, {gib:.2f} GiB; released {then}  {verdict(results[-1])}", flush=True)
    return all(results)


def main():
    results = []
    for limits in sys.argv[1:] or ("days", "hours"):
        with tempfile.TemporaryDirectory() as folder:
            results.append(compare(Path(folder), limits))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
