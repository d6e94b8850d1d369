"""NVML's performance counters (GPM), on Hopper and later GPUs."""

import ctypes
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import pynvml

from fallow.model.samples.devices import METRICS
from fallow.probes.nvml_calls import ask, direct, view
from fallow.probes.sources import Call, Turn, Window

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
# Given a sample, the call that takes it.
TakeSample = Callable[[Any], Call | None]


def sample_taker(gpu: Any, instance: int | None) -> TakeSample | None:
    """How to take a GPM sample of the GPU, or of one MIG instance of it. None if the GPU has no GPM."""
    support = ask(pynvml.nvmlGpmQueryDeviceSupport, gpu)
    if not (support and support.isSupportedDevice):
        return None
    if instance is None:
        return partial(direct, "nvmlGpmSampleGet", gpu)
    return partial(direct, "nvmlGpmMigSampleGet", gpu, instance)


def supported(take: TakeSample, names: Collection[str], waits_s: tuple[float, ...] = (0, 0.11)) -> tuple[str, ...]:
    """The metrics among `names` that work. Each is asked for alone: an unknown one can fail the whole call."""
    samples = [ask(pynvml.nvmlGpmSampleAlloc) for _ in range(2)]
    if None in samples:
        return ()
    found: tuple[str, ...] = ()
    # The manual wants 100 ms between two samples. The H100's driver does not insist, which makes a start faster.
    for wait_s in waits_s:
        first, second = map(take, samples)
        if found or not (first and second) or first.fails():
            break
        time.sleep(wait_s)
        if not second.fails():
            answers = {name: ask(pynvml.nvmlGpmMetricsGet, _request((name,), *samples)) for name in names}
            found = tuple(name for name, answer in answers.items() if answer and not answer.metrics[0].nvmlReturn)
    for sample in samples:
        ask(pynvml.nvmlGpmSampleFree, sample)
    return found


def has_begun(gpu: Any, instance: int | None) -> bool:
    """Whether counters that failed before work now. It does not wait, because it runs between two ticks."""
    take = sample_taker(gpu, instance)
    return bool(take and supported(take, ["sm_active_pct"], waits_s=(0,)))


def window(take: TakeSample, names: tuple[str, ...]) -> Window:
    """The source that reads `names` at each tick. They must all be `supported`."""
    samples = pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()
    turns = []
    for old, new in (samples, samples[::-1]):
        request = _request(names, old, new)
        sample, compute = take(new), direct("nvmlGpmMetricsGet", request)
        assert sample and compute
        metric = pynvml.c_nvmlGpmMetric_t
        statuses = view(request, "metrics", "I")[metric.nvmlReturn.offset // 4 :]
        results = view(request, "metrics", "d")[metric.value.offset // 8 :]
        turns.append(Turn(sample, compute, statuses, results, ctypes.sizeof(metric)))
    # Even an idle GPU has some PCIe traffic, so all zeros mark a stale reading where no NaN bandwidth can.
    zeros_are_stale = "pcie_tx_mib_s" in names and "memory_bandwidth_pct" not in names
    return Window(turns[0], turns[1], bytes(map(METRICS.index, names)), zeros_are_stale)


def _request(names: tuple[str, ...], old: Any, new: Any) -> Any:
    request = pynvml.c_nvmlGpmMetricsGet_t()
    request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(names)
    request.sample1, request.sample2 = old, new
    for nth, name in enumerate(names):
        request.metrics[nth].metricId = _IDS[name]
    return request
