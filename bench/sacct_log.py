"""A generated `sacct -X -P` log with the variety of a real one, for timing the reader."""

import math

import numpy as np
import polars as pl

from fallow.replay.textbook import replay_pool


def write_sacct_log(path, rows, days=90, capacity=None, tight_limits=False, nodes=399, begins=1_775_001_600):
    """In local time, with arrays, some thousands of distinct requests, and 1 awkward name in 1,000.

    Waits are random. With `capacity` they are those of EASY on that many GPUs, jobs come in a daily wave, and 1 in 30
    is cancelled before it runs. Time limits are 2 to 7 days, or with `tight_limits` mostly 1 to 12 hours.
    """
    random = np.random.default_rng(0)
    submit = np.sort(random.integers(0, round(days * 86400), rows)) + begins
    if capacity:
        submit += (0.8 * 86400 / math.tau * np.sin(math.tau * submit / 86400)).astype(int)
        submit.sort()
    frame = pl.DataFrame(
        {
            "raw": np.arange(rows) + 10_000_000,
            "submit": submit,
            "wait": random.exponential(3000, rows).astype(int),
            "run": np.minimum(random.lognormal(7, 2, rows), 172_800).astype(int),
            "user": random.zipf(1.3, rows) % 900,
            "gpus": random.choice([0, 1, 2, 4, 8], rows),
            "cpus": random.integers(1, 33, rows),
            "gib": random.integers(1, 33, rows) * 4,
            "node": random.integers(1, nodes + 1, rows),
            "state": random.choice(["COMPLETED", "FAILED", "TIMEOUT", "CANCELLED by 5012"], rows),
            "limit_h": random.choice([48, 72, 96, 168], rows),
        }
    )
    if tight_limits:
        hours = np.maximum(random.choice([1, 2, 4, 8, 12], rows), frame["run"].to_numpy() // 2400 + 1)
        frame = frame.with_columns(limit_h=hours)
    ran = (pl.col("raw") % 30 > 0) | (not capacity)
    if capacity:
        is_queued = frame.select(ran & (pl.col("gpus") > 0)).to_series()
        queued = frame.filter(is_queued)
        starts = replay_pool(*(queued[name].to_numpy() for name in ("submit", "gpus", "run")), capacity)
        waits = pl.zeros(rows, pl.Int64, eager=True).scatter(is_queued.arg_true(), starts - queued["submit"])
        frame = frame.with_columns(wait=pl.when(ran).then(waits).otherwise(5), run=pl.col("run") * ran)
    raw, gpus, start = pl.col("raw"), pl.col("gpus"), pl.col("submit") + pl.col("wait")

    def moment(second):
        return pl.from_epoch(second).dt.strftime("%Y-%m-%dT%H:%M:%S")

    def tres(typed):
        devices = pl.format(",gres/gpu:a100={},gres/gpu={}", gpus, gpus) if typed else pl.format(",gres/gpu={}", gpus)
        devices = pl.when(gpus > 0).then(devices).otherwise(pl.lit(""))
        return pl.format("billing={},cpu={}{},mem={}G,node=1", pl.col("cpus") + 30 * gpus, "cpus", devices, "gib")

    awkward = pl.when(raw % 2000 == 1).then(pl.lit("|b|c")).when(raw % 2000 == 2).then(pl.lit("\nmore"))
    frame.select(
        JobID=pl.when(raw % 100 < 30).then(pl.format("{}_{}", raw // 100 * 100, raw % 100)).otherwise(raw.cast(str)),
        JobIDRaw=raw,
        User=pl.format("user{}", "user"),
        Account=pl.format("project{}", pl.col("user") % 60),
        Partition=pl.when(gpus > 0).then(pl.lit("gpu")).otherwise(pl.lit("cpu")),
        QOS=pl.lit("normal"),
        State=pl.when(ran).then("state").otherwise(pl.lit("CANCELLED by 5012")),
        ExitCode=pl.lit("0:0"),
        Submit=moment(pl.col("submit")),
        Eligible=moment(pl.col("submit")),
        Start=pl.when(ran).then(moment(start)).otherwise(pl.lit("None")),
        End=moment(start + pl.col("run")),
        ElapsedRaw="run",
        Suspended=pl.lit("00:00:00"),
        Timelimit=pl.format("{}-{}:00:00", pl.col("limit_h") // 24, (pl.col("limit_h") % 24).cast(str).str.zfill(2)),
        TimelimitRaw=pl.col("limit_h") * 60,
        Priority=raw % 20_000,
        Reason=pl.lit("None"),
        Flags=pl.lit("SchedMain,StartReceived"),
        NodeList=pl.when(ran).then(pl.format("node{}", "node")).otherwise(pl.lit("None assigned")),
        ReqTRES=tres(typed=False),
        AllocTRES=pl.when(ran).then(tres(typed=True)),
        AdminComment=pl.lit(None, pl.String),
        JobName=pl.format("train-{}{}", raw % 50_000, awkward.otherwise(pl.lit(""))),
    ).write_csv(path, separator="|", quote_style="never")
