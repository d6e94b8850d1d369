"""Following each GPU's readings, to say at any moment whether it works and since when it has been idle."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from fallow.model.samples.devices import HOLE_S, IDLE_BUSY_PCT, IDLE_SM_PCT, METRICS, Device
from fallow.model.samples.node_state import FORMAT_VERSION, GpuHolder, GpuState, NodeState
from fallow.model.samples.records import NS, Header, Record, Ticks
from fallow.monitor.attribution.holdings import Holdings

_MINUTE_NS = 60 * NS
# A GPU that pauses for less than this between kernels is still working.
_PAUSE_NS = 10 * NS
_COLUMNS = [METRICS.index(name) for name in ("busy_pct", "sm_active_pct", "memory_used_mib")]


@dataclass
class _Gpu:
    """Times are on the monotonic clock. `holes` has the end and length of each gap in the last minute's readings."""

    read_ns: int | None = None
    active_ns: int | None = None
    idle_since_ns: int | None = None
    memory_mib: int | None = None
    holes: deque[tuple[int, int]] = field(default_factory=deque)

    def take(self, readings: Iterable[tuple[int, float, float]], interval_ns: int) -> bool:
        """Take readings of (time, busy time, SM activity), with NaN for unknown. True if a long idle spell ended."""
        woke = False
        for time_ns, busy, sm in readings:
            if busy >= IDLE_BUSY_PCT or sm >= IDLE_SM_PCT:
                woke |= self.idle_since_ns is not None and time_ns - self.idle_since_ns >= _MINUTE_NS
                self.read_ns = self.active_ns = time_ns
                self.idle_since_ns = None
            elif busy >= 0 or sm >= 0:
                missed_ns = time_ns - interval_ns - (self.read_ns or 0)
                if self.idle_since_ns is None or (2 * missed_ns > interval_ns and self._is_broken(time_ns, missed_ns)):
                    self.idle_since_ns = time_ns - interval_ns
                    self.holes.clear()
                self.read_ns = time_ns
        return woke

    def _is_broken(self, time_ns: int, missed_ns: int) -> bool:
        self.holes.append((time_ns, missed_ns))
        while self.holes[0][0] <= time_ns - _MINUTE_NS:
            self.holes.popleft()
        return sum(length for _, length in self.holes) > HOLE_S * NS


class Activity:
    """Follows the records that go to the spool. `woke` says that a long idle spell has ended since the last state."""

    def __init__(self) -> None:
        self._header: Header | None = None
        self._gpus: dict[str, _Gpu] = {}
        self.woke = False

    def take(self, records: Sequence[Record]) -> None:
        for record in records:
            if isinstance(record, Header):
                self._gpus = {device.uuid: self._gpus.get(device.uuid) or _Gpu() for device in record.devices}
                # After a step of the clock, a spell's start can no longer be compared with the store's times.
                if self._header and self._header.clock_ns != record.clock_ns:
                    for gpu in self._gpus.values():
                        gpu.idle_since_ns = None
                self._header = record
            elif isinstance(record, Ticks) and self._header:
                self._take_ticks(record, self._header)

    def state(self, holdings: Holdings, now_ns: int) -> NodeState:
        assert self._header
        self.woke = False
        gpus = tuple(self._gpu_state(device, holdings, now_ns) for device in self._header.devices)
        return NodeState(FORMAT_VERSION, self._header.node, self._moment(now_ns), gpus)

    def _take_ticks(self, ticks: Ticks, header: Header) -> None:
        times, values, width = array("q", ticks.times), array("f", ticks.values), len(header.devices) * len(METRICS)
        if not times or len(values) != len(times) * width:
            return
        for nth, device in enumerate(header.devices):
            gpu = self._gpus[device.uuid]
            busy, sm, memory = (values[nth * len(METRICS) + column :: width] for column in _COLUMNS)
            self.woke |= gpu.take(zip(times, busy, sm, strict=True), header.interval_ms * 1_000_000)
            gpu.memory_mib = next((round(mib) for mib in reversed(memory) if 0 <= mib < 2**32), None)

    def _gpu_state(self, device: Device, holdings: Holdings, now_ns: int) -> GpuState:
        gpu = self._gpus[device.uuid]
        is_read = gpu.read_ns is not None and now_ns - gpu.read_ns < _PAUSE_NS
        is_working = gpu.active_ns is not None and now_ns - gpu.active_ns < _PAUSE_NS
        holders = tuple(
            GpuHolder(holder.kind, self._moment(holding.start_ns), holder.job_id, holder.job_id_raw, holder.user)
            for holding in holdings.open.values()
            if holding.gpu_uuid == device.uuid and (holder := holdings.holders.get(holding.holder))
        )
        last_reading, last_active, idle_since = (
            None if time_ns is None else self._moment(time_ns)
            for time_ns in (gpu.read_ns, gpu.active_ns, gpu.idle_since_ns)
        )
        return GpuState(
            uuid=device.uuid,
            index=device.index,
            model=device.model,
            card_share=device.card_share,
            memory_total_mib=device.memory_total_mib,
            memory_used_mib=gpu.memory_mib if is_read else None,
            holders=holders,
            activity="working" if is_working else "idle" if is_read else "unknown",
            last_reading=last_reading,
            last_active=last_active,
            idle_since=idle_since,
        )

    def _moment(self, time_ns: int) -> datetime:
        """A monotonic time as a date, rounded as the store's samples are."""
        assert self._header
        return datetime.fromtimestamp((time_ns + self._header.clock_ns + 500_000) // 1_000_000 / 1000, UTC)
