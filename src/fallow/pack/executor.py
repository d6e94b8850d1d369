"""Running commands on GPUs, for both a sweep and a calibration."""

import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fallow.model.errors import FallowError, InputError
from fallow.pack.failures import blame_on_neighbours, may_harm_mps
from fallow.pack.gpu_sampler import SILENT_S, GpuSampler
from fallow.pack.gpu_use import Gpu, Reading
from fallow.pack.journal import Outcome
from fallow.pack.mps import MpsServer
from fallow.pack.processes import Child, Processes
from fallow.pack.signals import Signals, catching_signals
from fallow.pack.tenants import Tenant
from fallow.sharing.interference import Interference
from fallow.system.shell import variables_of

_MPS_CHECK_S = 2
_UNKILLABLE_S = 5


@dataclass(eq=False)
class RunningCommand:
    """`outcome` is set early for a command that is being ended. `is_suspect` means it may have caused an MPS fault."""

    tenant: Tenant
    gpu: Gpu
    child: Child
    outcome: Outcome | None = None
    is_suspect: bool = False
    left_processes: bool = False
    ended: float | None = None

    @property
    def exit_status(self) -> int:
        """The exit status as a shell gives it. A pipe that its reader closed, as `head` does, is no failure."""
        status = self.child.shell.returncode
        if status == 128 + signal.SIGPIPE and b"|" in self.tenant.command.script:
            return 0
        return 128 + signal.SIGKILL if status is None else 128 - status if status < 0 else status


