"""What is known of a command while it runs on a GPU."""

from collections import deque
from dataclasses import dataclass, field
from statistics import fmean

from fallow.formats.commands import Command

HEAVY = 0.5
MEMORY_MARGIN = 1.2
# The memory of a bare CUDA context, which a short command can open and close between two readings.
LEAST_MEMORY_MIB = 512
_GROWTH = 1.05


@dataclass(frozen=True)
class CommandNeeds:
    """`busy` is a share of the GPU's time. `lag_s` passes between taking memory and beginning to work."""

    busy: float
    memory_mib: float
    cores: float
    host_mib: float
    lag_s: float = 0


@dataclass(frozen=True)
class Use:
    """What a command's processes use. `memory_mib` is None if the driver lists none of them.

    `cpu_s` and `queued_s`, the wait for a core, count from the last reading.
    """

    memory_mib: float | None = None
    host_mib: float = 0
    cpu_s: float = 0
    queued_s: float = 0


@dataclass(eq=False)
class Tenant:
    """A command on a GPU. If it `is_trusted`, others may join before it is measured; if it `stays_alone`, none may.

    It `is_known` once its share of the GPU has been told from its neighbours', which a full GPU does not allow.
    `work_s` is how long its work so far would have taken alone. Unless it `is_proven`, `work_if_heavy_s` counts.
    """

    command: Command
    expected: CommandNeeds
    started: float
    is_trusted: bool = False
    stays_alone: bool = False
    arrived: float | None = None
    grew: float = 0
    memory_mib: float = 0
    peak_mib: float = 0
    host_peak_mib: float = 0
    shares: deque[float] = field(default_factory=lambda: deque(maxlen=10))
    cores: float | None = None
    lag_s: float | None = None
    is_known: bool = False
    is_learnt: bool = False
    most_neighbours: int = 0
    busy_s: float = 0
    cpu_s: float = 0
    room_s: float = 0
    full_s: float = 0
    work_s: float = 0
    work_if_heavy_s: float = 0
    _settled_mib: float = 0

    @property
    def busy(self) -> float:
        """Its share of the GPU. This rises at once and falls slowly, so a pause does not make a heavy command light."""
        return max(self.shares[-1], fmean(self.shares)) if self.shares else self.expected.busy

    @property
    def is_proven(self) -> bool:
        """Whether its measured share holds. One measured while loading data may be heavy, and then fills its GPU."""
        return self.is_known and self.full_s < 3 * self.room_s

    @property
    def needs(self) -> CommandNeeds:
        return CommandNeeds(
            fmean(self.shares) if self.shares else self.expected.busy,
            max(self.peak_mib, LEAST_MEMORY_MIB),
            self.expected.cores if self.cores is None else self.cores,
            self.host_peak_mib,
            self.expected.lag_s if self.lag_s is None else self.lag_s,
        )

    @property
    def claimed_mib(self) -> float:
        """The memory to keep for it. Even a measured command may still grow as large as similar ones."""
        like = self.expected.memory_mib if self.is_trusted or not self.shares else 0
        return MEMORY_MARGIN * max(self.peak_mib, like)

    def hold(self, memory_mib: float, now: float) -> None:
        self.memory_mib, self.peak_mib = memory_mib, max(self.peak_mib, memory_mib)
        if self.arrived is None:
            self.arrived = self.grew = now
        if memory_mib > _GROWTH * self._settled_mib:
            self._settled_mib, self.grew = memory_mib, now

    def works_at(self, moment: float) -> bool:
        return self.arrived is not None and moment >= self.arrived + self.expected.lag_s * self.is_trusted
