"""Summarising generated samples, against a bare Polars scan that averages the same columns of the same files.

usage: python bench/summaries.py
"""

import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.standin.signals import measured, stalling
from helpers.standin.stores import gpu, recording
from run import own_peak_gib, seconds, spread, verdict

from fallow.analysis.findings.facts import run_facts
from fallow.analysis.periods.phases import search_pieces
from fallow.analysis.periods.pieces import pending_pieces
from fallow.analysis.samples.digest import digest
from fallow.analysis.samples.measured import Measured
from fallow.config import Thresholds
from fallow.model.jobs.history import History
from fallow.model.samples.devices import METRICS
from fallow.model.samples.recording import SCHEMAS
from fallow.model.samples.usage import PERIODS, SAME_HOLDING, merged
from fallow.model.units import HOUR, MINUTE
from fallow.store.folder import locked_store
from fallow.store.measurements import add_digest, files_of, read_daily
from fallow.store.raw import RawSamples

ROUNDS, PLAIN_RATIO, PERIODS_RATIO, GROWTH = 7, 5, 30, 1.25
JOB_S, JOB_SIZES = 6 * HOUR, (4, 2, 1, 1)
PARTS = {"6 hours": JOB_S, "15 minutes": 15 * MINUTE}


def job_series(random, gpus, is_periodic):
    count = JOB_S * 10
    stalled = stalling(random, random.uniform(1, 20), 0.3, JOB_S, 0.03) if is_periodic else np.zeros(count)
    for _ in range(gpus):
        sm = measured(random, 85 - 80 * stalled, 3, gaps=0)
        rate = measured(random, 2 + 90 * stalled, 1, gaps=0) * 100
        others = {name: rate if name.endswith("_s") else sm / 3 for name in METRICS[1:8]}
        yield gpu(sm, (sm * 1.1).clip(max=100), 30_000, **others)


def node_parts(node, part_s):
    """Four jobs on 8 GPUs for six hours, half of them periodic."""
    random = np.random.default_rng(node)
    jobs = [list(job_series(random, size, nth % 2 == 0)) for nth, size in enumerate(JOB_SIZES)]
    for start in range(0, JOB_S, part_s):
        ticks, found = slice(start * 10, (start + part_s) * 10), []
        for nth, gpus in enumerate(jobs):
            cut = [{name: v[ticks] if np.ndim(v) else v for name, v in series.items()} for series in gpus]
            first = sum(JOB_SIZES[:nth])
            found.append(recording(10 * node + nth, start, part_s, cut, f"g{node}", first, job_start_s=0))
        tables = {n: pl.concat(getattr(r, n) for r in found) for n in ("spans", "samples", "holders", "holdings")}
        yield replace(found[0], devices=tuple(d for r in found for d in r.devices), **tables)


def build(store, nodes, part_s):
    """Returns what is known of each file beside its samples."""
    recordings = []
    with locked_store(store):
        for node in range(nodes):
            for nth, found in enumerate(node_parts(node, part_s)):
                add_digest(store, found.node, "monitor", str(nth), digest(found))
                recordings.append(replace(found, samples=found.samples.clear()))
    return sorted(recordings, key=lambda found: found.node)


def bare(paths):
    return pl.scan_parquet(paths).select(pl.col(METRICS).mean()).collect()


def summarise(paths, recordings):
    timelines = []
    for path, found in zip(paths, recordings, strict=True):
        samples = pl.scan_parquet(path).select(*SCHEMAS["samples"]).with_columns(pl.col("time").dt.epoch("ms"))
        timelines.append(digest(replace(found, samples=samples.collect())).timeline)
    return merged(pl.concat(timelines), SAME_HOLDING)


def periods_of(store, summaries):
    return search_pieces(pending_pieces(summaries, pl.DataFrame(schema=PERIODS)), RawSamples([store]))


def judge(store):
    """What a report does with a store's measurements."""
    found = Measured.matched(read_daily([store], "summaries"), read_daily([store], "periods"), History().jobs)
    return run_facts(History().jobs, found, None, Thresholds())


def bench_speed(name, store, recordings):
    paths = files_of(store, "samples")
    count, summaries = pl.scan_parquet(paths).select(pl.len()).collect().item(), summarise(paths, recordings)
    assert periods_of(store, summaries).drop_nulls("period_s")["job_id"].n_unique() == summaries.height // 4
    work = (bare, paths), (summarise, paths, recordings), (periods_of, store, summaries), (judge, store)
    rounds = [[seconds(lambda step=step: step[0](*step[1:])) for step in work] for _ in range(ROUNDS)]
    print(f"{count:,} samples in files of {name}. The bare scan takes {statistics.median(r[0] for r in rounds):.2f} s.")
    results = []
    for label, steps, target in (("summaries", [1], PLAIN_RATIO), ("with periods", [1, 2], PERIODS_RATIO)):
        times = [sum(times[step] for step in steps) for times in rounds]
        ratios = [ours / r[0] for ours, r in zip(times, rounds, strict=True)]
        results.append(statistics.median(ratios) <= target)
        rate = f"{count / statistics.median(times) / 1e6:5.1f} million a second"
        print(f"  {label:<14}{rate}  {spread(ratios)}  target at most {target}×: {verdict(results[-1])}")
    print(f"  a report's reading of the stored summaries {spread([r[3] / r[0] for r in rounds])}", flush=True)
    return all(results)


def peak_gib(store):
    """In a process of its own. One node's holdings serve for all, since only memory is measured."""
    summaries = read_daily([store], "summaries")
    for path in files_of(store, "samples"):
        samples = pl.read_parquet(path, columns=list(SCHEMAS["samples"])).with_columns(pl.col("time").dt.epoch("ms"))
        node = path.parents[2].name
        digest(replace(recording(1, 0, JOB_S, [gpu(np.nan)] * 8, node), samples=samples))
    periods_of(store, summaries)
    judge(store)
    return own_peak_gib()


def main():
    with tempfile.TemporaryDirectory() as folder:
        results = [bench_speed(name, s := Path(folder, name), build(s, 4, part_s)) for name, part_s in PARTS.items()]
        build(large := Path(folder, "large"), 40, JOB_S)
        stores = Path(folder, "6 hours"), large
        small_gib, large_gib = (float(subprocess.check_output([sys.executable, __file__, store])) for store in stores)
    results.append(large_gib <= GROWTH * small_gib)
    print(f"Peak memory: {small_gib:.2f} GiB, and {large_gib:.2f} for ten times the samples: {verdict(results[-1])}")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(print(peak_gib(Path(sys.argv[1]))) if sys.argv[1:] else main())
