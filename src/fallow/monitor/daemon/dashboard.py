"""A Grafana dashboard for the monitor's endpoint."""

from typing import Any

_NODES = 'node=~"$node"'
_HELD = f"on(uuid) fallow_gpu_job_share{{{_NODES}}}"
_EACH = "{{node}} GPU {{gpu}}"


def _gpu(name: str) -> str:
    return f"fallow_gpu_{name}{{{_NODES}}}"


def _by_job(name: str) -> str:
    share = _gpu("job_share")
    return f"avg by (job_id) ((0 * {share} + 1) * on(node, uuid) group_left {_gpu(name)})"


# A title, a unit and a query.
_FIGURES = (
    ("GPUs held", "none", f"sum({_gpu('job_share')}) or vector(0)"),
    ("Held but idle", "none", f"count({_gpu('busy_ratio')} < 0.01 and {_HELD}) or vector(0)"),
    ("Busy time of held GPUs", "percentunit", f"avg({_gpu('busy_ratio')} and {_HELD})"),
    ("SM activity of held GPUs", "percentunit", f"avg({_gpu('sm_active_ratio')} and {_HELD})"),
)
# A title, a unit, a query and a legend.
_CHARTS = (
    ("SM activity", "percentunit", _gpu("sm_active_ratio"), _EACH),
    ("Busy time (not a measure of work)", "percentunit", _gpu("busy_ratio"), _EACH),
    ("SM activity by job (GPU-wide where shared)", "percentunit", _by_job("sm_active_ratio"), "{{job_id}}"),
    ("Memory used", "percentunit", f"{_gpu('memory_used_bytes')} / {_gpu('memory_total_bytes')}", _EACH),
    ("Power", "watt", _gpu("power_watts"), _EACH),
    ("Temperature", "celsius", _gpu("temperature_celsius"), _EACH),
    ("PCIe traffic", "binBps", f"{_gpu('pcie_tx_bytes_per_second')} + {_gpu('pcie_rx_bytes_per_second')}", _EACH),
    ("NVLink traffic", "binBps", f"{_gpu('nvlink_tx_bytes_per_second')} + {_gpu('nvlink_rx_bytes_per_second')}", _EACH),
    ("Sampler restarts in an hour", "none", f"increase(fallow_sampler_restarts_total{{{_NODES}}}[1h])", "{{node}}"),
    ("Segments waiting for the store", "none", f"fallow_spool_segments{{{_NODES}}}", "{{node}}"),
)
_SOURCE = {"type": "prometheus", "uid": "${source}"}


def dashboard() -> dict[str, Any]:
    figures = [
        _panel("stat", title, unit, query, "", {"x": 6 * nth, "y": 0, "w": 6, "h": 4})
        for nth, (title, unit, query) in enumerate(_FIGURES)
    ]
    charts = [
        _panel("timeseries", *chart, {"x": 12 * (nth % 2), "y": 4 + 8 * (nth // 2), "w": 12, "h": 8})
        for nth, chart in enumerate(_CHARTS)
    ]
    source = {"name": "source", "label": "Source", "type": "datasource", "query": "prometheus"}
    nodes = {
        "name": "node",
        "label": "Node",
        "type": "query",
        "datasource": _SOURCE,
        "query": "label_values(fallow_gpu_info, node)",
        "refresh": 2,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }
    return {
        "uid": "fallow-gpus",
        "title": "Fallow: GPUs",
        "schemaVersion": 39,
        "time": {"from": "now-3h", "to": "now"},
        "refresh": "1m",
        "templating": {"list": [source, nodes]},
        "panels": [panel | {"id": nth} for nth, panel in enumerate((*figures, *charts), 1)],
    }


def _panel(kind: str, title: str, unit: str, query: str, legend: str, place: dict[str, int]) -> dict[str, Any]:
    limits = {"min": 0, "max": 1} if unit == "percentunit" else {"min": 0}
    return {
        "type": kind,
        "title": title,
        "datasource": _SOURCE,
        "gridPos": place,
        "fieldConfig": {"defaults": {"unit": unit, "color": {"mode": "palette-classic"}, **limits}, "overrides": []},
        "targets": [{"refId": "A", "expr": query, "legendFormat": legend}],
    }
