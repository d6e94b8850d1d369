"""The curve of `fallow capacity` on generated M/M/c queues, against Erlang's formula.

usage: python bench/capacity.py
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.queues import draw_jobs, erlang_wait_s, waits_in_turn, write_queue
from run import verdict

import fallow

JOBS, SERVICE_S, WITHIN_PCT = 1_000_000, 1200, 5
# Nodes, GPUs in each, and the mean number of busy GPUs. A queue's seed is its place here.
QUEUES = ((2, 1, 1.5), (8, 1, 6.8), (8, 4, 28.8))
# Under this, too few jobs wait for their mean to be known to 5%.
SHORTEST_S = 10


def errors_of(seed, folder):
    nodes, each, offered = QUEUES[seed]
    jobs = draw_jobs(JOBS, offered, seed, SERVICE_S)
    log = write_queue(Path(folder) / "jobs.txt", *jobs, nodes * each)
    options = fallow.CapacityOptions(target_wait_s=6 * 3600)
    (found,) = fallow.plan_capacity(log, options, cluster=fallow.ClusterOptions(None, nodes, each, 8)).by_gpu_type
    print(f"{nodes} nodes of {each}, {offered} busy")
    for gpus, wait_s in found.curve.select("gpus", "mean_wait_s").rows():
        theory_s, exact_s = erlang_wait_s(gpus, offered, SERVICE_S), waits_in_turn(*jobs, gpus).mean()
        error = 100 * (wait_s / theory_s - 1)
        print(f"  {gpus:3} GPUs {wait_s:9.1f} s, theory {theory_s:9.1f} s, {error:+6.1f}%; in turn {exact_s:9.1f} s")
        yield from [abs(error)] * (theory_s >= SHORTEST_S)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        worst = max(error for seed in range(len(QUEUES)) for error in errors_of(seed, scratch))
    print(f"Worst error for waits of {SHORTEST_S} s or more: {worst:.1f}%, {verdict(worst <= WITHIN_PCT)}")
    sys.exit(worst > WITHIN_PCT)
