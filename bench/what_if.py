"""How fast what-if questions are answered, on a generated month of 500 nodes and on the university's log.

usage: python bench/what_if.py [days] [hours] [questions]

days and hours, the time limits of the month's jobs, set `simulate` and `report` against the released commit. questions
sets `whatif` against one `simulate`, and the report against the last commit without a plan.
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
RELEASED, WITHOUT_PLAN = "c0290c6", "80534f9"
FACTOR, MOST_GIB = 4, 4
WHATIF_FACTOR, PLAN_FACTOR = 5, 3
UNI = ROOT / "tests/data/uni"
EDITS = [("--new-config", UNI / f"{name}.conf") for name in ("more-h100", "debug-partition", "two-day-limit")]
CHANGES = [("--max-time", "12h"), ("--backlog-pct", 10), ("--right-size", 50)]
# With limits of hours, the released report would take hours itself.
STOPPED_AT_FACTOR = 5


def source_of(commit):
    folder = ROOT / "build" / commit
    if not (folder / "built").exists():
        saved = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(saved)) as archive:
            archive.extractall(folder, filter="data")
        subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=folder, check=True)
        (folder / "built").touch()
    return folder / "src"


def write_log(path, limits):
    write_sacct_log(path, JOBS, JOBS / JOBS_A_DAY, JOB_NODES * GPUS, tight_limits=limits == "hours")


def compare(folder, limits):
    released, stores = {"PYTHONPATH": str(source_of(RELEASED))}, (folder / "new/store", folder / "released/store")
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


def questions(folder):
    apart(write_log, folder / "sacct.txt", "days")
    measure("import", folder / "sacct.txt", "--store", folder / "store", "--timezone", "UTC", *CLUSTER)
    apart(write_summaries, folder / "store", SUMMARIES)
    uni = (UNI / "jobs.txt.gz", "--cluster", UNI / "slurm.conf")
    sites = {"uni": (uni, EDITS + CHANGES), "month": ((folder / "store",), [("--add-gpus", 400), *CHANGES])}
    print(f"Targets: whatif within {WHATIF_FACTOR} times one simulate, and the report within {PLAN_FACTOR} times.")
    results = []

    def show(label, seconds, gib, other_s, factor):
        results.append(seconds <= factor * other_s)
        times = f"{seconds:6.1f} s, {gib:.2f} GiB, {seconds / other_s:.1f} times {other_s:.1f} s"
        print(f"  {label:<42}{times}  {verdict(results[-1])}", flush=True)

    for name, (source, changes) in sites.items():
        for option, value in changes:
            once_s, _, _ = measure("simulate", *source, "--policy", "slurm")
            seconds, gib, _ = measure("whatif", *source, option, value, "--out", folder / "out")
            show(f"{name} {option} {Path(str(value)).name}", seconds, gib, once_s, WHATIF_FACTOR)
        report = "report", *source, "--out", folder / "page.html"
        before_s, _, _ = measure(*report, PYTHONPATH=str(source_of(WITHOUT_PLAN)))
        show(f"{name} report", *measure(*report)[:2], before_s, PLAN_FACTOR)
    return all(results)


def main():
    results = []
    for part in sys.argv[1:] or ("days", "hours", "questions"):
        with tempfile.TemporaryDirectory() as folder:
            results.append(questions(Path(folder)) if part == "questions" else compare(Path(folder), part))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
