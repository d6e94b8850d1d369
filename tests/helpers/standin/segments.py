"""Spool segments written by hand, with times in seconds from the first of January 2026."""

import math
import struct

from fallow.formats.samples.takes import Take
from fallow.model.samples.devices import METRICS, Device
from fallow.model.samples.records import FORMAT_VERSION, NS, Header, Holder, Holding, Ticks
from fallow.system.checksummed_records import framed
from helpers.standin.gpus import recording

BOOT_S, T0 = 1000, 1_767_225_600
_RECORDED = {"memory_bandwidth_pct": "dram_bw_pct", "busy_pct": "util_gpu_pct", "power_w": "power_instant_mw"}


def ns(seconds):
    return round((BOOT_S + seconds) * NS)


def header(gpus=1, start=0, node="g1", slow=()):
    devices = tuple(Device(f"GPU-{n}", n, "Gpu", 80_000, probe="nvml-gpm", slow_metrics=slow) for n in range(gpus))
    return Header(FORMAT_VERSION, "monitor", node, ns(start), (T0 - BOOT_S) * NS, 100, 5000, METRICS, devices)


def ticks(times, readings):
    """`readings` has, for each time, a dict of metrics for each GPU."""
    values = [gpu.get(name, math.nan) for reading in readings for gpu in reading for name in METRICS]
    return Ticks(
        ns(times[-1]), struct.pack(f"<{len(times)}q", *map(ns, times)), struct.pack(f"<{len(values)}f", *values)
    )


def steady(start, end, *gpus):
    """A frame for each second."""
    return [ticks([second + n / 10 for n in range(1, 11)], [gpus] * 10) for second in range(start, end)]


def job(number, start, end=None, gpus=(0,), restart=0):
    key = f"{number}@{start}"
    holdings = (Holding(f"GPU-{gpu}", key, "prolog", ns(start), None if end is None else ns(end)) for gpu in gpus)
    return [Holder(key, "job", ns(start), str(number), str(number), restart=restart, user="ann"), *holdings]


def as_bytes(*records):
    return b"".join(map(framed, records))


def as_recording(*records):
    (found,) = Take(as_bytes(*records), 0, "segment")
    return found


def recorded(row):
    """A row of the H100 recording, as the probe would give it."""
    reading = {name: float(row[_RECORDED.get(name, name)]) for name in METRICS}
    reading["power_w"] /= 1000
    stale = math.isnan(reading["memory_bandwidth_pct"])
    return {name: reading[name] for name in METRICS[-3:]} if stale else reading


def segment_of_recording(gpus):
    """Each row once, with the recording's own jitter, and a job for each GPU."""
    rows, part = recording(), len(recording()) // gpus
    times = [float(row["unix_s"]) - float(rows[0]["unix_s"]) + 0.1 for row in rows[:part]]
    readings = [[recorded(rows[gpu * part + at]) for gpu in range(gpus)] for at in range(part)]
    jobs = [record for gpu in range(gpus) for record in job(4_000_000 + gpu, 0, gpus=[gpu])]
    return as_recording(header(gpus), *jobs, ticks(times, readings))
