"""The GPUs that a sweep may use, and their readings."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean

from fallow.model.errors import FallowError, InputError
from fallow.model.samples.devices import Device
from fallow.model.samples.records import Client, Clients, Ticks, Trouble
from fallow.monitor.sampling.messages import Found, SamplerOptions, Sampling, known_values
from fallow.monitor.sampling.supervisor import Supervisor
from fallow.pack.gpu_use import Reading
from fallow.pack.signals import Signals
from fallow.probes.base import ProbeOptions
from fallow.probes.visible import heeded, numbers_as_driver
from fallow.slurm.gres import named_devices

SILENT_S = 60


class GpuSampler:
    """Samples through plain NVML, which has all that is needed and leaves the counters to profilers."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._supervisor = Supervisor(SamplerOptions(ProbeOptions("nvml"), frame_ms=200))
        self._sampled: Sequence[Device] = ()
        self.devices: list[Device] = []
        self.clients: Sequence[Client] = ()
        self.trouble = "it gave no reading"

    def first_readings(self, signals: Signals) -> dict[str, Reading]:
        deadline = time.monotonic() + SILENT_S
        while not (readings := self.poll(signals.wake)):
            signals.take()
            if signals.received:
                raise FallowError("stopped while waiting for the GPU driver. Nothing was run.")
            if time.monotonic() > deadline:
                raise FallowError(f"the GPU driver does not answer: {self.trouble}. See: fallow doctor")
        return readings

    def poll(self, wake: int) -> dict[str, Reading]:
        """The readings of the GPUs that answered, by UUID. Empty if `wake` ended the wait."""
        readings: dict[str, Reading] = {}
        for event in self._supervisor.poll(wake):
            if isinstance(event, Found):
                self.devices = self.devices or allowed_devices(event, self._variables)
                if unsized := [d for d in self.devices if d.metrics and "memory_used_mib" not in d.metrics]:
                    raise InputError(
                        f"the driver does not say how much memory {unsized[0].model} has in use, as when it shares "
                        "the host's. So pack cannot tell how many commands fit. Nothing was run. Use xargs -P."
                    )
                self._supervisor.choose(self.devices)
            elif isinstance(event, Sampling):
                self._sampled = event.devices
            elif isinstance(event, Clients):
                self.clients = event.clients
            elif isinstance(event, Ticks):
                readings = self._readings(event)
            elif isinstance(event, Trouble):
                self.trouble = event.reason
        return readings

    def close(self) -> None:
        self._supervisor.stop()

    def _readings(self, ticks: Ticks) -> dict[str, Reading]:
        busy, memory = (known_values(ticks.values, self._sampled, name) for name in ("busy_pct", "memory_used_mib"))
        found = {}
        for device in self._sampled:
            busy_pct, memory_mib = busy[device.uuid], memory[device.uuid]
            if memory_mib and (busy_pct or "busy_pct" not in device.metrics):
                found[device.uuid] = Reading(fmean(busy_pct) / 100 if busy_pct else None, max(memory_mib))
        return found


def allowed_devices(found: Found, variables: Mapping[str, str]) -> list[Device]:
    """The GPUs that CUDA would offer. A Slurm job never takes a GPU that it was not given."""
    devices, listing, job = found.devices, variables.get("CUDA_VISIBLE_DEVICES"), variables.get("SLURM_JOB_ID")
    if not devices:
        why = " ".join(found.declined.values())
        raise InputError(f"pack needs an NVIDIA GPU, and none was found. {why} See: fallow doctor")
    if listing is None:
        if job and variables.get("SLURM_GPUS_ON_NODE") != str(len(devices)):
            raise InputError(f"job {job} has no GPU on this node. Ask for one, as with --gres=gpu:1.")
        return list(devices)
    visible = heeded(listing)
    is_numbered = any(name.strip().isdecimal() for name in visible.split(","))
    if is_numbered and not numbers_as_driver(devices, variables, in_job=bool(job)):
        raise InputError(
            "the GPUs here differ, so the numbers in CUDA_VISIBLE_DEVICES are unclear. "
            "Give UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    if not (named := named_devices(visible, devices, devices)):
        raise InputError(f"CUDA_VISIBLE_DEVICES is {listing!r}, which names no GPU here. Mend it, or unset it.")
    return named
