"""Following this machine's GPUs, with no monitor and no store."""

import math
import threading
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from fallow.model.errors import FallowError
from fallow.model.samples.devices import METRICS, Device
from fallow.model.samples.records import Client, Header, Holder, Record, Ticks
from fallow.monitor.attribution.holdings import UNKNOWN, Claim, Survey
from fallow.monitor.attribution.processes import user_name
from fallow.monitor.daemon.activity import Activity
from fallow.monitor.options import this_node
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.monitor.sampling.recorder import Recorder
from fallow.present.gpus import measured
from fallow.present.snapshot import Snapshot, snapshot_of

_LONGEST_START_S, _READINGS = 20, 20
_BUSY = METRICS.index("busy_pct")


class NoGpuError(FallowError):
    """This machine has no GPU that can be read."""


class _Owners:
    """A GPU is held by the users whose processes are on it."""

    def choose(self, devices: Sequence[Device]) -> Sequence[Device]:
        return devices

    def survey(self, devices: Sequence[Device], clients: Sequence[Client]) -> Survey:
        survey = Survey(time.monotonic_ns())
        for client in clients:
            try:
                user = user_name(Path(f"/proc/{client.pid}").stat().st_uid)
                holder = Holder(f"user {user}", "outside", user=user)
            except OSError:
                holder = UNKNOWN
            survey.holders[holder.key] = holder
            survey.claims[client.gpu_uuid, holder.key] = Claim(survey.time_ns, "process")
        return survey


class MachineView:
    def __init__(self, options: SamplerOptions) -> None:
        self._activity, self._devices = Activity(), tuple[Device, ...]()
        self._busy = defaultdict[str, deque[float]](lambda: deque(maxlen=_READINGS))
        self.is_read = threading.Event()
        self.recorder = Recorder("watch", this_node(), options, _Owners(), self._take, lambda _: False)

    def snapshot(self) -> Snapshot:
        with self.recorder.lock:
            state = self._activity.state(self.recorder.holdings, time.monotonic_ns())
            busy = {uuid: fmean(readings) for uuid, readings in self._busy.items() if readings}
        gpus = [
            replace(measured(state.node, gpu), busy_pct=None if gpu.activity == "unknown" else busy.get(gpu.uuid))
            for gpu in state.gpus
        ]
        return snapshot_of(state.time, "machine", gpus)

    def _take(self, records: Sequence[Record]) -> None:
        self._activity.take(records)
        for record in records:
            if isinstance(record, Header):
                self._devices = record.devices
            elif isinstance(record, Ticks) and record.values and self._devices:
                values = array("f", record.values)
                for nth, device in enumerate(self._devices):
                    readings = values[nth * len(METRICS) + _BUSY :: len(self._devices) * len(METRICS)]
                    self._busy[device.uuid].extend(pct for pct in readings if not math.isnan(pct))
                self.is_read.set()


@contextmanager
def sampling_machine(options: SamplerOptions) -> Iterator[MachineView]:
    view = MachineView(options)
    recorder, deadline = view.recorder, time.monotonic() + _LONGEST_START_S
    (thread := threading.Thread(target=recorder.run, daemon=True)).start()
    try:
        while not (view.is_read.wait(0.05) and recorder.ready.wait(0.05)):
            found = recorder.supervisor.found
            if (found.declined and not found.devices) or time.monotonic() > deadline:
                why = "; ".join(found.declined.values()) or "its driver does not answer"
                raise NoGpuError(f"this machine has no GPU that can be read ({why}). See `fallow doctor`.")
        yield view
    finally:
        recorder.stop()
        thread.join(_LONGEST_START_S)
