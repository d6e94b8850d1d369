"""What the sampler is told, what it answers besides records, and how to read its ticks without NumPy."""

import math
from array import array
from collections.abc import Sequence

import msgspec

from fallow.model.errors import InputError
from fallow.model.samples.devices import METRICS, Device
from fallow.model.samples.records import Checkup, Clients, Ticks
from fallow.probes.base import ProbeOptions

SLOW_INTERVAL_MS = 5000
# The sampler keeps the index of the GPU that it is calling in one shared byte, so that a hang can be blamed on it.
NO_GPU = 255


class SamplerOptions(msgspec.Struct, frozen=True):
    """Ticks are sent in frames of at most `frame_ms`, and the GPUs' processes are listed every `frames_a_list`."""

    probes: ProbeOptions = msgspec.field(default_factory=ProbeOptions)
    interval_ms: int = 100
    frame_ms: int = 1000
    frames_a_list: int = 1

    def __post_init__(self) -> None:
        if not 100 <= self.interval_ms <= 1000:
            raise InputError("--interval must be from 100ms to 1s. A GPU's counters move on only every 100 ms.")


class Found(msgspec.Struct, frozen=True, tag=True):
    """The devices that the sampler found. It then waits for a JSON line of UUIDs to sample, and more may follow."""

    devices: tuple[Device, ...]
    declined: dict[str, str]


class Sampling(msgspec.Struct, frozen=True, tag=True):
    """The devices of the ticks that follow."""

    devices: tuple[Device, ...]


class Failed(msgspec.Struct, frozen=True, tag=True):
    error: str


Message = Found | Sampling | Failed | Ticks | Clients | Checkup


def known_values(values: bytes, devices: Sequence[Device], metric: str) -> dict[str, Sequence[float]]:
    """One metric's readings by UUID, without those that are missing. `devices` are the ones that were sampled."""
    numbers, found = array("f", values), dict[str, Sequence[float]]()
    for nth, device in enumerate(devices):
        series = numbers[nth * len(METRICS) + METRICS.index(metric) :: len(METRICS) * len(devices)]
        # Most series have no NaN, and a sum is the quickest way to tell.
        found[device.uuid] = [value for value in series if not math.isnan(value)] if math.isnan(sum(series)) else series
    return found
