"""dcgm-exporter's series, as Prometheus returns them."""

import re
from collections import defaultdict
from collections.abc import Iterable

import msgspec
import polars as pl
from msgspec.structs import replace

from fallow.formats.samples.series import as_recording
from fallow.model.samples.devices import METRICS, MIB, Device
from fallow.model.samples.recording import Recording
from fallow.slurm.hostlist import short_name

# Each series' metric and scale. Graphics engine activity stands in for busy time, which a MIG instance lacks.
SERIES = {
    "DCGM_FI_DEV_GPU_UTIL": ("busy_pct", 1),
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": ("engine_pct", 100),
    "DCGM_FI_DEV_FB_USED": ("memory_used_mib", 1),
    "DCGM_FI_DEV_FB_FREE": ("memory_free_mib", 1),
    "DCGM_FI_DEV_POWER_USAGE": ("power_w", 1),
    "DCGM_FI_PROF_SM_ACTIVE": ("sm_active_pct", 100),
    "DCGM_FI_PROF_SM_OCCUPANCY": ("sm_occupancy_pct", 100),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": ("tensor_pct", 100),
    "DCGM_FI_PROF_DRAM_ACTIVE": ("memory_bandwidth_pct", 100),
    "DCGM_FI_PROF_PCIE_TX_BYTES": ("pcie_tx_mib_s", 1 / MIB),
    "DCGM_FI_PROF_PCIE_RX_BYTES": ("pcie_rx_mib_s", 1 / MIB),
    "DCGM_FI_PROF_NVLINK_TX_BYTES": ("nvlink_tx_mib_s", 1 / MIB),
    "DCGM_FI_PROF_NVLINK_RX_BYTES": ("nvlink_rx_mib_s", 1 / MIB),
}
# The largest valid value for each unit. DCGM writes a missing value as a huge number.
_LARGEST = {"pct": 100.5, "mib": 2**24, "w": 10_000, "s": 2**24}
# For a MIG instance, these metrics describe the whole physical GPU, or are meaningless.
_NOT_FOR_INSTANCES = re.compile("power|pcie|nvlink|busy")


class Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []


def node_of(labels: dict[str, str]) -> str:
    host = labels.get("Hostname") or labels.get("hostname") or labels.get("instance", "").rpartition(":")[0]
    return short_name(host)


def read_series(found: Iterable[Series]) -> list[Recording]:
    """One recording for each node. A shared GPU's series repeat for each job, but are counted once."""
    by_node: dict[str, list[Series]] = defaultdict(list)
    for series in found:
        if series.metric.get("__name__") in SERIES and series.values and node_of(series.metric):
            by_node[node_of(series.metric)].append(series)
    return [_recording(node, series) for node, series in sorted(by_node.items())]


def _recording(node: str, found: list[Series]) -> Recording:
    parts, devices = [], {}
    for series in found:
        labels = series.metric
        device = _device(node, labels)
        devices[device.uuid] = device
        metric, scale = SERIES[labels["__name__"]]
        if labels.get("GPU_I_ID") and _NOT_FOR_INSTANCES.match(metric):
            continue
        points = pl.DataFrame(series.values, {"time": pl.Float64, "value": pl.String}, orient="row")
        value = pl.col("value").cast(pl.Float64, strict=False) * scale
        points = points.select(
            (pl.col("time") * 1000).round().cast(pl.Int64),
            value=pl.when(value.is_between(0, _LARGEST[metric.rpartition("_")[2]])).then(value),
            gpu_uuid=pl.lit(device.uuid),
            metric=pl.lit(metric),
            job=pl.lit(labels.get("hpc_job") or None, pl.String),
        )
        parts.append(points)
    names = {metric for metric, _ in SERIES.values()}
    empty = {"time": pl.Int64, "value": pl.Float64, "gpu_uuid": pl.String, "metric": pl.String, "job": pl.String}
    values = (pl.col("value").filter(pl.col("metric") == name).max().alias(name) for name in names)
    points = pl.concat([pl.DataFrame(schema=empty), *parts])
    rows = points.group_by("gpu_uuid", "time").agg(*values, jobs=pl.col("job").drop_nulls().unique())
    rows = rows.with_columns(busy_pct=pl.coalesce("busy_pct", "engine_pct"))
    size = (pl.col("memory_used_mib") + pl.col("memory_free_mib")).max().cast(pl.Int64)
    sizes = dict(rows.group_by("gpu_uuid").agg(size).iter_rows())
    metrics = tuple(name for name in METRICS if rows[name].count())
    described = [replace(devices[uuid], memory_total_mib=sizes.get(uuid), metrics=metrics) for uuid in sorted(devices)]
    return as_recording(node, "prometheus", described, rows)


def _device(node: str, labels: dict[str, str]) -> Device:
    index, model = labels.get("gpu", ""), labels.get("modelName")
    uuid = labels.get("UUID") or labels.get("uuid") or f"{node}/{index}"
    share = 1.0
    if instance := labels.get("GPU_I_ID"):
        # The exporter gives an instance its GPU's UUID. An A30 has four slices, and the others seven.
        profile = labels.get("GPU_I_PROFILE", "")
        slices = re.match(r"[1-7](?=g\.)", profile)
        share = min(1.0, int(slices[0] if slices else 1) / (4 if "A30" in (model or "") else 7))
        uuid, model = f"{uuid}/{instance}", f"{model or ''} MIG {profile}".strip()
    return Device(uuid, int(index) if index.isdecimal() else None, model, card_share=share, probe="dcgm-exporter")
