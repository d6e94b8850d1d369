"""How much longer `fallow job ID` takes on a store of a million jobs than on one of ten thousand.

usage: python bench/one_job.py [FOLDER]     The stores are kept in FOLDER, if one is given, and used again.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from run import verdict
from sacct_log import write_sacct_log
from scale import apart, measure

SIZES, DAYS, ROUNDS, MOST_TIMES = (10_000, 1_000_000), 365, 7, 2
FIRST_ID = 10_000_000


def store_of(folder, jobs):
    store, log = folder / f"store-{jobs}", folder / "sacct.txt"
    if not store.exists():
        apart(write_sacct_log, log, jobs, DAYS)
        cluster = "--nodes", 400, "--gpus-per-node", 8, "--cpus-per-node", 64
        measure("import", log, "--store", store, "--timezone", "UTC", *cluster)
        log.unlink()
    return store


def main(folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        stores = {jobs: store_of(Path(folder or scratch), jobs) for jobs in SIZES}
        rounds = [[measure("job", FIRST_ID + jobs // 2 + 50, stores[jobs]) for jobs in SIZES] for _ in range(ROUNDS)]
    for jobs, runs in zip(SIZES, zip(*rounds, strict=True), strict=True):
        seconds, gib, _ = zip(*runs, strict=True)
        print(f"{jobs:>9,} jobs: {statistics.median(seconds):.2f} s, {max(gib):.2f} GiB")
    low, times, high = statistics.quantiles((large[0] / small[0] for small, large in rounds), n=4)
    met = times <= MOST_TIMES
    print(f"{times:.2f} times as long (quartiles {low:.2f}–{high:.2f}); at most {MOST_TIMES}: {verdict(met)}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
