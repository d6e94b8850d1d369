"""How CUDA and ROCm read the variables that say which GPUs a program may use."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from fallow.model.samples.devices import Device
from fallow.slurm.gres import named_devices

_NAME = re.compile(r"\s*(\d+\s*$|GPU-|MIG-)")


def heeded(listing: str) -> str:
    """The part of the list that CUDA uses. It stops at the first entry that names no device, such as -1."""
    return ",".join(takewhile(_NAME.match, listing.split(",")))


def numbers_as_driver(devices: Sequence[Device], variables: Mapping[str, str], *, in_job: bool) -> bool:
    """Whether CUDA numbers the GPUs as the driver does. By default, CUDA puts the fastest model first."""
    return in_job or variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({d.model for d in devices}) == 1


def visible_devices(devices: Sequence[Device], variables: Mapping[str, str], *, in_job: bool) -> list[Device]:
    """The GPUs that the variables name. Numbers name none where their order is unknown."""
    if not any(device.probe == "amd-smi" for device in devices):
        numbered = devices if numbers_as_driver(devices, variables, in_job=in_job) else ()
        return named_devices(heeded(variables.get("CUDA_VISIBLE_DEVICES", "")), numbered, devices)
    is_ordered = len(devices) == 1 or all(device.hip_index is not None for device in devices)
    offered = sorted(devices, key=lambda device: device.hip_index or 0) if is_ordered else []
    runtime = heeded(variables.get("ROCR_VISIBLE_DEVICES", ""))
    offered = named_devices(runtime, offered, devices) if runtime else offered
    # HIP numbers those GPUs from 0 again.
    hip = heeded(variables.get("HIP_VISIBLE_DEVICES") or variables.get("CUDA_VISIBLE_DEVICES", ""))
    return named_devices(hip, offered, offered) or (offered if runtime else [])
