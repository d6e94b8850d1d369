"""What the monitor's spool and a `watch` recording hold. These structs are the format: see docs/formats.md.

Times are nanoseconds of the node's monotonic clock, so that a step of the wall clock cannot bend a duration.
"""

from typing import Literal

import msgspec

from fallow.model.samples.devices import Device, Health
from fallow.model.samples.threads import NoStacks

FORMAT_VERSION = 1
NS = 1_000_000_000
# A Slurm job, work outside Slurm, or a holder that could not be identified.
HolderKind = Literal["job", "outside", "unknown"]
Evidence = Literal["prolog", "environment", "process"]


class _Record(msgspec.Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


class Header(_Record, frozen=True):
    """Opens a segment: a stretch with one set of devices and one `clock_ns`, the Unix time of monotonic zero."""

    format_version: int
    source: Literal["monitor", "watch"]
    node: str
    start_ns: int
    clock_ns: int
    interval_ms: int
    slow_interval_ms: int
    metrics: tuple[str, ...]
    devices: tuple[Device, ...]


class Ticks(_Record, frozen=True):
    """The samples up to `until_ns`. `times` are int64, and `values` float32 by tick, device and metric, or NaN."""

    until_ns: int
    times: bytes = b""
    values: bytes = b""


class Checkup(_Record, frozen=True):
    time_ns: int
    health: dict[str, Health]


class Holder(_Record, frozen=True):
    """A run of a job on this node, or one user's work outside Slurm. A later record of a key replaces the earlier."""

    key: str
    kind: HolderKind
    start_ns: int | None = None
    job_id: str | None = None
    job_id_raw: str | None = None
    sluid: str | None = None
    restart: int | None = None
    user: str | None = None


class Holding(_Record, frozen=True):
    """The time in which a holder has a GPU. The record is written again with `end_ns` when that time ends."""

    gpu_uuid: str
    holder: str
    evidence: Evidence
    start_ns: int
    end_ns: int | None = None


class Client(msgspec.Struct, frozen=True, array_like=True):
    gpu_uuid: str
    pid: int
    memory_mib: int | None
    holder: str | None = None
    command: str | None = None


class Clients(_Record, frozen=True):
    time_ns: int
    clients: tuple[Client, ...]


class HostUse(_Record, frozen=True):
    """A holder's CPU time between two moments, and its memory at the second."""

    holder: str
    start_ns: int
    end_ns: int
    cpu_s: float
    memory_mib: float | None


class Traffic(_Record, frozen=True):
    """The node's network bytes between two moments."""

    start_ns: int
    end_ns: int
    infiniband_tx: int | None = None
    infiniband_rx: int | None = None
    ethernet_tx: int | None = None
    ethernet_rx: int | None = None


class Trouble(_Record, frozen=True):
    """Why samples are missing around this time. `card` is the GPU's index, or None for all GPUs."""

    time_ns: int
    reason: str
    card: int | None = None


class Gap(_Record, frozen=True):
    """A period in which nothing was recorded."""

    start_ns: int
    end_ns: int
    reason: str


class Began(_Record, frozen=True):
    """The command that `watch` ran, as one of `tasks` that srun started, or to which it attached.

    `cpus` are those that its job has on the node. Of a node's tasks, the first has them all and the others 0.
    """

    command: tuple[str, ...]
    start_ns: int
    tasks: int = 1
    cpus: int | None = None
    is_attached: bool = False
    node_cpus: int | None = None


class Ended(_Record, frozen=True):
    """The end of the command. `status` is negative for a signal. The CPU and memory figures are the kernel's."""

    end_ns: int
    status: int
    cpu_s: float
    memory_peak_mib: float | None


class Member(_Record, frozen=True):
    """One of the command's processes. A later record of a `pid` replaces the earlier. `is_rank` means one of MPI."""

    pid: int
    parent: int
    name: str
    no_stacks: NoStacks | None = None
    is_rank: bool = False


class Frame(_Record, frozen=True):
    """A line that was seen on a stack. `caller` is the `number` of the frame outside it, or 0."""

    number: int
    caller: int
    function: str
    file: str
    line: int


class Threads(_Record, frozen=True):
    """The command's threads at one moment, `elapsed_us` after the one before. They may run on `cpus` CPUs.

    `samples` are packed `ThreadSample`s. Where only one moment in N is sampled, `weight` is N.
    """

    time_ns: int
    elapsed_us: int
    cpus: int
    samples: bytes
    weight: float = 1


class Phase(_Record, frozen=True):
    """A stretch that the program has named."""

    name: str
    start_ns: int
    end_ns: int


Record = (Header | Ticks | Checkup | Holder | Holding | Clients | HostUse | Traffic | Trouble | Gap) | (
    Began | Ended | Member | Frame | Threads | Phase
)
