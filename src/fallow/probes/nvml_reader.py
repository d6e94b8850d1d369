"""Reading one NVIDIA card or MIG instance."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import pynvml

from fallow.model.devices import COUNTER_METRICS, METRICS, MIB, Device, Health
from fallow.probes.base import NAN, LinkRates, Reader, Values
from fallow.probes.gpm import NO_COUNTERS
from fallow.probes.nvml_calls import ask, direct, refuse, view

# Idling and clocks that an operator has set are not throttling.
_THROTTLING = {0x04: "power_cap", 0x08: "hardware", 0x10: "sync_boost", 0x60: "thermal", 0x80: "power_brake"}
_ALL_LINKS = 2**32 - 1


def _no_counters() -> Values:
    return NO_COUNTERS


@dataclass(frozen=True)
class Counters:
    """Where a device's COUNTER_METRICS come from: `names` at every tick, and `slow_names` less often."""

    probe: str = "nvml"
    names: tuple[str, ...] = ()
    read: Callable[[], Values] = _no_counters
    slow_names: tuple[str, ...] = ()
    read_slow: Callable[[], Values] = _no_counters


class NvmlReader(Reader):
    """Each call is tried once, and one that fails is not made again. A MIG instance has no busy time or power."""

    def __init__(self, device: Device, handle: Any, card: Any, counters: Counters) -> None:
        self._handle, self._counters = handle, counters
        whole = handle is card
        busy = pynvml.c_nvmlUtilization_t()
        self._busy = _first_working(whole, ("nvmlDeviceGetUtilizationRates", (handle,), busy, "gpu", "I"))
        self._memory = self._choose_memory_call()
        self._power = self._choose_power_call(whole)
        self._links = LinkRates(self._count_links if whole and counters.probe == "nvml" else lambda: None)
        self._health_calls = {name: call for name, call in _HEALTH_CALLS.items() if ask(call, card) is not None}
        self._card = card
        lists = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetMPSComputeRunningProcesses)
        self._process_calls = [call for call in lists if ask(call, handle) is not None]
        plain = zip(METRICS[len(COUNTER_METRICS) :], (self._busy, self._memory, self._power), strict=True)
        slow = (*counters.slow_names, *self._links.names)
        given = {*counters.names, *slow, *(name for name, call in plain if call[0] is not refuse)}
        metrics = tuple(name for name in METRICS if name in given)
        super().__init__(msgspec.structs.replace(device, probe=counters.probe, metrics=metrics, slow_metrics=slow))

    def read(self) -> Values:
        ask_busy, busy_arguments, busy = self._busy
        ask_memory, memory_arguments, memory = self._memory
        ask_power, power_arguments, power = self._power
        return (
            *self._counters.read(),
            NAN if ask_busy(*busy_arguments) else busy[0],
            NAN if ask_memory(*memory_arguments) else memory[0] / MIB,
            NAN if ask_power(*power_arguments) or self._power_status[0] else power[0] / 1000,
        )

    def read_slow(self) -> dict[str, float]:
        values = dict(zip(COUNTER_METRICS, self._counters.read_slow(), strict=True))
        return {name: values[name] for name in self._counters.slow_names} | self._links.read()

    def health(self) -> Health:
        return Health(**{name: ask(call, self._card) for name, call in self._health_calls.items()})

    def processes(self) -> dict[int, int | None]:
        found = (process for call in self._process_calls for process in ask(call, self._handle) or ())
        return {process.pid: process.usedGpuMemory and process.usedGpuMemory // MIB for process in found}

    def _choose_memory_call(self) -> "_Call":
        """Version 1 counts what the driver reserves as used, so it comes second."""
        memory = pynvml.c_nvmlMemory_v2_t()
        memory.version = pynvml.nvmlMemory_v2
        return _first_working(
            True,
            ("nvmlDeviceGetMemoryInfo_v2", (self._handle,), memory, "used", "Q"),
            ("nvmlDeviceGetMemoryInfo", (self._handle,), pynvml.c_nvmlMemory_t(), "used", "Q"),
        )

    def _choose_power_call(self, whole: bool) -> "_Call":
        """The plain call averages over a second on newer cards, so it comes second."""
        field = pynvml.c_nvmlFieldValue_t()
        field.fieldId = pynvml.NVML_FI_DEV_POWER_INSTANT
        instant = _first_working(whole, ("nvmlDeviceGetFieldValues", (self._handle, 1), field, "value", "I"))
        self._power_status = view(field, "nvmlReturn", "I")
        if instant[0] is not refuse and not self._power_status[0]:
            return instant
        self._power_status = (0,)
        return _first_working(whole, ("nvmlDeviceGetPowerUsage", (self._handle,), _Number(), "value", "I"))

    def _count_links(self) -> list[int] | None:
        ids = (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX)
        fields = ask(pynvml.nvmlDeviceGetFieldValues, self._handle, [(field, _ALL_LINKS) for field in ids])
        return [field.value.ullVal for field in fields] if fields and not any(f.nvmlReturn for f in fields) else None


class _Number(ctypes.Structure):
    _fields_ = (("value", ctypes.c_uint),)


# A function, its arguments, and a view of its result.
_Call = tuple[Callable[..., int], tuple[Any, ...], Any]


def _first_working(applies: bool, *choices: tuple[str, tuple[Any, ...], Any, str, str]) -> _Call:
    for name, leading, result, field, code in choices if applies else ():
        arguments = (*leading, ctypes.byref(result))
        if not direct(name)(*arguments):
            return direct(name), arguments, view(result, field, code)
    return refuse, (), None


def _throttled_by(card: Any) -> tuple[str, ...]:
    # Drivers before 535 have only the older name.
    mask = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, card)
    mask = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card) if mask is None else mask
    return tuple(name for bits, name in _THROTTLING.items() if mask & bits)


def _errors(kind: int) -> Callable[[Any], Any]:
    return lambda card: pynvml.nvmlDeviceGetTotalEccErrors(card, kind, pynvml.NVML_VOLATILE_ECC)


_HEALTH_CALLS: dict[str, Callable[[Any], Any]] = {
    "sm_clock_mhz": lambda card: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM),
    "temperature_c": lambda card: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
    "throttled_by": _throttled_by,
    "corrected_errors": _errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
    "uncorrected_errors": _errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
}
