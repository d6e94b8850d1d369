"""The interface of GPU probes."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import msgspec

from fallow.model.samples.devices import MIB, Device, Health
from fallow.probes.sources import Source

ProbeName = Literal["nvml-gpm", "dcgm", "nvml", "amd-smi"]
PROBES: tuple[ProbeName, ...] = get_args(ProbeName)
# A probe leaves this set when `make gpu-check` has passed with it on real hardware.
EXPERIMENTAL = frozenset(PROBES)
NAN = math.nan
Values = tuple[float, ...]


class Unavailable(Exception):
    """A probe cannot work here. The message says why, and how to mend it."""


class ProbeOptions(msgspec.Struct, frozen=True):
    """`probe` rules out the others. With `all_metrics`, costly metrics too are read at every tick.

    GPUs in `skipped` are not touched. `dcgm_address` is a host engine's HOST[:PORT] or socket file.
    """

    probe: ProbeName | None = None
    all_metrics: bool = False
    dcgm_address: str = "127.0.0.1"
    pause_dcgm: bool = False
    skipped: tuple[Device, ...] = ()


class Reader:
    """Reads one device. A failed call gives NaN or None, and never raises. The base class stands for a dead GPU.

    At each tick, `sources` fill a row of METRICS. Rates and activities cover the time since the last tick.
    """

    def __init__(self, device: Device, sources: Sequence[Source] = ()) -> None:
        self.device, self.sources = device, sources

    def read_slow(self) -> dict[str, float]:
        """The device's slow metrics, over the time since the last call."""
        return {}

    def health(self) -> Health:
        return Health()

    def processes(self) -> dict[int, int | None]:
        """MiB of GPU memory, by the host's process id."""
        return {}


class Library(ABC):
    """A vendor's GPU library, opened. `declined` says why a probe that it could have offered is not in use."""

    def __init__(self) -> None:
        self.readers: list[Reader] = []
        self.declined: dict[str, str] = {}

    def add_gpus(self, count: int, options: ProbeOptions, touching: Callable[[int], None]) -> None:
        for index in range(count):
            touching(index)
            skipped = [Reader(device) for device in options.skipped if device.index == index]
            self.readers += skipped or self._open_gpu(index)

    @abstractmethod
    def _open_gpu(self, index: int) -> list[Reader]: ...

    @abstractmethod
    def outdated(self) -> bool:
        """Whether opening the library again would find other GPUs or probes."""

    @abstractmethod
    def close(self) -> None: ...


def unanswering(index: int) -> Device:
    """A placeholder for a GPU that did not even give its name, because Slurm counts GPUs by position."""
    return Device(f"unknown-{index}", index)


class LinkRates:
    """NVLink or xGMI rates from counters of KiB sent and received."""

    NAMES = ("nvlink_tx_mib_s", "nvlink_rx_mib_s")

    def __init__(self, count: Callable[[], Sequence[int] | None]) -> None:
        self._count = count
        self._then, self._before = time.monotonic(), count()
        self.names = self.NAMES if self._before else ()

    def read(self) -> dict[str, float]:
        if not self.names:
            return {}
        then, before = self._then, self._before
        self._then, self._before = now, counts = time.monotonic(), self._count()
        if not before or not counts or any(new < old for new, old in zip(counts, before, strict=True)):
            return {}
        moved = zip(self.names, counts, before, strict=True)
        return {name: (new - old) * 1024 / MIB / (now - then) for name, new, old in moved}
