"""Stores filled with generated samples, by the path that a monitor's take."""

import numpy as np
import polars as pl

from fallow.analysis.samples.digest import digest
from fallow.formats.samples.series import job_holders
from fallow.ingest.periods import search_periods, stored_span
from fallow.model.jobs.table import shaped
from fallow.model.samples.devices import METRICS, Device
from fallow.model.samples.recording import SCHEMAS, Recording, table
from fallow.store.folder import locked_store
from fallow.store.measurements import add_digest
from helpers.support import T0

H100 = {"model": "NVIDIA H100 80GB HBM3", "memory_total_mib": 81_559}


def gpu(sm, busy=None, memory=2000, **others):
    """A GPU's series. Any may be one number. It is busy whenever an SM works, unless told otherwise."""
    sm = np.asarray(sm, np.float32)
    busy = np.where(sm > 0, 100, sm) if busy is None else busy
    return {"sm_active_pct": sm, "busy_pct": busy, "memory_used_mib": memory, "power_w": 70 + 4 * sm, **others}


def recording(
    job, start_s, length_s, gpus, node="g1", first_gpu=0, card=H100, origin=T0, job_start_s=None, user="u1", **more
):
    """`start_s` counts from `origin`. A tick whose SM activity is NaN is missing."""
    count, start = round(length_s * 10), round((origin + start_s) * 1000)
    devices = tuple(
        Device(f"GPU-{node}-{first_gpu + n}", first_gpu + n, probe="nvml-gpm", **card) for n in range(len(gpus))
    )
    frames = [
        pl.DataFrame({name: np.broadcast_to(np.float32(values), count) for name, values in series.items()})
        .with_columns(time=start + 100 * (1 + pl.int_range(count)), gpu_uuid=pl.lit(device.uuid), interval_ms=100)
        .filter(pl.col("sm_active_pct").is_not_nan())
        for device, series in zip(devices, gpus, strict=True)
    ]
    assert all(series.keys() <= set(METRICS) for series in gpus)
    span = start, start + count * 100
    began = start if job_start_s is None else round((origin + job_start_s) * 1000)
    return Recording(
        node,
        "monitor",
        devices,
        table("spans", ((device.uuid, *span) for device in devices)),
        pl.concat(shaped(frame, pl.Schema(SCHEMAS["samples"])) for frame in frames),
        "none",
        holders=job_holders(pl.Series([str(job)])).with_columns(job_start=pl.lit(began, pl.Int64), user=pl.lit(user)),
        holdings=table("holdings", ((device.uuid, str(job), "prolog", *span) for device in devices)),
        **more,
    )


def fill(store, *recordings, jobs_go_on=False):
    with locked_store(store):
        for found in recordings:
            part = f"{found.spans['start'][0]}-{found.devices[0].index}"
            add_digest(store, found.node, "monitor", part, digest(found))
        search_periods(
            store, [span for found in recordings for span in stored_span(found.node, found)], jobs_go_on=jobs_go_on
        )
    return store
