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
# The exporter renamed most of them in 4.9. The second of two names is the newer.
_METRICS: dict[str, dict[str, float]] = {
    "busy_pct": {"DEV_GPU_UTIL": 1, "DEV_GPU_UTIL_RATIO": 100},
    "engine_pct": {"PROF_GR_ENGINE_ACTIVE": 100, "PROF_GR_ENGINE_UTIL_RATIO": 100},
    "memory_used_mib": {"DEV_FB_USED": 1, "DEV_FB_USED_BYTES": 1 / MIB},
    "memory_free_mib": {"DEV_FB_FREE": 1, "DEV_FB_FREE_BYTES": 1 / MIB},
    "memory_reserved_mib": {"DEV_FB_RESERVED": 1, "DEV_FB_RESERVED_BYTES": 1 / MIB},
    "memory_total_mib": {"DEV_FB_TOTAL": 1, "DEV_FB_CAPACITY_BYTES": 1 / MIB},
    "power_w": {"DEV_POWER_USAGE": 1, "DEV_BOARD_POWER_WATTS": 1},
    "sm_active_pct": {"PROF_SM_ACTIVE": 100, "PROF_SM_UTIL_RATIO": 100},
    "sm_occupancy_pct": {"PROF_SM_OCCUPANCY": 100, "PROF_SM_OCCUPANCY_RATIO": 100},
    "tensor_pct": {"PROF_PIPE_TENSOR_ACTIVE": 100, "PROF_TENSOR_UTIL_RATIO": 100},
    "memory_bandwidth_pct": {"PROF_DRAM_ACTIVE": 100, "PROF_DRAM_UTIL_RATIO": 100},
    "pcie_tx_mib_s": {"PROF_PCIE_TX_BYTES": 1 / MIB},
    "pcie_rx_mib_s": {"PROF_PCIE_RX_BYTES": 1 / MIB},
    "nvlink_tx_mib_s": {"PROF_NVLINK_TX_BYTES": 1 / MIB},
    "nvlink_rx_mib_s": {"PROF_NVLINK_RX_BYTES": 1 / MIB},
}
SERIES = {f"DCGM_FI_{name}": (metric, scale) for metric, names in _METRICS.items() for name, scale in names.items()}
# DCGM itself has this name for a percentage, which an exporter before 4.9 passes on.
BUSY_RATIO = "DCGM_FI_DEV_GPU_UTIL_RATIO"
# What the exporter calls its host when it asks an engine on the loopback, or runs in a container.
_NO_NODE = re.compile(r"(?i)|localhost|127\..*|\[?::1\]?|[0-9a-f]{12}|.*(dcgm|exporter).*")
# The largest valid value for each unit. DCGM writes a missing value as a huge number.
_LARGEST = {"pct": 100.5, "mib": 2**24, "w": 10_000, "s": 2**24}
# For a MIG instance, these metrics describe the whole physical GPU, or are meaningless.
_NOT_FOR_INSTANCES = re.compile("power|pcie|nvlink|busy")


class Series(msgspec.Struct):
    """A query for a range gives `values`, and one for an instant a `value`."""

    metric: dict[str, str]
    values: list[tuple[float, str]] = []
    value: tuple[float, str] | None = None


def read_series(found: Iterable[Series], *, ratio_in_pct: bool) -> list[Recording]:
    """One recording for each node. A shared GPU's series repeat for each job, but are counted once."""
    scales = SERIES | ({BUSY_RATIO: ("busy_pct", 1)} if ratio_in_pct else {})
    by_node: dict[str, list[Series]] = defaultdict(list)
    for series in found:
        if series.metric.get("__name__") in SERIES and series.values:
            by_node[node_of(series.metric)].append(series)
    return [_recording(node, series, scales) for node, series in sorted(by_node.items()) if node]


def node_of(labels: dict[str, str]) -> str:
    """The exporter's name for its host, or if that names no node, the one under which Prometheus asks."""
    host = short_name(labels.get("Hostname") or labels.get("hostname", ""))
    target = short_name(re.sub(r":[0-9]+$", "", labels.get("instance", "")))
    return target or host if _NO_NODE.fullmatch(host) else host


def _recording(node: str, found: list[Series], scales: dict[str, tuple[str, float]]) -> Recording:
    parts, devices = [], {}
    for series in found:
        labels = series.metric
        device = device_of(node, labels)
        devices[device.uuid] = device
        metric, scale = scales[labels["__name__"]]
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
    empty = {"time": pl.Int64, "value": pl.Float64, "gpu_uuid": pl.String, "metric": pl.String, "job": pl.String}
    values = (pl.col("value").filter(pl.col("metric") == name).max().alias(name) for name in _METRICS)
    points = pl.concat([pl.DataFrame(schema=empty), *parts])
    rows = points.group_by("gpu_uuid", "time").agg(*values, jobs=pl.col("job").drop_nulls().unique())
    rows = rows.with_columns(busy_pct=pl.coalesce("busy_pct", "engine_pct"))
    summed = pl.col("memory_used_mib") + pl.col("memory_free_mib") + pl.col("memory_reserved_mib").fill_null(0)
    size = pl.coalesce("memory_total_mib", summed).max().round().cast(pl.Int64)
    sizes = dict(rows.group_by("gpu_uuid").agg(size).iter_rows())
    metrics = tuple(name for name in METRICS if rows[name].count())
    described = [replace(devices[uuid], memory_total_mib=sizes.get(uuid), metrics=metrics) for uuid in sorted(devices)]
    return as_recording(node, "prometheus", described, rows)


def device_of(node: str, labels: dict[str, str]) -> Device:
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
