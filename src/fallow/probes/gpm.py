"""NVML's performance counters (GPM), on Hopper and later cards."""

import ctypes
import struct
from collections.abc import Callable, Collection
from functools import partial
from operator import itemgetter
from typing import Any

import pynvml

from fallow.model.devices import COUNTER_METRICS
from fallow.probes.base import NAN, Values
from fallow.probes.nvml_calls import ask, direct

_IDS = {
    "sm_active_pct": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy_pct": pynvml.NVML_GPM_METRIC_SM_OCCUPANCY,
    "tensor_pct": pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "memory_bandwidth_pct": pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
    "pcie_tx_mib_s": pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
    "pcie_rx_mib_s": pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
    "nvlink_tx_mib_s": pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
    "nvlink_rx_mib_s": pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
}
# On an H200 at 100 ms, these took the cost from 0.5% of a core to 2.5%.
COSTLY = ("sm_occupancy_pct", "tensor_pct")
NO_COUNTERS: Values = (NAN,) * len(COUNTER_METRICS)
TakeSample = Callable[[Any], int]


def sample_taker(card: Any, instance: int | None) -> TakeSample | None:
    """For the card or one MIG instance of it. None if the card has no GPM."""
    support = ask(pynvml.nvmlGpmQueryDeviceSupport, card)
    if not (support and support.isSupportedDevice):
        return None
    if instance is None:
        return partial(direct("nvmlGpmSampleGet"), card)
    return partial(direct("nvmlGpmMigSampleGet"), card, instance)


def supported(take: TakeSample, names: Collection[str]) -> tuple[str, ...]:
    """Each is asked for alone, because one unknown metric can fail the whole call."""
    samples = [ask(pynvml.nvmlGpmSampleAlloc) for _ in range(2)]
    if None in samples or any(map(take, samples)):
        return ()
    answers = {name: ask(pynvml.nvmlGpmMetricsGet, _request((name,), *samples)) for name in names}
    for sample in samples:
        ask(pynvml.nvmlGpmSampleFree, sample)
    return tuple(name for name, answer in answers.items() if answer and not answer.metrics[0].nvmlReturn)


class Window:
    """Some metrics between one call of `read` and the next."""

    def __init__(self, take: TakeSample, names: tuple[str, ...]) -> None:
        first, second = pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()
        self._turn, self._other_turn = (
            (new, request := _request(names, old, new), ctypes.byref(request))
            for old, new in ((first, second), (second, first))
        )
        self._take, self._compute = take, direct("nvmlGpmMetricsGet")
        self._has_start = not take(first)
        # Each metric is an id, a status, a value and a description.
        metric = f"4xId{ctypes.sizeof(pynvml.c_nvmlGpmMetric_t) - 16}x"
        self._unpack = struct.Struct(
            f"={pynvml.c_nvmlGpmMetricsGet_t.metrics.offset}x{metric * len(names)}"
        ).unpack_from
        self._arrange = itemgetter(*(names.index(name) if name in names else -1 for name in COUNTER_METRICS))
        # Even an idle card has some PCIe traffic, which tells a stale reading where there is no NaN to do so.
        self._zeros_are_stale = "pcie_tx_mib_s" in names and "memory_bandwidth_pct" not in names

    def read(self) -> Values:
        """A value for each of COUNTER_METRICS."""
        sample, request, reference = self._turn
        self._turn, self._other_turn = self._other_turn, self._turn
        had_start, self._has_start = self._has_start, not self._take(sample)
        if not (had_start and self._has_start) or self._compute(reference):
            return NO_COUNTERS
        fields = self._unpack(request)
        statuses, values = fields[::2], fields[1::2]
        total = sum(values)
        # When the driver's counters have not moved on, it reports success, zeros and a NaN memory bandwidth.
        if not total > 0 and (total != total or self._zeros_are_stale) and not any(value > 0 for value in values):
            return NO_COUNTERS
        if any(statuses):
            values = tuple(NAN if status else value for status, value in zip(statuses, values, strict=True))
        arranged: Values = self._arrange((*values, NAN))
        return arranged


def _request(names: tuple[str, ...], old: Any, new: Any) -> Any:
    request = pynvml.c_nvmlGpmMetricsGet_t()
    request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(names)
    request.sample1, request.sample2 = old, new
    for nth, name in enumerate(names):
        request.metrics[nth].metricId = _IDS[name]
    return request