class Executor:
    def __init__(self, sampler: GpuSampler, signals: Signals, settle_s: float, model: Interference) -> None:
        self._sampler, self._signals = sampler, signals
        readings, now = sampler.first_readings(signals), time.monotonic()
        self.devices = sampler.devices
        self.gpus = [Gpu(d, readings[d.uuid], settle_s, model, now) for d in sampler.devices if d.uuid in readings]
        self.runs: list[RunningCommand] = []
        self.companions: dict[Gpu, list[Gpu]] = {}
        self.mps_restarts = 0
        self._servers: dict[Gpu, MpsServer] = {}
        self._faulted: set[Gpu] = set()
        self._answered = self._checked = now
        self._passed_on = 0

    @property
    def stopped_by(self) -> int | None:
        return next(iter(self._signals.received), None)

    @property
    def signal_name(self) -> str | None:
        return signal.Signals(self.stopped_by).name if self.stopped_by else None

    @property
    def is_ready(self) -> bool:
        """Whether more commands may start."""
        return not (self.stopped_by or self._faulted)

    @contextmanager
    def opened(
        self, environment: Mapping[bytes, bytes], mps_logs: Path | None, keep_open: Sequence[int] = ()
    ) -> Iterator[None]:
        with ExitStack() as stack:
            self._processes = Processes(environment, keep_open)
            stack.callback(self._processes.close)
            for gpu in self.gpus if mps_logs else ():
                assert mps_logs
                server = MpsServer(gpu.device.uuid, mps_logs / gpu.device.uuid, self._processes.environment)
                stack.callback(server.close)
                server.start()
                self._servers[gpu] = server
            stack.callback(self._clear)
            self.step()
            yield

    def use_only(self, groups: Sequence[Sequence[Gpu]]) -> None:
        """Each group's first GPU stands for it. A command that gets several has them to itself."""
        self.companions = {first: rest for first, *rest in groups}
        self.gpus = list(self.companions)
        for gpu, rest in self.companions.items():
            gpu.takes_one |= bool(rest)

    def uuids(self, gpu: Gpu) -> str:
        return ",".join(own.device.uuid for own in (gpu, *self.companions.get(gpu, ())))

    def abandon(self, runs: Sequence[RunningCommand]) -> None:
        for run in runs:
            run.outcome = run.outcome or "interrupted"
        self._end(runs, signal.SIGKILL)

    def start(self, tenant: Tenant, gpu: Gpu, log: Path) -> RunningCommand:
        variables = {b"CUDA_VISIBLE_DEVICES": self.uuids(gpu).encode()}
        variables |= self._servers[gpu].variables if self._servers else {}
        self.runs.append(RunningCommand(tenant, gpu, self._processes.start(tenant.command, variables, log)))
        return self.runs[-1]

    def step(self) -> list[RunningCommand]:
        """Wait for the next reading or event, and return the runs that are over, each with its outcome."""
        readings = self._sampler.poll(self._signals.wake)
        self._signals.take()
        self._processes.refresh()
        now = time.monotonic()
        self._observe(readings, now)
        exited = [run for run in self.runs if run.ended is None and run.child.shell.returncode is not None]
        self._pass_on_signals()
        self._check_servers(exited, now)
        for run in exited:
            run.ended, run.outcome = now, run.outcome or self._judge(run)
            if run.child.members:
                run.left_processes = run.outcome == "done"
                self._end([run], signal.SIGTERM)
        return self._take_finished(now)

    def _observe(self, readings: Mapping[str, Reading], now: float) -> None:
        for gpu in self.gpus:
            if reading := readings.get(gpu.device.uuid):
                self._answered = now
                clients = [client for client in self._sampler.clients if client.gpu_uuid == gpu.device.uuid]
                gpu.observe(now, reading, {r.tenant: self._processes.use(r.child, clients) for r in self._on(gpu)})
        if self.runs:
            self._answered = now
        elif now - self._answered > SILENT_S:
            raise FallowError(f"the GPUs have stopped answering: {self._sampler.trouble}. See: fallow doctor")

    def _judge(self, run: RunningCommand) -> Outcome:
        own: Outcome = "failed" if run.exit_status else "done"
        if not run.tenant.most_neighbours:
            return own
        gpu, total_mib = run.gpu, max(1, run.gpu.total_mib)
        used = gpu.recent_memory_mib / total_mib
        neighbours = (gpu.recent_memory_mib - run.tenant.memory_mib) / total_mib
        script, output = run.tenant.command.script, run.child.tail()
        return blame_on_neighbours(script, run.exit_status, output, used=used, neighbours=neighbours) or own

    def _pass_on_signals(self) -> None:
        """Forward signals to the commands. The first asks them to end, and a second Ctrl-C kills them."""
        received = self._signals.received
        if len(received) > self._passed_on:
            self._passed_on = len(received)
            for run in self.runs:
                run.outcome = run.outcome or "interrupted"
            first = signal.SIGTERM if received[0] == signal.SIGQUIT else received[0]
            self._end(self.runs, signal.SIGKILL if received.count(signal.SIGINT) > 1 else first)

    def _check_servers(self, exited: list[RunningCommand], now: float) -> None:
        """Check for MPS faults before exits are judged: after one, even a successful command may have wrong results."""
        is_due = now - self._checked > _MPS_CHECK_S
        self._checked = now if is_due else self._checked
        for gpu, server in self._servers.items():
            here = [run for run in exited if run.gpu is gpu and not run.outcome]
            if self.stopped_by or gpu in self._faulted or not (here or is_due):
                continue
            clients = (run for run in here if run.tenant.arrived is not None)
            if any(may_harm_mps(run.exit_status, run.child.tail()) for run in clients) or server.has_faulted():
                self._faulted.add(gpu)
                for run in (run for run in self._on(gpu) if not run.outcome):
                    run.is_suspect = run in here and bool(run.exit_status)
                    run.outcome = "failed" if run.is_suspect and not run.tenant.most_neighbours else "mps_fault"
                self._end(self._on(gpu), signal.SIGKILL)

    def _end(self, runs: Sequence[RunningCommand], number: int) -> None:
        for gpu, server in self._servers.items():
            if here := [run for run in runs if run.gpu is gpu]:
                is_all = len(here) == len(self._on(gpu))
                server.end_clients(None if is_all else {pid for run in here for pid in run.child.members})
        for run in runs:
            run.child.end(number)

    def _take_finished(self, now: float) -> list[RunningCommand]:
        """Remove and return the runs that are over, including any that is stuck in the driver and outlives a kill."""
        finished = [
            run
            for run in self.runs
            if (run.ended is not None and not run.child.members) or now > (run.child.kill_at or now) + _UNKILLABLE_S
        ]
        for run in finished:
            run.ended = run.ended or now
            self.runs.remove(run)
            self._processes.forget(run.child)
            run.gpu.leave(run.tenant, run.ended, succeeded=run.outcome == "done")
        for gpu in [gpu for gpu in self._faulted if not (gpu.tenants or self.stopped_by)]:
            self._faulted.remove(gpu)
            self._servers[gpu].stop()
            self._servers[gpu].start()
            self.mps_restarts += 1
        return finished

    def _clear(self) -> None:
        """End the commands that an error left running."""
        if self.runs:
            self._signals.received.append(signal.SIGTERM)
        while self.runs:
            self.step()

    def _on(self, gpu: Gpu) -> list[RunningCommand]:
        return [run for run in self.runs if run.gpu is gpu]


@contextmanager
def finding_gpus(environment: Mapping[bytes, bytes], settle_s: float, model: Interference) -> Iterator[Executor]:
    """Yield an executor for the GPUs found. Nothing is written or started until `Executor.opened`."""
    if not 0.5 <= settle_s <= 3600:
        raise InputError("--settle must be from 500ms to 1h.")
    sampler = GpuSampler(variables_of(environment))
    with catching_signals() as signals:
        try:
            yield Executor(sampler, signals, settle_s, model)
        finally:
            sampler.close()
