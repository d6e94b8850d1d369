"""How CUDA reads CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from fallow.model.samples.devices import Device

_NAME = re.compile(r"\s*(\d+\s*$|GPU-|MIG-)")


def heeded(listing: str) -> str:
    """The part of the list that CUDA uses. It stops at the first entry that names no device, such as -1."""
    return ",".join(takewhile(_NAME.match, listing.split(",")))


def numbers_as_driver(devices: Sequence[Device], variables: Mapping[str, str], *, in_job: bool) -> bool:
    """Whether CUDA numbers the GPUs as the driver does. By default, CUDA puts the fastest model first."""
    return in_job or variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({d.model for d in devices}) == 1
