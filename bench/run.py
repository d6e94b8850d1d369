"""The engine's and the reader's speed, as multiples of a yardstick timed in the same run.

usage: python bench/run.py [LOGS]     LOGS is the folder of public job logs (default: ../shared/data/logs)
"""

import gzip
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import plain_easy
import polars as pl
from sacct_log import write_sacct_log

from fallow.api.inputs import read_history, scope_of
from fallow.formats.detect import read_file
from fallow.ingest.inputs import Inputs
from fallow.model.options import ClusterOptions, ReadOptions
from fallow.replay.policies import Policy
from fallow.replay.run import replay
from fallow.replay.scenario import build_scenario
from fallow.slurm.site import Site

LOGS = Path(__file__).resolve().parents[2] / "shared/data/logs"
ROUNDS = 15
KTH = "KTH-SP2-filtered.swf.gz"
AAIC = ClusterOptions(nodes=40, gpus_per_node=8)
# Name, log, cluster, placement, and the multiple of the yardstick to reach.
REPLAYS = (
    ("KTH, one pool", KTH, None, None, 30),
    ("RICC, one pool", "RICC-2010-2.swf.gz", None, None, 8),
    ("AAIC 2018Q2, one pool", "aaicwl-2018Q2.csv.gz", AAIC, "pool", 8),
    ("AAIC 2018Q4, node by node", "aaicwl-2018Q4.csv.gz", AAIC, None, 3),
)
SACCT_ROWS, READ_RATIO, READ_GIB = 1_000_000, 5, 2


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def spread(values):
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:5.1f}× (quartiles {low:.1f}–{high:.1f})"


def verdict(met):
    return "met" if met else "MISSED"


@cache
def plain_jobs(logs):
    with gzip.open(logs / KTH, "rt") as log:
        rows = [line.split() for line in log if line.strip() and not line.lstrip().startswith(";")]
    return sorted(plain_easy.Job(int(r[1]), int(r[0]), min(int(r[3]), int(r[8])), int(r[7]), int(r[8])) for r in rows)


def plain_rate(logs):
    """The yardstick's jobs a second."""
    jobs = plain_jobs(logs)
    return len(jobs) / seconds(lambda: plain_easy.easy(jobs, 100))


def bench_engine(logs):
    print(f"EASY, against plain_easy.py on KTH. Medians of {ROUNDS} rounds; the two alternate within each.")
    results = []
    for name, log, cluster, placement, target in REPLAYS:
        scope = scope_of(inputs := Inputs.of(logs / log, cluster=cluster), read_history(inputs))
        scenario = build_scenario(scope, Site(), Policy(placement=placement))
        plain, engine = [], []
        for _ in range(ROUNDS):
            plain.append(plain_rate(logs))
            # The engine runs for as long as the yardstick did, so that a noisy machine hits both alike.
            runs = []
            while sum(runs) < len(plain_jobs(logs)) / plain[-1]:
                runs.append(replay(scenario).engine_s)
            engine.append(scenario.jobs["job"].count() / statistics.mean(runs))
        ratios = [fast / slow for fast, slow in zip(engine, plain, strict=True)]
        results.append(statistics.median(ratios) >= target)
        rates = f"{statistics.median(engine):>10,.0f} jobs/s, yardstick {statistics.median(plain):,.0f}"
        print(f"  {name:<26}{rates}  {spread(ratios)}  target {target}×: {verdict(results[-1])}", flush=True)
    return all(results)


def bench_reader():
    print(f"{SACCT_ROWS:,} generated sacct rows, against Polars splitting the same file into strings.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sacct.txt"
        # In processes of their own, so that the peak below is the reader's alone.
        subprocess.run([sys.executable, __file__, "--write", path], check=True)
        peak_gib = float(subprocess.check_output([sys.executable, __file__, "--peak", path]))
        ours, theirs = [], []
        for _ in range(7):
            theirs.append(seconds(lambda: split(path)))
            ours.append(seconds(lambda: read(path)))
        size = path.stat().st_size / 2**20
    ratios = [slow / fast for slow, fast in zip(ours, theirs, strict=True)]
    fast_enough, small_enough = statistics.median(ratios) <= READ_RATIO, peak_gib < READ_GIB
    times = f"{size:.0f} MiB in {statistics.median(ours):.2f} s, Polars {statistics.median(theirs):.2f} s"
    print(f"  {times}  {spread(ratios)}  target at most {READ_RATIO}×: {verdict(fast_enough)}")
    print(f"  peak memory {peak_gib:.2f} GiB  target under {READ_GIB} GiB: {verdict(small_enough)}")
    return fast_enough and small_enough


def split(path):
    return pl.read_csv(path, separator="|", quote_char=None, infer_schema=False, truncate_ragged_lines=True)


def read(path):
    jobs = read_file(path, ReadOptions(timezone="Europe/Oslo")).jobs
    assert jobs.height == SACCT_ROWS, jobs.height


def own_peak_gib():
    """From /proc, because the figure in getrusage starts at the parent's peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 2**20


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_sacct_log(Path(sys.argv[2]), SACCT_ROWS)
    elif sys.argv[1:2] == ["--peak"]:
        read(Path(sys.argv[2]))
        print(own_peak_gib())
    else:
        logs = Path(sys.argv[1]) if sys.argv[1:] else LOGS
        if not (logs / KTH).exists():
            print(f"{logs} lacks the public logs, so the engine is not timed. See docs/benchmarks.md.")
        engine_met = not (logs / KTH).exists() or bench_engine(logs)
        sys.exit(0 if bench_reader() and engine_met else 1)
