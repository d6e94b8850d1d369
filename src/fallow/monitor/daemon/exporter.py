"""The Prometheus endpoint. Means are worked out when someone asks, so that it costs nothing otherwise."""

import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from fallow.model.samples.devices import METRICS, MIB, Device, Health
from fallow.model.samples.records import NS, Checkup, Header, Holder, Holding, Record, Ticks
from fallow.monitor.sampling.messages import known_values

WINDOW_S = 30
# Each metric in Prometheus's base units: its name, its scale and its meaning.
_SERIES = {
    "sm_active_pct": ("sm_active_ratio", 0.01, "Share of the SMs that had work"),
    "sm_occupancy_pct": ("sm_occupancy_ratio", 0.01, "Share of the warp slots in use"),
    "tensor_pct": ("tensor_active_ratio", 0.01, "Share of the time that tensor cores worked"),
    "memory_bandwidth_pct": ("memory_bandwidth_ratio", 0.01, "Share of the memory bandwidth in use"),
    "pcie_tx_mib_s": ("pcie_tx_bytes_per_second", MIB, "PCIe traffic from the GPU"),
    "pcie_rx_mib_s": ("pcie_rx_bytes_per_second", MIB, "PCIe traffic to the GPU"),
    "nvlink_tx_mib_s": ("nvlink_tx_bytes_per_second", MIB, "NVLink traffic from the GPU"),
    "nvlink_rx_mib_s": ("nvlink_rx_bytes_per_second", MIB, "NVLink traffic to the GPU"),
    "busy_pct": ("busy_ratio", 0.01, "Share of the time that anything ran, however small"),
    "memory_used_mib": ("memory_used_bytes", MIB, "Memory in use"),
    "power_w": ("power_watts", 1, "Power drawn"),
}
_HEALTH = {
    "sm_clock_mhz": ("sm_clock_hertz", 1e6, "The SMs' clock."),
    "temperature_c": ("temperature_celsius", 1, "The GPU's temperature."),
    "uncorrected_errors": ("uncorrected_errors", 1, "Uncorrected memory errors since the driver was loaded."),
}
_LABELS = ["node", "gpu", "uuid"]


class Recent:
    """The last half minute of records."""

    def __init__(self) -> None:
        self.node = ""
        self.devices: Sequence[Device] = ()
        self.ticks: deque[Ticks] = deque(maxlen=2 * WINDOW_S)
        self.checkup = Checkup(0, {})

    def take(self, records: Sequence[Record]) -> None:
        for record in records:
            if isinstance(record, Ticks):
                self.ticks.append(record)
            elif isinstance(record, Checkup):
                self.checkup = record
            elif isinstance(record, Header):
                if record.devices != self.devices:
                    self.ticks.clear()
                self.node, self.devices = record.node, record.devices


class MonitorStatus:
    """A copy of what the endpoint shows, taken under the recorder's lock. `figures` are about the monitor itself."""

    def __init__(self, recent: Recent, standing: Sequence[Record], figures: dict[str, tuple[float, str]]) -> None:
        oldest_ns = time.monotonic_ns() - WINDOW_S * NS
        self.node, self.devices, self.figures = recent.node, recent.devices, figures
        self.values = b"".join(ticks.values for ticks in recent.ticks if ticks.until_ns > oldest_ns)
        self.health = recent.checkup.health if recent.checkup.time_ns > oldest_ns else {}
        self.holders = {record.key: record for record in standing if isinstance(record, Holder)}
        self.holdings = [record for record in standing if isinstance(record, Holding)]


class Endpoint(ThreadingWSGIServer):
    """The HTTP server. prometheus_client's own would wake twice a second to ask whether it should stop."""

    def __init__(self, host: str, port: int, state: Callable[[], MonitorStatus]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        registry = CollectorRegistry()
        registry.register(_Collector(state))
        self.set_app(make_wsgi_app(registry))
        self._closing = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(1)
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Ignore errors: a client that hangs up is not worth a line in the log."""

    def _serve(self) -> None:
        while not self._closing:
            self.handle_request()


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        pass


class _Collector(Collector):
    def __init__(self, state: Callable[[], MonitorStatus]) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        state = self._state()
        labels = {device.uuid: [state.node, str(device.index), device.uuid] for device in state.devices}
        yield from _means(state, labels)
        yield from _facts(state, labels)
        yield _holders(state, labels)
        for name, (value, meaning) in state.figures.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"fallow_{name}", meaning, labels=["node"])
            family.add_metric([state.node], value)
            yield family


def _means(state: MonitorStatus, labels: dict[str, list[str]]) -> Iterator[Metric]:
    """Each metric's mean for each GPU. What a GPU does not give is absent, not zero."""
    for metric in METRICS:
        name, scale, meaning = _SERIES[metric]
        family = GaugeMetricFamily(f"fallow_gpu_{name}", f"{meaning}: the mean of {WINDOW_S} s.", labels=_LABELS)
        for uuid, known in known_values(state.values, state.devices, metric).items():
            if known:
                family.add_metric(labels[uuid], sum(known) / len(known) * scale)
        yield family


def _facts(state: MonitorStatus, labels: dict[str, list[str]]) -> Iterator[Metric]:
    info = GaugeMetricFamily("fallow_gpu_info", "The GPU's model and probe.", labels=[*_LABELS, "model", "probe"])
    memory = GaugeMetricFamily("fallow_gpu_memory_total_bytes", "The GPU's memory.", labels=_LABELS)
    throttled = GaugeMetricFamily("fallow_gpu_throttled", "1 if power or heat holds the clocks down.", labels=_LABELS)
    readings = {
        key: GaugeMetricFamily(f"fallow_gpu_{n}", text, labels=_LABELS) for key, (n, _, text) in _HEALTH.items()
    }
    for device in state.devices:
        own, health = labels[device.uuid], state.health.get(device.uuid, Health())
        info.add_metric([*own, device.model or "", device.probe or ""], 1)
        if device.memory_total_mib:
            memory.add_metric(own, device.memory_total_mib * MIB)
        if health.throttled_by is not None:
            throttled.add_metric(own, bool(health.throttled_by))
        for key, family in readings.items():
            if (value := getattr(health, key)) is not None:
                family.add_metric(own, value * _HEALTH[key][1])
    yield from (info, memory, throttled, *readings.values())


def _holders(state: MonitorStatus, labels: dict[str, list[str]]) -> Metric:
    """Each job's share of each GPU. Users are not named, because anyone on the node can read the endpoint."""
    meaning = "A job's share of a GPU. The shares of one GPU add up to 1."
    family = GaugeMetricFamily("fallow_gpu_job_share", meaning, labels=[*_LABELS, "job_id"])
    holdings = [holding for holding in state.holdings if holding.gpu_uuid in labels]
    sharers = Counter(holding.gpu_uuid for holding in holdings)
    holders = ((holding.gpu_uuid, state.holders[holding.holder]) for holding in holdings)
    jobs = Counter((gpu, h.job_id or h.job_id_raw or h.sluid or h.kind) for gpu, h in holders)
    for (gpu, job), count in jobs.items():
        family.add_metric([*labels[gpu], job], count / sharers[gpu])
    return family
