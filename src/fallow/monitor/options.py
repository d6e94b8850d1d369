"""The options of `fallow monitor`."""

import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

from fallow.model.errors import InputError
from fallow.model.options import as_cluster_name
from fallow.model.samples.retention import Keeping
from fallow.monitor.sampling.messages import SamplerOptions

DEFAULT_HOOKS = Path("/run/fallow")
DEFAULT_LISTEN = "127.0.0.1:9477"


def this_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


@dataclass(frozen=True)
class MonitorOptions:
    """`node` is Slurm's name for this node, if not its host name. `listen` is HOST:PORT, or None for no endpoint."""

    node: str | None = None
    spool: Path | None = None
    spool_mib: int = 1024
    flush_s: float = 900
    keeping: Keeping = field(default_factory=Keeping)
    listen: str | None = DEFAULT_LISTEN
    hooks: Path = DEFAULT_HOOKS
    gres_conf: Path | None = None
    sampler: SamplerOptions = field(default_factory=SamplerOptions)
    cluster_name: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "cluster_name", as_cluster_name(self.cluster_name))
        if self.node is not None and not re.fullmatch(r"\w[\w.-]{0,100}", self.node, re.ASCII):
            raise InputError(f"--node {self.node!r} is not a node's name.")
        if self.spool_mib < 1:
            raise InputError("--spool-size must be at least 1M.")
        if not 1 <= self.flush_s <= 3600:
            raise InputError("--flush must be from 1s to 1h.")
        if self.listen is not None:
            self.address()

    def address(self) -> tuple[str, int]:
        """The host and port to listen on. A port alone means loopback."""
        found = re.fullmatch(r"(?:(\[[0-9A-Fa-f:.]+\]|[\w.-]+):)?(\d{1,5})", self.listen or "", re.ASCII)
        if not found or int(found[2]) > 65535:
            raise InputError(f"--listen takes PORT, HOST:PORT such as 0.0.0.0:9477, or off, not {self.listen!r}.")
        return (found[1] or "127.0.0.1").strip("[]"), int(found[2])

    def spool_folder(self) -> Path:
        """The spool's folder. The default is never under a home folder, which is usually on shared storage."""
        if self.spool:
            return self.spool
        if os.geteuid() == 0:
            return Path("/var/lib/fallow") / (self.node or "spool")
        return Path(f"/var/tmp/fallow-{os.geteuid()}-{self.node or 'spool'}")
