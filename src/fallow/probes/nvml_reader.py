"""Reading one NVIDIA GPU or MIG instance."""

import ctypes
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import pynvml

from fallow.model.samples.devices import METRICS, MIB, Device, Health
from fallow.probes.base import NAN, LinkRates, Reader, Values
from fallow.probes.nvml_calls import ask, direct, is_lasting, is_offered, status_of, view
from fallow.probes.nvml_processes import ProcessLists
from fallow.probes.processes import in_container
from fallow.probes.sources import Gauge, Polled, Source

# Idling and clocks that an operator has set are not throttling.
_THROTTLING = {0x04: "power_cap", 0x08: "hardware", 0x10: "sync_boost", 0x60: "thermal", 0x80: "power_brake"}
# These share their memory with the host, which may leave its file cache there.
_COHERENT = re.compile(r"\bG[HB][0-9]{3}\b")
_ALL_LINKS = 2**32 - 1


@dataclass(frozen=True)
class Counters:
    """Where a device's COUNTER_METRICS come from: `names` at every tick, and `slow_names` less often."""

    probe: str = "nvml"
    names: tuple[str, ...] = ()
    source: Source | None = None
    slow_names: tuple[str, ...] = ()
    slow_source: Source | None = None


class NvmlReader(Reader):
    """A call that the GPU lacks is not made again. A MIG instance has no busy time or power."""

    def __init__(self, device: Device, handle: Any, gpu: Any, counters: Counters) -> None:
        self._handle, self._counters = handle, counters
        whole = handle is gpu
        self._processes = ProcessLists(handle)
        gauges: dict[str, Source | None] = {"memory_used_mib": _memory(handle)}
        if gauges["memory_used_mib"] and _COHERENT.search(device.model or "") and not in_container():
            gauges["memory_used_mib"] = Polled(self._held_memory, METRICS.index("memory_used_mib"))
        gauges |= {"busy_pct": _busy(gpu), "power_w": _power(gpu)} if whole else {}
        self._links = LinkRates(self._count_links if whole and counters.probe == "nvml" else lambda: None)
        self._health_calls = {name: call for name, call in _HEALTH_CALLS.items() if is_offered(call, gpu)}
        self._gpu = gpu
        slow = (*counters.slow_names, *self._links.names)
        given = {*counters.names, *slow, *(name for name, gauge in gauges.items() if gauge)}
        metrics = tuple(name for name in METRICS if name in given)
        super().__init__(
            msgspec.structs.replace(device, probe=counters.probe, metrics=metrics, slow_metrics=slow),
            [source for source in (counters.source, *gauges.values()) if source],
        )

    def read_slow(self) -> dict[str, float]:
        row = array("f", [NAN]) * len(METRICS)
        if self._counters.slow_source:
            self._counters.slow_source.fill(row, 0)
        return {name: row[METRICS.index(name)] for name in self._counters.slow_names} | self._links.read()

    def health(self) -> Health:
        return Health(**{name: ask(call, self._gpu) for name, call in self._health_calls.items()})

    def processes(self) -> dict[int, int | None]:
        return self._processes.read() or {}

    def _held_memory(self) -> Values:
        """The used memory, which is nobody's if no process is on the GPU."""
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, self._handle, pynvml.nvmlMemory_v2)
        return (0 if self._processes.read() == {} else memory.used / MIB if memory else NAN,)

    def _count_links(self) -> list[int] | None:
        ids = (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX)
        fields = ask(pynvml.nvmlDeviceGetFieldValues, self._handle, [(field, _ALL_LINKS) for field in ids])
        return [field.value.ullVal for field in fields] if fields and not any(f.nvmlReturn for f in fields) else None


class _Number(ctypes.Structure):
    _fields_ = (("value", ctypes.c_uint),)


def _gauge(
    metric: str, name: str, arguments: tuple[Any, ...], result: Any, scale: float, status: Any = None
) -> Gauge | None:
    """A gauge for the NVML function `name`, or None if the GPU lacks it."""
    call, status = direct(name, *arguments), status or array("I", [0])
    if not call or is_lasting(status_of(name, *arguments) or status[0]):
        return None
    return Gauge(METRICS.index(metric), call, result, scale, status)


def _busy(gpu: Any) -> Gauge | None:
    rates = pynvml.c_nvmlUtilization_t()
    return _gauge("busy_pct", "nvmlDeviceGetUtilizationRates", (gpu, rates), view(rates, "gpu", "I"), 1)


def _memory(handle: Any) -> Gauge | None:
    """The gauge of used memory. Version 1 of the call is the fallback: it counts the driver's reserve as used."""
    new, old = pynvml.c_nvmlMemory_v2_t(), pynvml.c_nvmlMemory_t()
    new.version = pynvml.nvmlMemory_v2
    calls = (("nvmlDeviceGetMemoryInfo_v2", new), ("nvmlDeviceGetMemoryInfo", old))
    gauges = (_gauge("memory_used_mib", name, (handle, out), view(out, "used", "Q"), 1 / MIB) for name, out in calls)
    return next(filter(None, gauges), None)


def _power(gpu: Any) -> Gauge | None:
    """The gauge of instant power. The plain call is the fallback: it averages over a second on newer GPUs."""
    field, number = pynvml.c_nvmlFieldValue_t(), _Number()
    field.fieldId = pynvml.NVML_FI_DEV_POWER_INSTANT
    value, status = view(field, "value", "I"), view(field, "nvmlReturn", "I")
    instant = _gauge("power_w", "nvmlDeviceGetFieldValues", (gpu, 1, field), value, 0.001, status)
    return instant or _gauge("power_w", "nvmlDeviceGetPowerUsage", (gpu, number), view(number, "value", "I"), 0.001)


def _throttled_by(gpu: Any) -> tuple[str, ...]:
    # Drivers before 535 have only the older name.
    mask = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, gpu)
    mask = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu) if mask is None else mask
    return tuple(name for bits, name in _THROTTLING.items() if mask & bits)


def _errors(kind: int) -> Callable[[Any], Any]:
    return lambda gpu: pynvml.nvmlDeviceGetTotalEccErrors(gpu, kind, pynvml.NVML_VOLATILE_ECC)


_HEALTH_CALLS: dict[str, Callable[[Any], Any]] = {
    "sm_clock_mhz": lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM),
    "temperature_c": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "throttled_by": _throttled_by,
    "corrected_errors": _errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
    "uncorrected_errors": _errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
}
