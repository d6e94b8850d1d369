"""Queues with a known answer: jobs of one GPU that arrive at random, and run for random times (M/M/c)."""

import heapq
from math import factorial

import numpy as np
import polars as pl

from helpers.support import HOUR, T0

SERVICE_S = 2 * HOUR


def erlang_wait_s(gpus, offered, service_s=SERVICE_S):
    """The mean wait by Erlang's C formula. `offered` is the mean number of busy GPUs."""
    queued = offered**gpus / factorial(gpus) * gpus / (gpus - offered)
    chance = queued / (queued + sum(offered**busy / factorial(busy) for busy in range(gpus)))
    return chance * service_s / (gpus - offered)


def draw_jobs(count, offered, seed, service_s=SERVICE_S):
    """Arrivals and run times. The values cover their distribution evenly, in random order, so the load is exact."""
    random = np.random.default_rng(seed)

    def exponential(mean):
        return -mean * np.log1p(-(random.permutation(count) + random.random(count)) / count)

    return exponential(service_s / offered).cumsum().astype(int), exponential(service_s).round().astype(int).clip(1)


def waits_in_turn(arrival, run, gpus):
    free, waits = [0] * gpus, []
    for came, took in zip(arrival.tolist(), run.tolist(), strict=True):
        start = max(came, free[0])
        heapq.heapreplace(free, start + took)
        waits.append(start - came)
    return np.array(waits)


def write_queue(path, arrival, run, gpus):
    start = T0 + arrival + waits_in_turn(arrival, run, gpus)
    times = {"JobID": np.arange(len(run)) + 1, "Submit": T0 + arrival, "Start": start, "End": start + run}
    same = {"User": "u", "State": "COMPLETED", "Timelimit": "2-00:00:00", "AllocTRES": "cpu=1,gres/gpu=1,node=1"}
    pl.DataFrame(times | same).write_csv(path, separator="|")
    return path
