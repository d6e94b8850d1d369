"""GPUs, and what is measured on them. docs/monitor.md gives the window of each metric."""

import msgspec

# Metrics from hardware counters. METRICS adds those that every driver gives. A reading's values are in this order.
_LINK_METRICS = ("pcie_tx_mib_s", "pcie_rx_mib_s", "nvlink_tx_mib_s", "nvlink_rx_mib_s")
COUNTER_METRICS = ("sm_active_pct", "sm_occupancy_pct", "tensor_pct", "memory_bandwidth_pct", *_LINK_METRICS)
METRICS = (*COUNTER_METRICS, "busy_pct", "memory_used_mib", "power_w")
# A GPU is idle when each known figure is below its limit. Back-to-back small kernels read 13% busy and 0.4% SM.
IDLE_BUSY_PCT, IDLE_SM_PCT = 1, 0.1
# The longest gap in samples, such as from stale counters, that an idle spell survives. A gap never counts as idle.
HOLE_S = 3
MIB = 1 << 20


class Device(msgspec.Struct, frozen=True, omit_defaults=True):
    """A GPU, or a MIG instance that has `card_share` of the physical GPU's compute slices.

    `index` is the driver's number for the GPU, and `minor` is its device file's minor number. `slow_metrics` are the
    `metrics` that cost too much to read at every tick. `hip_index` is an AMD GPU's number in ROCm's runtime.
    """

    uuid: str
    index: int | None = None
    model: str | None = None
    memory_total_mib: int | None = None
    minor: int | None = None
    card_share: float = 1.0
    probe: str | None = None
    metrics: tuple[str, ...] = ()
    slow_metrics: tuple[str, ...] = ()
    hip_index: int | None = None


class Health(msgspec.Struct, frozen=True):
    """A GPU's health now. `throttled_by` is empty if it is not throttled. Errors count since the driver loaded."""

    sm_clock_mhz: int | None = None
    temperature_c: int | None = None
    throttled_by: tuple[str, ...] | None = None
    corrected_errors: int | None = None
    uncorrected_errors: int | None = None
