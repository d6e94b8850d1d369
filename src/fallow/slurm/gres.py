"""Which device Slurm means by a GPU's number."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fallow.model.errors import InputError
from fallow.model.samples.devices import Device
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.ids import is_number
from fallow.system.text import as_text

_FOLDERS = ("/etc/slurm", "/run/slurm/conf", "/etc/slurm-llnl", "/usr/local/etc")


@dataclass(frozen=True)
class Numbering:
    """How gres.conf numbers a node's GPUs. `minors` are the minor numbers of its device files, in its order."""

    file: Path | None = None
    minors: tuple[int, ...] = ()
    autodetect: bool = False

    def arrange(self, devices: Sequence[Device]) -> list[Device | None]:
        """The devices by Slurm's number: in the driver's order under AutoDetect, and else in that of the files."""
        if not self.minors or all(device.minor is None for device in devices):
            return list(devices)
        if self.autodetect or any(device.card_share < 1 for device in devices):
            return [device for device in devices if device.minor is None or device.minor in self.minors]
        by_minor = {device.minor: device for device in devices}
        return [by_minor.get(minor) for minor in self.minors]


def find_numbering(node: str, file: Path | None = None) -> Numbering:
    """Reads the node's numbering from `file`, or else from the gres.conf beside slurm.conf."""
    beside = [Path(conf).parent for conf in [os.environ.get("SLURM_CONF")] if conf]
    for path in [file] if file else [folder / "gres.conf" for folder in (*beside, *map(Path, _FOLDERS))]:
        try:
            return parse_numbering(as_text(path.read_bytes(), "replace"), node, path)
        except (OSError, ValueError) as error:
            if file:
                raise InputError(f"cannot read {file}: {getattr(error, 'strerror', error)}.") from error
    return Numbering()


def parse_numbering(text: str, node: str, file: Path | None = None) -> Numbering:
    minors: list[int] = []
    everywhere = here = None
    for line in re.sub(r"\\\s*\n", " ", re.sub("#.*", "", text)).splitlines():
        fields = {key.lower(): value.strip('"') for key, value in re.findall(r"\b(\w+)\s*=\s*(\S+)", line)}
        if "nodename" in fields and node not in expand_hosts(fields["nodename"]):
            continue
        if "autodetect" in fields:
            detects = fields["autodetect"].lower() != "off"
            everywhere, here = (everywhere, detects) if len(fields) > 1 else (detects, here)
        if fields.get("name", "").lower() == "gpu":
            minors += _numbers(fields.get("file") or fields.get("multiplefiles", "").partition(",")[0])
    return Numbering(file, tuple(minors), bool(everywhere if here is None else here))


def _numbers(files: str) -> list[int]:
    """0, 1 and 3 for `/dev/nvidia[0-1,3]`."""
    numbers: list[int] = []
    for ranges, single in re.findall(r"(?:\[([\d,-]+)\]|(?<!\d)(\d+))(?=,|$)", files):
        for span in (ranges or single).split(","):
            first, _, last = span.partition("-")
            numbers += range(int(first), min(int(last or first), 1024) + 1)
    return numbers


def named_devices(listing: str, numbered: Sequence[Device | None], devices: Sequence[Device]) -> list[Device]:
    """The devices named in a list such as SLURM_JOB_GPUS or CUDA_VISIBLE_DEVICES, by number, UUID or UUID prefix."""
    found: list[Device | None] = []
    for name in filter(None, (name.strip() for name in listing.split(","))):
        if is_number(name):
            found += numbered[int(name) : int(name) + 1]
        else:
            found += [device for device in devices if device.uuid.startswith(name)][:1]
    return list(dict.fromkeys(device for device in found if device))
